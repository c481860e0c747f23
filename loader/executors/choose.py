"""Picks a loader's executor."""

from loader.cluster.connect import CONNECTION
from loader.cluster.registration import Registration
from loader.executors.base import Executor
from loader.executors.inline import InlineExecutor
from loader.executors.remote import RayExecutor
from loader.executors.startup import StartupExecutor
from loader.executors.threads import ThreadExecutor
from loader.settings import Settings
from workers.ops.base import Op
from workers.ops.files import files_in


def choose_executor(tree: Op, settings: Settings, registration: Registration) -> Executor:
    if settings.is_inline:
        return InlineExecutor(settings.timeout, registration.disk_cache)
    if settings.executor == "threads":
        return ThreadExecutor(settings.workers, settings.timeout, registration.disk_cache)
    files = files_in(tree)
    registration.caches_shards = (
        any(each.may_be_cached() for each in files) and not registration.has_own_lanes
    )
    ray = RayExecutor(registration, settings.transport == "auto")
    # What the threads load, the workers load again, and so would the threads of every other rank.
    is_loaded_by_all = registration.caches_shards and registration.world_size > 1
    loads_much = is_loaded_by_all or any(each.is_remote for each in files)
    if (
        settings.service
        or not CONNECTION.would_start_ray
        or loads_much
        or tree.has_user_code
        or tree.may_crash
        or settings.collate
    ):
        return ray
    return StartupExecutor(ThreadExecutor(None, settings.timeout, registration.disk_cache), ray, registration)


def is_misjudged(tree: Op, settings: Settings, registration: Registration) -> bool:
    """Whether indexing has found cached shards that were not expected, and others may read them too."""
    is_shared = (
        settings.service is not None or registration.world_size > 1
    ) and not registration.has_own_lanes
    if registration.caches_shards or not is_shared or settings.is_inline or settings.executor != "ray":
        return False
    return any(each.indexed and each.indexed.is_cached for each in files_in(tree))
