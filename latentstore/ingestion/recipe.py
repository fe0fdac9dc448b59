"""Recipes: which streams to make of each clip, and how."""

from __future__ import annotations

import copy
import graphlib
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any, Self

from pydantic import (
    SerializeAsAny,
    model_validator,
)

from latentstore.errors import NotFoundError, UsageError
from latentstore.ingestion.clip_settings import ClipSettings
from latentstore.ingestion.kinds import KINDS, kind_named
from latentstore.ingestion.kinds.base import StreamRecipe
from latentstore.ingestion.kinds.custom import CustomStream
from latentstore.ingestion.recipe_errors import suggest, validated
from latentstore.ingestion.recipe_tables import Override, Table, apply_override, key_of, parse_toml, resolve_paths
from latentstore.ingestion.sources import paths
from latentstore.ingestion.sources.metadata import json_value, without_secrets
from latentstore.ingestion.sources.text import decode_text
from latentstore.storage.location import locate, redact
from latentstore.store.names import check_stream_name

BUILT_IN = ("latentsync", "omniavatar", "raw", "small", "wan21", "wan21-i2v")
MAX_RECIPE_BYTES = 2**20

_SECRET_KEY = re.compile(r"(?:.*[_-])?(?:token|secret|password|credentials?|(?:api|access|secret)[_-]?key)", re.I)


class Recipe(ClipSettings):
    """A checked recipe."""

    name: str = "recipe"
    streams: dict[str, SerializeAsAny[StreamRecipe]]

    @property
    def custom_kinds(self) -> tuple[str, ...]:
        """The distinct kinds of the form `package.module:Class`, which ingesting would import."""
        return tuple(dict.fromkeys(stream.kind for stream in self.streams.values() if isinstance(stream, CustomStream)))

    def to_json(self) -> dict[str, Any]:
        """The keys that were given, as JSON values, without signatures, passwords, or custom options like `token`."""
        data = self.model_dump(mode="json", exclude_unset=True)
        if self.mask and paths.is_url(self.mask):
            data["mask"] = redact(self.mask)
        for name in self.streams:
            data["streams"][name] = _without_secret_keys(without_secrets(data["streams"][name]))
        return data

    @classmethod
    def from_json(
        cls, data: Mapping[str, Any], overrides: Sequence[Override] = (), held: Table | None = None
    ) -> Recipe:
        """The inverse of `to_json`, with `KEY=VALUE` overrides. `held` is as for `load_recipe`."""
        return _build(copy.deepcopy(dict(data)), overrides, f"recipe {data.get('name', 'recipe')!r}", held)

    def changed(self, overrides: Sequence[Override]) -> Recipe:
        return self.from_json(self.model_dump(mode="json", exclude_unset=True), overrides) if overrides else self

    @model_validator(mode="after")
    def _streams_agree(self) -> Self:
        for name, stream in self.streams.items():
            stream.check(name, self, self.streams)
        try:
            graphlib.TopologicalSorter({name: stream.needs for name, stream in self.streams.items()}).prepare()
        except graphlib.CycleError as error:
            circle = " needs ".join(reversed(error.args[1]))
            raise ValueError(f"a stream cannot be made from itself, and here {circle}; change one of them") from None
        return self


def load_recipe(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[Override] = (),
    storage_options: Mapping[str, Any] | None = None,
    held: Table | None = None,
) -> Recipe:
    """A built-in recipe by name, a TOML file by path or URL, or its keys as a dict, with overrides applied in order.

    Relative paths in a file are relative to that file, and all others to the working directory. `held` has the tables
    of streams that a store holds; those that the recipe needs and does not define are added to it.
    """
    if isinstance(recipe, Mapping):
        table = json_value(recipe)
        resolve_paths(table, os.getcwd())
        return _build(table, overrides, "the recipe", held)
    if not isinstance(recipe, str | os.PathLike):
        raise UsageError(f"a {type(recipe).__name__} is not a recipe; give a name, a TOML file or a dict")
    given = os.fspath(recipe)
    if given in BUILT_IN:
        text = resources.files("latentstore.ingestion").joinpath("recipes", f"{given}.toml").read_text("utf-8")
        return _build({"name": given, **parse_toml(text)}, overrides, f"recipe {given!r}", held)
    shown = redact(given)
    text = decode_text(_read(given, shown, storage_options), shown)
    try:
        table = parse_toml(text)
        resolve_paths(table, paths.folder_of(paths.absolute(given)))
    except UsageError as error:
        raise UsageError(f"{shown}: {redact(str(error))}") from None
    return _build({"name": posixpath.splitext(posixpath.basename(shown))[0], **table}, overrides, shown, held)


