"""Says why a wait for the workers has to end."""

import copy
import time

from loader.cluster.channel import Channel
from loader.cluster.protocol import UnansweredError, failure_to_start
from loader.cluster.spec import UNNAMED
from loader.executors.calls import Attempt
from loader.executors.handles import Handles
from workers.common.errors import LoaderError, WorkerError
from workers.common.retry import retry_seconds
from workers.protocol.messages import is_unreadable

# Long enough for a service to be stopped and started again under its trainers.
_GRACE_SECONDS = 20.0
_REPLACEMENTS_SHOWN = 2


def lack_of_workers(channel: Channel, handles: Handles, seconds: float) -> LoaderError | None:
    """The reason to give up before the timeout, if there is one, after `seconds` with no worker ready."""
    cluster, registration = channel.cluster, channel.registration
    open_errors = [worker.open_error for worker in handles.workers if worker.open_error]
    if open_errors and len(open_errors) == len(handles.workers):
        may_pass = is_unreadable(open_errors[0]) and seconds < retry_seconds(registration.timeout)
        return None if may_pass else copy.copy(open_errors[0])
    if cluster.worker_list and cluster.worker_list.problem:
        return failure_to_start(cluster.worker_list.problem)
    if seconds < min(_GRACE_SECONDS, registration.timeout):
        return None
    service = cluster.service
    if cluster.problem and not isinstance(cluster.problem, UnansweredError):
        return UnansweredError(f"The workers have gone, as when a service is stopped. {cluster.problem}")
    # Once under way, a loader waits out its timeout: an autoscaler may be bringing a lost node back.
    if service != UNNAMED and not handles.workers and not handles.has_had_workers:
        return UnansweredError(
            f"Service {service!r} has no running workers: it was scaled to 0, or the cluster has no room "
            f"for them. See `loader status {service}`, then add nodes or use `loader scale`."
        )
    return None


def diagnosis(headline: str, channel: Channel, handles: Handles, attempts: list[Attempt]) -> WorkerError:
    cluster, registration = channel.cluster, channel.registration
    lines = [f"{registration.name}: {headline}"]
    for worker in handles.workers:
        if oldest := next((attempt for attempt in attempts if attempt.worker is worker), None):
            state = f"has not answered a {oldest.call.method} in {oldest.seconds:.0f} s"
        elif worker.problem:
            state = f"failed: {worker.problem.strip()}"
        elif worker.opening:
            state = f"has not started or answered in {time.monotonic() - worker.silent_since:.0f} s"
        else:
            state = "is idle"
        lines.append(f"  {worker} {state}")
    if not handles.workers:
        lines.append(f"  service {cluster.service!r} has no running workers")
    if cluster.worker_list:
        latest = cluster.worker_list.replaced[-_REPLACEMENTS_SHOWN:]
        lines += [f"  {each.describe(registration.worker_name)}" for each in latest]
    return WorkerError("\n".join(lines))
