"""Builds a dataset's tree of ops from users' arguments, and resolves it."""
