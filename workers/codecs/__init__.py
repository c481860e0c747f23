"""Codecs, which decode a field's bytes into arrays."""
