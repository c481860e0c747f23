"""The few looks inside a loader that tests of failures and of memory need."""

from loader.datasets.resolve import resolve
from loader.executors.remote import RayExecutor
from loader.iterator import tree_session_of


def await_workers(loader):
    """Until each of its Ray workers is ready. Returns their handles."""
    tree_session_of(loader).await_workers()
    return dispatcher_of(loader).handles.workers


def worker_pids(loader):
    return [worker.where.pid for worker in await_workers(loader)]


def dispatcher_of(loader):
    executor = tree_session_of(loader).executor()
    return getattr(executor, "_ray", executor).connect()


def in_workers(loader, look):
    """`look(actor)` in each of its workers."""
    import ray

    return ray.get([each.actor.__ray_call__.remote(look) for each in dispatcher_of(loader).handles.workers])


def resolved(dataset):
    return resolve(dataset._op)


def paths_of(dataset):
    return dataset._op.paths


def rows_requested(monkeypatch):
    """A list that gets the size of each request to Ray's workers from now on."""
    sizes, submit = [], RayExecutor.submit

    def noting(self, tree, request, *rest):
        sizes.append(len(request.records))
        return submit(self, tree, request, *rest)

    monkeypatch.setattr(RayExecutor, "submit", noting)
    return sizes
