"""A loader's counters, and what they say about its bottleneck."""
