"""Turns record numbers into columns. A format picks the reader that suits its files."""
