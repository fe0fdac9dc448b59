"""S3 and compatible stores: s3fs for credentials, writes and listings, and a direct path for ranged reads."""
