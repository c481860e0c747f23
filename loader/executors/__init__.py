"""Runs requests: inline, in threads, or on Ray's workers."""
