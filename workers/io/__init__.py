"""Reads the bytes of files and lists folders, on a disk or in a store."""
