"""A dataset's shards, and which record stands at each place of an epoch. Integer arithmetic only."""
