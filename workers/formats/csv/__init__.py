"""CSV and TSV. Rows are found and typed when a file is indexed, and pyarrow parses those that are read."""
