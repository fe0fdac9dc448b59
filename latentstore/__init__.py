"""Encode video clips once into Zarr on S3, then read any window of them, all streams in step."""
