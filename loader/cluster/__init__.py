"""Finds or starts Ray, and starts, watches and replaces its workers."""
