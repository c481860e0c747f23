"""Writing record files."""
