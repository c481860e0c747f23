"""Says why a wait for the workers has to end."""

import copy
import time

from loader.cluster.client import UnansweredError, failure_to_start
from loader.cluster.heartbeat import Crew
from loader.cluster.registration import Ticket
from loader.cluster.spec import UNNAMED
from loader.executors.calls import Attempt
from loader.executors.handles import Roster
from loader.executors.retry import is_unreadable, retry_seconds
from workers.common.errors import LoaderError, WorkerError

# Long enough for a service to be stopped and started again under its trainers.
_GRACE_SECONDS = 20.0
_REPLACEMENTS_SHOWN = 2


def lack_of_workers(crew: Crew, roster: Roster, ticket: Ticket, seconds: float) -> LoaderError | None:
    """The reason to give up before the timeout, if there is one, after `seconds` with no worker ready."""
    refusals = [peer.refusal for peer in roster.peers if peer.refusal]
    if refusals and len(refusals) == len(roster.peers):
        may_pass = is_unreadable(refusals[0]) and seconds < retry_seconds(ticket.timeout)
        return None if may_pass else copy.copy(refusals[0])
    if crew.roll and crew.roll.trouble:
        return failure_to_start(crew.roll.trouble)
    if seconds < min(_GRACE_SECONDS, ticket.timeout):
        return None
    service = crew.desk.service
    if crew.trouble and not isinstance(crew.trouble, UnansweredError):
        return WorkerError(f"The workers have gone, as when a service is stopped. {crew.trouble}")
    # Once under way, a loader waits out its timeout: an autoscaler may be bringing a lost node back.
    if service != UNNAMED and not roster.peers and not roster.has_had_workers:
        return WorkerError(
            f"Service {service!r} has no running workers: it was scaled to 0, or the cluster has no room "
            f"for them. See `loader status {service}`, then add nodes or use `loader scale`."
        )
    return None


def diagnosis(
    headline: str, crew: Crew, roster: Roster, ticket: Ticket, attempts: list[Attempt]
) -> WorkerError:
    lines = [f"{ticket.name}: {headline}"]
    for peer in roster.peers:
        if oldest := next((attempt for attempt in attempts if attempt.peer is peer), None):
            state = f"has not answered a {oldest.call.method} in {oldest.seconds:.0f} s"
        elif peer.trouble:
            state = f"failed: {peer.trouble.strip()}"
        elif peer.asked:
            state = f"has not started or answered in {time.monotonic() - peer.silent_since:.0f} s"
        else:
            state = "is idle"
        lines.append(f"  {peer} {state}")
    if not roster.peers:
        lines.append(f"  service {crew.desk.service!r} has no running workers")
    if crew.roll:
        lines += [
            f"  {each.describe(ticket.worker_name)}" for each in crew.roll.replaced[-_REPLACEMENTS_SHOWN:]
        ]
    return WorkerError("\n".join(lines))
