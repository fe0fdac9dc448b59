"""Models that turn frames, sound and text into arrays. Subclass one of these to add a stream kind of your own."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from latentstore.encoders.custom import AudioEncoder, FrameEncoder, StreamEncoder, TextEncoder

__all__ = ["AudioEncoder", "FrameEncoder", "StreamEncoder", "TextEncoder"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from latentstore.encoders import custom

    return getattr(custom, name)
