"""Reading pickles of plain containers and numpy arrays, without running anything in them.

Not even numpy's own constructors are handed to the file: given a crafted dtype, they turn bytes into pointers. The file
gets stand-ins, and arrays are built here from checked parts.
"""

from __future__ import annotations

import collections
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from latentstore.errors import MediaError

_NUMPY_CORE = re.compile(r"numpy\._?core\.(?:multiarray|numeric)")  # numpy 2 added the underscore
_PLAIN_DTYPE = re.compile(r"[biufcSU]\d+")


def load_pickle(path: Path, name: str) -> Any:
    """Numbers, text, bytes, lists, tuples, sets, dicts, and numpy's arrays and scalars of numbers or text.

    Any protocol will do, from numpy 1 or 2. Anything else is a `MediaError` that names it and the file, `name`.
    """
    try:
        with path.open("rb") as file:
            return _with_arrays(_Unpickler(file).load(), {})
    except _RefusedError as refused:
        raise MediaError(
            f"{name} needs {refused} to load, and code is never run from a data file; "
            "save it again with only numbers, text, lists, dicts and numpy arrays of numbers"
        ) from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        cause = str(error).partition("\n")[0][:120] or type(error).__name__
        raise MediaError(f"{name} is damaged or not a pickle ({cause}); copy or save it again") from None


class _RefusedError(Exception):
    pass


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        if not _PLAIN_DTYPE.fullmatch(code):
            raise _RefusedError(f"numpy.dtype({'object' if code.startswith('O') else code!r:.40})")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, values: np.ndarray | None = None) -> None:
        self.values = values

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.values = _from_buffer(data, dtype, shape, "F" if fortran else "C").values


def _from_buffer(data: Any, dtype: _Dtype, shape: Any, order: Any, axis_order: Any = None) -> _Array:
    stored = dtype.dtype
    values = np.frombuffer(_bytes(data), stored).reshape(shape, order="C" if order == "K" else order)
    if order == "K" and axis_order is not None:
        values = values.transpose(axis_order)
    return _Array(values.astype(stored.newbyteorder("="), order="C"))


def _scalar(dtype: _Dtype, data: Any) -> Any:
    return np.frombuffer(_bytes(data), dtype.dtype)[0] if dtype.dtype.itemsize else dtype.dtype.type()


def _bytes(data: Any = b"", encoding: str = "latin1") -> bytes:
    """Protocols 0 to 2 write bytes as Latin-1 text."""
    if isinstance(data, str) and encoding in ("latin1", "latin-1"):
        return data.encode("latin1")
    return bytes(memoryview(data))


def _never_called(*_: Any) -> None:
    raise _RefusedError("a call of numpy.ndarray")


_ALLOWED: dict[str, Callable[..., Any]] = {
    "builtins.bytearray": lambda *parts: bytearray(_bytes(*parts)),
    "builtins.bytes": _bytes,
    "builtins.complex": complex,
    "builtins.dict": dict,
    "builtins.frozenset": frozenset,
    "builtins.list": list,
    "builtins.set": set,
    "_codecs.encode": _bytes,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _never_called,
    "numpy.core._reconstruct": lambda *_: _Array(),
    "numpy.core._frombuffer": _from_buffer,
    "numpy.core.scalar": _scalar,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        home = "numpy.core" if _NUMPY_CORE.fullmatch(module) else "builtins" if module == "__builtin__" else module
        if (make := _ALLOWED.get(f"{home}.{name}")) is None:
            raise _RefusedError(f"{module}.{name}"[:200])
        # A new function each time, as a pickle can set attributes on whatever it is given.
        return lambda *arguments: make(*arguments)


def _with_arrays(value: Any, done: dict[int, Any]) -> Any:
    """`value` with arrays in place of their stand-ins. What the file shares stays shared, so it cannot blow up."""
    if isinstance(value, _Array):
        return value.values
    if isinstance(value, _Dtype):
        return value.dtype
    if not isinstance(value, list | tuple | dict):
        return value
    if id(value) not in done:
        if isinstance(value, dict):
            done[id(value)] = {key: _with_arrays(child, done) for key, child in value.items()}
        else:
            done[id(value)] = type(value)(_with_arrays(child, done) for child in value)
    return done[id(value)]
