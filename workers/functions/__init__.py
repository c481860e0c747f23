"""Users' functions: sending them to workers, and running them so that their results can be repeated."""
