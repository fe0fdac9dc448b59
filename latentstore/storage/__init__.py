"""Bytes in and out of folders on local disks, S3 and other fsspec URLs, with retries and a chunk cache."""
