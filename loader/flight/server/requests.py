"""What a client may ask. Everything that it sends is checked here first, or by `Loader` and its states."""

import json
from typing import Annotated, Any, Literal, TypeVar

import pydantic

from loader.cluster.protocol import Heartbeat, LoaderReport, RankSettings
from loader.flight.messages import VERSION
from workers.common.errors import ConfigError
from workers.protocol.status import WorkerLocation

MOST_REQUEST_BYTES = 4 << 20
MOST_RANKS = 1 << 17
MOST_TIMEOUT = 3600.0  # since the longest of its trainers' is how long a service bears a stalled worker

_LONGEST_TEXT = 1000


def _text(given: Any) -> str:
    """Pydantic's own type refuses a name that isn't valid Unicode, as a file's may not be."""
    if not isinstance(given, str) or len(given) > _LONGEST_TEXT:
        raise ValueError(f"give text of up to {_LONGEST_TEXT:,} characters")
    return given


Text = Annotated[str, pydantic.PlainValidator(_text)]
Count = Annotated[int, pydantic.Field(ge=0, le=2**62)]
Amount = Annotated[float, pydantic.Field(ge=0, le=2**62)]


class _Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid")


class Request(_Model):
    version: Literal[1]
    service: Text


class LoaderRequest(Request):
    """`terms` are those that the trainer began with, and `state` is where it stands."""

    loader: Text
    options: dict[str, Any] = {}
    rank: Count = 0
    world_size: Annotated[int, pydantic.Field(ge=1, le=MOST_RANKS)] = 1
    job: Text | None = None
    terms: dict[Text, Text] | None = None
    state: dict[str, Any] | None = None


class LoadRequest(LoaderRequest):
    states: Annotated[list[Any], pydantic.Field(min_length=1)]
    allow_changes: bool = False
    exclude: list[Text] = []


class PlanRequest(LoaderRequest):
    """`loaded` is the state that the trainer last loaded."""

    question: Literal["place", "total_steps", "start_of", "advanced", "position_of", "require_steps"]
    number: Count = 0
    epoch: Count | None = None
    loaded: dict[str, Any] | None = None


class LocateRequest(LoaderRequest):
    row: Count


class Ticket(LoaderRequest):
    """`share` is as `Share` has it, and `ahead` the steps and the bytes that may be unacknowledged."""

    steps: Count | None = None
    share: (
        Annotated[
            list[Annotated[int, pydantic.Field(ge=0, le=65_536)]], pydantic.Field(min_length=3, max_length=3)
        ]
        | None
    ) = None
    ahead: Annotated[list[Count], pydantic.Field(min_length=2, max_length=2)] = [64, 1 << 26]

    @pydantic.model_validator(mode="after")
    def _check_share(self) -> "Ticket":
        if self.share and not 0 < self.share[1] <= self.share[2] - self.share[0]:
            raise ValueError(
                "share must be [first, steps, period], with at least one step, within the period"
            )
        return self


class _Figures(_Model):
    batches: Count
    records: Count
    wait_seconds: Amount
    assembly_seconds: Amount
    retries: Count
    skipped_records: Count
    padded_items: Count
    padding_items: Count
    padding_share: Amount
    wait_share: Amount
    bottleneck: Text | None
    verdict: Text | None


_Settings = Annotated[
    list[Annotated[Any, pydantic.PlainValidator(lambda v: v if isinstance(v, int | None) else _text(v))]],
    pydantic.Field(min_length=len(RankSettings._fields), max_length=len(RankSettings._fields)),
]


class _Report(_Model):
    name: Text
    job: Text | None
    rank: Count | None
    world_size: Count | None
    files: Text
    batches: Count
    rank_settings: _Settings | None
    figures: _Figures
    key: Text
    worker_seconds: Amount


class HeartbeatRequest(Request):
    process: Text
    host: Text
    pid: Count
    loaders: Annotated[list[_Report], pydantic.Field(max_length=256)]
    known_settings: Annotated[list[_Settings], pydantic.Field(max_length=64)]
    workers: Count
    revision: Text | None

    def heartbeat(self) -> Heartbeat:
        """Its timeout is left to the sessions that are run for it."""
        reports = []
        for each in self.loaders:
            settings = RankSettings(*each.rank_settings) if each.rank_settings else None
            arguments: dict[str, Any] = {"rank_settings": settings, "figures": dict(each.figures)}
            reports.append(LoaderReport(**dict(each) | arguments))
        known = frozenset(RankSettings(*each) for each in self.known_settings)
        where = WorkerLocation(f"outside {self.process}", self.host, self.pid)
        return Heartbeat(where, reports, known, self.workers, None, self.revision, is_outside=True)


Kind = TypeVar("Kind", bound=Request)


def parsed(kind: type[Kind], body: bytes | memoryview) -> Kind:
    """No message repeats much of what was sent."""
    if len(body) > MOST_REQUEST_BYTES:
        raise ConfigError(f"The request has {len(body):,} bytes, and the limit is {MOST_REQUEST_BYTES:,}.")
    try:
        content = json.loads(bytes(body))
    except (ValueError, RecursionError):
        raise ConfigError("The request isn't JSON. Send one object, in UTF-8.") from None
    if isinstance(content, dict) and content.get("version", VERSION) != VERSION:
        raise ConfigError(
            f"The request has version {content['version']!r:.20} of the protocol, and this service speaks "
            f"{VERSION}. Upgrade shardloader on the older side."
        )
    try:
        return kind.model_validate(content)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "its top level"
        raise ConfigError(f"The request is wrong at {place:.200}: {first['msg']}.") from None
