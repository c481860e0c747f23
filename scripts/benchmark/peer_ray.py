"""Starts Ray as its own users do."""

import logging
import os
from pathlib import Path
from typing import Any


def quiet_ray(scratch: Path) -> Any:
    """With its workers as nice as every other contender's."""
    # With this file present, Ray doesn't ask metadata addresses which cloud it is on.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=str(scratch),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_worker_niceness="0",
        RAY_DATA_DISABLE_PROGRESS_BARS="1",
    )
    import ray

    ray.init(include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    return ray
