"""Reading `.pt`, safetensors and `.npz` files without running anything in them. `name` is the file, for messages."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from latentstore.errors import MediaError, UsageError
from latentstore.format.dtypes import as_array

if TYPE_CHECKING:
    import torch

_AGAIN = "copy or save it again"


def load_pt(path: Path, name: str) -> Any:
    """What `torch.save` wrote, on the CPU: tensors, and plain containers of tensors, numbers and text."""
    import torch

    try:
        # A file object, because torch chooses its reader by a path's extension.
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise MediaError(
                f"{name} needs {refused[1]} to load, and code is never run from a data file; "
                "save it again with only tensors, numbers, text, lists and dicts"
            ) from None
        raise MediaError(f"{name} is damaged or not a PyTorch file ({_cause(error)}); {_AGAIN}") from None


def load_safetensor(path: Path, name: str, keys: Sequence[str]) -> np.ndarray:
    """The tensor under the first of `keys` that the file has."""
    import safetensors

    try:
        with safetensors.safe_open(path, "pt") as file:
            return tensor_array(file.get_tensor(_first_key(file.keys(), keys, name)), name).copy()
    except (safetensors.SafetensorError, OSError) as error:
        raise MediaError(f"{name} is damaged or not a safetensors file ({_cause(error)}); {_AGAIN}") from None


def load_npz(path: Path, name: str, keys: Sequence[str]) -> np.ndarray:
    """The array under the first of `keys` that the file has."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return tensor_array(arrays[_first_key(arrays.files, keys, name)], name)
    except MediaError:
        raise
    except Exception as error:  # zipfile, zlib and numpy's header parser each have errors of their own.
        raise MediaError(f"{name} is damaged or not an .npz file of numbers ({_cause(error)}); {_AGAIN}") from None


def tensor_under(loaded: Any, name: str, keys: Sequence[str] = ()) -> np.ndarray:
    """From `load_pt`'s result: a bare tensor, or a dict's under the first of `keys`; with no keys, its first tensor."""
    import torch

    if isinstance(loaded, Mapping) and keys:
        loaded = loaded[_first_key(loaded, keys, name)]
    elif isinstance(loaded, Mapping):
        loaded = next((value for value in loaded.values() if isinstance(value, torch.Tensor)), loaded)
    if not isinstance(loaded, torch.Tensor):
        raise MediaError(
            f"{name} holds a {type(loaded).__name__} where a tensor should be; check that it is the right file"
        )
    return tensor_array(loaded, name)


def tensor_array(values: Any, name: str) -> np.ndarray:
    """A tensor as a C-ordered array with the same bits, bfloat16 included."""
    try:
        return as_array(values, name)
    except UsageError as error:
        raise MediaError(str(error)) from None


def as_tensor(values: np.ndarray) -> torch.Tensor:
    """The inverse of `tensor_array`, as a contiguous copy."""
    import torch

    if values.dtype.name == "bfloat16":
        return torch.from_numpy(values.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(values.copy())


def shaped(values: np.ndarray, what: str, *axes: int | str) -> np.ndarray:
    """`values` without further leading axes of length 1. In `axes`, a number is a required length and text is any."""
    given = values.shape
    while values.ndim > len(axes) and len(values) == 1:
        values = values[0]
    fits = values.ndim == len(axes) and values.size
    if not fits or any(isinstance(axis, int) and axis != size for axis, size in zip(axes, values.shape, strict=True)):
        wanted = ", ".join(map(str, axes))
        raise MediaError(f"{what} has the shape {list(given)}, not [{wanted}]; check that it is the right file")
    return values


def _first_key(present: Iterable[Any], keys: Sequence[str], name: str) -> str:
    present = list(present)
    for key in keys:
        if key in present:
            return key
    wanted = " or ".join(map(repr, keys))
    raise MediaError(f"{name} has no {wanted}, only {present[:10]}; check that it is the right file")


def _cause(error: Exception) -> str:
    # Torch's own message goes on to advise weights_only=False.
    text = "" if "weights_only" in str(error) else str(error).partition("\n")[0].partition(". ")[0][:120]
    return text or type(error).__name__
