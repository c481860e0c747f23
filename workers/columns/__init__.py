"""Columns of values, the memory that they lie in, and random numbers by record."""

from workers.columns.column import Column

__all__ = ["Column"]  # which earlier releases' pickles look for here
