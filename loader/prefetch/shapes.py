"""The shapes and types that collating gives a schema's fields."""

from loader.batching import Batching, Packed, TokenBudget
from loader.descriptions import DataDesc
from loader.prefetch.collate_packed import packed_specs
from workers.schema.schema import Schema


def described(schema: Schema, batching: Batching | None, batch_size: int) -> list[DataDesc]:
    rows = None if isinstance(batching, TokenBudget) else batch_size
    shapes = {spec.name: spec.padded_shape for spec in schema.fields}
    if isinstance(batching, Packed):
        shapes = {name: (None, *shape) for name, shape in shapes.items()}
        for spec in packed_specs(batching, schema):
            shapes[spec.name] = (batching.length, *spec.shape[1:])
    types = {spec.name: spec.delivered_type for spec in schema.fields}
    return [DataDesc(name, (rows, *shape), types[name], layout=None) for name, shape in shapes.items()]
