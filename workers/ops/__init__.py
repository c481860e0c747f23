"""The ops that a dataset is a tree of."""
