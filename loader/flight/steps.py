"""A delivery as part of a message, and back."""

from typing import Any

import numpy as np

from loader.batch import Batch
from loader.flight.errors import error_as_json, error_from_json
from loader.flight.messages import MessageWriter
from loader.metrics.sources import Tally
from loader.plans.planner import Position
from loader.prefetch.collate import Delivery
from loader.prefetch.skips import Skipped
from workers.common.errors import DataError

_NUMBERS = ("pad", "carried", "global_count", "epoch", "step")
_OTHERS = ("index", "mask", "lengths", "valid")
_OPTIONAL = (
    "source",
    "global_tokens",
    "bucket_key",
    "segment_ids",
    "positions",
    "segment_offsets",
    "cu_seqlens",
    "max_seqlen",
)


def step_of(delivery: Delivery, writer: MessageWriter) -> dict[str, Any]:
    batch = delivery.batch
    fields = {name: writer.value(values, name) for name, values in batch.items()}
    sent: dict[str, Any] = {
        "fields": {"$": "dict", "items": list(fields.items())} if "$" in fields else fields
    }
    sent |= {name: int(getattr(batch, name)) for name in _NUMBERS}
    sent |= {name: writer.value(getattr(batch, name)) for name in (*_OTHERS, "extras")}
    sent |= {name: writer.value(value) for name in _OPTIONAL if (value := getattr(batch, name)) is not None}
    step = {"batch": sent, "counts": [delivery.records, delivery.padded_items, delivery.padding_items]}
    if delivery.collated is not None:
        step["collated"] = writer.value(delivery.collated)
    if delivery.skipped:
        step["skipped"] = [
            [each.record, error_as_json(each.error), each.substitute] for each in delivery.skipped
        ]
    if tally := delivery.tally:
        step["sources"] = [tally.names, tally.counts.tolist(), list(tally.passes.items())]
    return step


def delivery_of(step: dict[str, Any], after: Position, kinds: dict[str, Any]) -> Delivery:
    """`kinds` are the arguments of `Batch` that list the fields of some kind."""
    sent, (records, padded_items, padding_items) = step["batch"], step["counts"]
    known = {name: sent[name] for name in (*_NUMBERS, *_OTHERS, "extras", *_OPTIONAL) if name in sent}
    skipped, tally = [], None
    for record, described, substitute in step.get("skipped", ()):
        error = error_from_json(described)
        assert isinstance(error, DataError)
        skipped.append(Skipped(record, error, substitute))
    if "sources" in step:
        names, counts, passes = step["sources"]
        tally = Tally(names, np.array(counts), {tuple(key): each for key, each in passes})
    batch = Batch(sent["fields"], **known, **kinds)
    return Delivery(
        batch, after, records, 0, padded_items, padding_items, skipped, False, step.get("collated"), tally
    )