def _read(url: str, shown: str, storage_options: Mapping[str, Any] | None) -> bytes:
    location, key = locate(url, storage_options)
    info = location.stat(key) if key and not paths.is_web(url) else None
    if info is not None and info.size > MAX_RECIPE_BYTES:
        raise UsageError(f"{shown} is larger than a recipe's limit of 1 MiB; give a TOML file")
    try:
        if info is not None or paths.is_web(url):
            return location.get(key)
    except NotFoundError:
        pass
    advice = "check the path" if "/" in url else suggest(url.removesuffix(".toml"), BUILT_IN)
    raise UsageError(f"{shown!r} is neither a recipe file nor a built-in recipe; {advice}")


def _build(table: Table, overrides: Sequence[Override], shown: str, held: Table | None) -> Recipe:
    for override in overrides:
        try:
            apply_override(table, override)
        except UsageError as error:
            raise UsageError(redact(f"{shown}, --set {key_of(override)}: {error}")) from None
    try:
        streams = table.get("streams")
        if isinstance(streams, dict) and streams:
            table["streams"] = {name: _stream(name, streams) for name in streams}
            needing = (stream for stream in table["streams"].values() if not stream.needs_stored_rows)
            needed = [name for stream in needing for name in stream.needs if name not in streams]
            table["streams"] |= {name: _stream(name, held) for name in needed if held and name in held}
        elif table.keys() <= Recipe.model_fields.keys():
            raise UsageError('it has no streams; add a table such as [streams.frames] with kind = "frames"')
        return validated(Recipe, table, "", lambda key: _top_level_advice(key, table))
    except UsageError as error:
        raise UsageError(redact(f"{shown}{' with --set' if overrides else ''}: {error}")) from None


def _stream(name: str, streams: Table) -> StreamRecipe:
    table, where = streams[name], f"streams.{name}"
    check_stream_name(name)
    if not isinstance(table, dict):
        raise UsageError(f"{where} is not a table; write [{where}] with its keys below, or remove it with {where}=none")
    if "kind" not in table:
        others = [other for other in streams if isinstance(streams[other], dict) and "kind" in streams[other]]
        advice = suggest(name, others)
        if any(isinstance(value, dict) for value in table.values()):
            advice = 'put a name that holds a dot in quotes, like [streams."a.b"]'
        elif typos := [key for key in table if suggest(key, ["kind"]).startswith("did")]:
            advice = f"did you mean 'kind' for {typos[0]!r}?"
        elif not advice.startswith("did"):
            advice = f"add one of {', '.join(KINDS)}"
        raise UsageError(f"{where} has no kind; {advice}")
    kind = table["kind"]
    model = kind_named(kind)
    if model is None:
        raise UsageError(f"{where}.kind = {kind!r} is not a kind or a 'package.module:Class'; {suggest(kind, KINDS)}")
    above = "move it above the first table"
    return validated(model, table, f"{where}.", lambda key: above if key in Recipe.model_fields else None)


def _top_level_advice(key: str, table: Table) -> str | None:
    if key in (table.get("streams") or ()) or (isinstance(table[key], dict) and "kind" in table[key]):
        return f"did you mean 'streams.{key}'?"
    if any(key in model.model_fields for model in KINDS.values()):
        return f"it belongs to a stream, as streams.NAME.{key}"
    return None


def _without_secret_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secret_keys(child) for key, child in value.items() if not _SECRET_KEY.fullmatch(key)}
    return [_without_secret_keys(child) for child in value] if isinstance(value, list) else value
