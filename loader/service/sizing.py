"""How many workers to start when the user doesn't say."""

from workers.machine import core_count

# Each is a Python process of about 100 MB, and more than this rarely helps one host's trainers.
MOST_DEFAULT_WORKERS = 32


def default_local_workers() -> int:
    return min(core_count(), MOST_DEFAULT_WORKERS)
