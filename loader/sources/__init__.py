"""What a dataset's records are, and how to ask a pool for them."""
