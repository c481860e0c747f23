"""Describes tables from a sample of their rows."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, TypeAlias, get_args

import numpy as np

from workers.columns.buffers import fresh
from workers.columns.column import Numbers
from workers.common.errors import ConfigError, DataError, RowError
from workers.readers.blocks import Loaded, Wanted, blocks_of
from workers.schema.common_types import asked_as, by_source, check_read_alike, common_type
from workers.schema.conform import Stored
from workers.schema.field import Field
from workers.schema.infer import check_sources, infer_schema, with_step_lengths
from workers.schema.schema import Schema
from workers.schema.take import ABSENT, Target, take
from workers.schema.units import Unit, UnitName, common_unit

_Place: TypeAlias = Callable[[RowError, int], DataError]


def describe(
    container: str,
    given: Mapping[str, Field] | None,
    sample: Callable[[Wanted], tuple[Numbers, Loaded]],
    place: _Place,
) -> Schema:
    check_read_alike((given or {}).values())
    sources = by_source((given or {}).values())
    asked = {source: asked_as([field.dtype for field in each]) for source, each in sources.items()}
    records, loaded = sample(Wanted(frozenset(asked.items()), not given))
    if nested := {name: "object" for name in _partly_objects(loaded) if not asked.get(name)}:
        records, loaded = sample(Wanted(frozenset((asked | nested).items()), not given))
    fields = dict(given or {name: Field(name) for name in _defaults(loaded)})
    names = dict.fromkeys(name for _, rows in loaded for name in rows.names)
    _check_not_within_maps(fields, names)
    check_sources(fields, list(names), may_be_unseen=True)
    wanted = {name: Field(name) for _, rows in loaded for block in rows.blocks for name in block.parts}
    wanted |= {str(field.source): field for field in fields.values()}
    values = {name: _sampled(name, field, loaded, records, place) for name, field in wanted.items()}
    if given is None:
        fields = with_step_lengths(fields, values)
    schema = infer_schema(container, fields, values, takes_all=given is None)

    def with_unit(field: Field, unit: Any) -> Field:
        """Users see the unit that was chosen, where there was a choice."""
        is_choice = len(_units(str(field.source), loaded)) > 1 and unit and unit.name in get_args(UnitName)
        return replace(field, unit=unit.name) if is_choice else field

    specs = (replace(spec, field=with_unit(spec.field, spec.unit)) for spec in schema.fields)
    return replace(schema, fields=tuple(specs))


def _partly_objects(loaded: Loaded) -> set[str]:
    """The names that are nested in some files, and plain in others."""
    parts = [each for _, rows in loaded for block in rows.blocks for each in block.parts.items()]
    filled = [(name, part.item_type is object) for name, part in parts if not part.is_all_null]
    return {name for name, is_object in filled if is_object} & {
        name for name, is_object in filled if not is_object
    }


def _defaults(loaded: Loaded) -> list[str]:
    """Less the nulls that stand, in some files, where others have something of another structure."""
    names = list(dict.fromkeys(name for _, rows in loaded for name in rows.defaults))
    filled = {name for _, rows in loaded for name in rows.defaults if rows.has_values(name)}

    def is_replaced(name: str) -> bool:
        """By a name within or around it, in files that lack the name itself."""
        others = (other for _, rows in loaded if name not in rows.defaults for other in rows.defaults)
        return any(
            other.startswith(f"{name}.") or (other in filled and name.startswith(f"{other}."))
            for other in others
        )

    return [name for name in names if name in filled or not is_replaced(name)]


def _units(name: str, loaded: Loaded) -> list[Unit]:
    stated = [(rows.units[name], rows.has_values(name)) for _, rows in loaded if name in rows.units]
    has_values = any(name in rows.names and rows.has_values(name) for _, rows in loaded)
    return list(dict.fromkeys(unit for unit, is_filled in stated if is_filled or not has_values))


def _sampled(name: str, field: Field, loaded: Loaded, records: Numbers, place: _Place) -> Stored:
    """Leaves out bad rows, which raise later, when a loader reads them. Raises if all are bad."""
    blocks, sources, rows = blocks_of(loaded, records)
    parts, units = [block.parts.get(name, ABSENT) for block in blocks], _units(name, loaded)
    item_type, unit = common_type(parts, field), common_unit(units, field.unit)
    if not isinstance(item_type, np.dtype):
        unit = None
    elif any(each != unit for each in units):
        item_type = np.dtype(np.int64)
    target, first_error = Target(item_type, unit, field.dtype is not None, field.unit is not None), None
    while True:
        try:
            return take(name, parts, sources, rows, target, fresh)
        except RowError as bad_row:
            first_error = first_error or place(bad_row, int(records[bad_row.row]))
            sources, rows = np.delete(sources, bad_row.row), np.delete(rows, bad_row.row)
            if len(rows) == 0:
                raise first_error from None


def _check_not_within_maps(fields: Mapping[str, Field], names: Collection[str]) -> None:
    """Or a key of a map would pass for a rare column, and its default would hide its values."""
    for name, field in fields.items():
        holder = str(field.source).rpartition(".")[0]
        if field.source not in names and f"{holder}.key" in names and f"{holder}.value" in names:
            raise ConfigError(
                f"Field {name!r}: {holder!r} is a map, whose keys aren't columns. Ask for {holder!r} whole, "
                "and take the key from it with map."
            )
