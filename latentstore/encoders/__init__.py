"""Models that turn frames, sound and text into arrays."""
