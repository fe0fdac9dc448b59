"""Storage options: the command line's spelling, and the few that are ours rather than fsspec's."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from latentstore.errors import UsageError

# A key made of digits is still text.
_TEXT_ENDINGS = ("key", "secret", "token", "password", "username", "profile", "_id", "_name")
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Tuning:
    """How patient and how eager requests are. docs/storage.md describes each field."""

    deadline_seconds: float = 120.0
    stall_seconds: float = 15.0
    hedge: bool = True
    direct: bool = True


def split_options(storage_options: Mapping[str, Any], protocol: str) -> tuple[Tuning, dict[str, Any]]:
    """Our own options, checked, and fsspec's. Those are dropped if the option `only_for` names another protocol."""
    rest = dict(storage_options)
    ours: dict[str, Any] = {}
    for field in fields(Tuning):
        if field.name in rest:
            parse = _switch if field.type is bool else _seconds
            ours[field.name] = parse(field.name, rest.pop(field.name))
    meant = {rest.pop("only_for", protocol), protocol}
    return Tuning(**ours), rest if len(meant) == 1 or meant == {"s3", "s3a"} else {}


def parse_storage_options(pairs: Iterable[str] | None) -> dict[str, Any]:
    """Options from `KEY=VALUE` strings. Values are JSON where they parse as such, and dotted keys nest."""
    options: dict[str, Any] = {}
    for number, pair in enumerate(pairs or (), 1):
        name, equals, text = pair.partition("=")
        *parents, leaf = name.strip().split(".")
        if not (equals and leaf and all(parents)):
            # The text may be a secret, so it is not repeated.
            raise UsageError(f"storage option number {number} is not KEY=VALUE; write it like anon=true")
        level = options
        for parent in parents:
            level = level.setdefault(parent, {})
            if not isinstance(level, dict):
                raise UsageError(f"storage option {parent!r} is given both a value and dotted keys; keep one")
        level[leaf] = _value(leaf, text)
    return options


def _value(name: str, text: str) -> Any:
    if name.lower().endswith(_TEXT_ENDINGS) and not text.startswith(("{", '"')):
        return text
    try:
        return json.loads(text)
    except ValueError:
        return _WORDS.get(text.lower(), text)


def _switch(name: str, value: Any) -> bool:
    try:
        return _SWITCHES[str(value).strip().lower()]
    except KeyError:
        raise UsageError(f"storage option {name}={value!r} must be true or false") from None


def _seconds(name: str, value: Any) -> float:
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise UsageError(f"storage option {name}={value!r} must be a number of seconds above zero")
    return seconds
