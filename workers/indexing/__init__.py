"""Finds where each file's records lie, and caches that on disk."""
