"""Pickles of what users' code holds and returns. They pass only between our own processes."""
