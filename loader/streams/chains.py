"""Takes a stream's tree apart into a chain of ops for each source, and the sources' weights."""

from collections.abc import Iterator
from typing import NamedTuple

from workers import ops
from workers.ops.base import Op
from workers.orders.schedule import Phase, phase_at


class Chain(NamedTuple):
    """A source as the user built it. `above` are its ops, lowest first, with those above its mix."""

    name: str
    number: int | None
    below: Op
    stream: ops.Stream | None
    above: tuple[Op, ...]


def _name(steps: tuple[str, ...]) -> str:
    return "/".join(steps) or "0"


def _members(mix: ops.Mix) -> tuple[tuple[str, ...], list[Phase]]:
    if isinstance(mix, ops.NamedMix):
        return mix.names, mix.phases
    names = tuple(map(str, range(len(mix.children))))
    return names, [Phase(0, dict(zip(names, mix.weights, strict=True)))]


def chains_of(
    op: Op, above: tuple[Op, ...] = (), names: tuple[str, ...] = (), number: int | None = None
) -> Iterator[Chain]:
    if isinstance(op, ops.Stream) or not op.is_stream:
        stream = op if isinstance(op, ops.Stream) else None
        yield Chain(_name(names), number, stream.child if stream else op, stream, above)
    elif isinstance(op, ops.Mix):
        for place, (name, child) in enumerate(zip(_members(op)[0], op.children, strict=True)):
            yield from chains_of(child, above, (*names, name), place if number is None else number)
    else:
        yield from chains_of(op.children[0], (op, *above), names, number)


def phases_of(op: Op, names: tuple[str, ...] = ()) -> list[Phase]:
    """A stream that is a mix itself shares out its weight."""
    if isinstance(op, ops.Stream) or not op.is_stream:
        return [Phase(0, {_name(names): 1.0})]
    if not isinstance(op, ops.Mix):
        return phases_of(op.children[0], names)
    members, outer = _members(op)
    inner = {name: phases_of(child, (*names, name)) for name, child in zip(members, op.children, strict=True)}
    phases = []
    for first in sorted({phase.first for each in (outer, *inner.values()) for phase in each}):
        weights: dict[str, float] = {}
        for name, weight in phase_at(outer, first).weights.items():
            own = phase_at(inner[name], first)
            weights |= {source: weight * float(own.shares.get(source, 0)) for source in own.weights}
        phases.append(Phase(first, weights))
    return phases
