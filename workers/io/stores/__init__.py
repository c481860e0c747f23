"""Object storage: S3 and GCS through pyarrow, HTTP, and any pyarrow or fsspec filesystem."""
