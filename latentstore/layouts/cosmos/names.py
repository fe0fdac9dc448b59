"""The names that the importer and the dataset agree on. A stream's input file has the stream's name as its role."""

from __future__ import annotations

VIDEO = "video"
SEG = "seg"  # Ragged int32 [runs, 3]: the object, its run's first pixel in the frame, and the run's length
KEYPOINT = "keypoint"  # Ragged [people, 133, 3]
TEXT = "t5"
DRIVING_TEXT = "t5_driving"  # from NAME.pkl, which goes with lidar and hdmap
PREFIX = "t5_prefix"

CONTROL_VIDEOS = ("depth", "lidar", "hdmap")
CONTROLS = (*CONTROL_VIDEOS, SEG, KEYPOINT)
FRONT_VIEW = "pinhole_front"
TEXT_ROWS = 512
PHRASES = "seg_phrases"  # metadata: one for each object


def of_view(stream: str, view: str | None) -> str:
    return stream if view is None else f"{stream}.{view}"


def path_key(stream: str) -> str:
    """The metadata key for the file that a stream came from."""
    return f"{stream}_path"
