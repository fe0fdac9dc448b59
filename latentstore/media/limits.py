"""What a media file may ask of us. All of it lies above real use; past it, a file is refused before the work starts."""

from fractions import Fraction

from latentstore.errors import MediaError

MAX_SIDE = 16384
MAX_PIXELS = 8192 * 8192
MAX_SECONDS = 24 * 3600
MAX_GAP_SECONDS = 3600
MAX_FPS = 1000
MAX_SAMPLE_RATE = 768_000

BATCH_BYTES = 16 << 20
BATCH_FRAMES = 256


def check_size(height: int, width: int, name: str) -> None:
    if max(height, width) > MAX_SIDE or height * width > MAX_PIXELS:
        raise MediaError(
            f"{name}: {width}x{height} is past the limit of {MAX_SIDE} pixels a side and {MAX_PIXELS:,} in all; "
            "scale the file down"
        )


def check_seconds(seconds: Fraction, name: str) -> None:
    if seconds > MAX_SECONDS:
        raise MediaError(
            f"{name}: {float(seconds) / 3600:.1f} hours is past the limit of {MAX_SECONDS // 3600} hours a clip; "
            "cut it with start_seconds and end_seconds"
        )


def batch_length(frame_bytes: int) -> int:
    """How many frames go into one batch."""
    return max(1, min(BATCH_FRAMES, BATCH_BYTES // frame_bytes))
