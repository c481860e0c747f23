"""tf.Example: a map from feature names to lists of bytes, floats or integers."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from workers.columns.column import Array, Column, first_true
from workers.common.errors import RowError
from workers.decoders.base import FolderOf, Program, Sampler, typed
from workers.decoders.descriptors import discard_unknown, parse
from workers.decoders.message_table import MessageTable, table_for
from workers.schema.conform import Stored
from workers.schema.field import Field, ItemType, type_name

# By the number of each in Feature's oneof.
LIST_NAMES = {1: "bytes_list", 2: "float_list", 3: "int64_list"}
ITEM_TYPES: dict[int, ItemType] = {1: bytes, 2: np.dtype("float32"), 3: np.dtype("int64")}
_KINDS = {type_name(item_type): kind for kind, item_type in ITEM_TYPES.items()}

FEATURES = ("context", "feature")
FEATURE_LISTS = ("feature_lists", "feature_list")


def is_example(payload: bytes) -> bool:
    """Many other messages parse as one, with stray bytes for names and with features that hold nothing."""
    if (message := parse("SequenceExample", payload)) is None:
        return False
    has_unknown = discard_unknown(message)
    context, lists = message.context.feature, message.feature_lists.feature_list
    features = [*context.values(), *(step for each in lists.values() for step in each.feature)]
    held = [getattr(each, kind).value for each in features if (kind := each.WhichOneof("kind"))]
    names = [*context, *lists]
    has_plain_names = bool(names) and all(name and name.isprintable() for name in names)
    if has_unknown:
        return has_plain_names and 2 * sum(map(bool, held)) > len(features)
    # A name with no Feature beside it gains an empty one, which makes the message longer.
    return any(held) or (has_plain_names and (bool(held) or message.ByteSize() == len(payload)))


def new_table() -> MessageTable:
    # Parsed as an Example, a SequenceExample would lose its lists unnoticed.
    return table_for("SequenceExample")


def kind_of(item_type: ItemType) -> int:
    return _KINDS[type_name(item_type)]


def kinds_of(chosen: Column) -> Array:
    """Each row's kind of list; 0 where the feature is absent or has none."""
    numbers = chosen.values.view(np.uint32)
    if len(numbers) == len(chosen):
        return numbers
    kinds = np.zeros(len(chosen), np.uint32)
    kinds[chosen.counts > 0] = numbers
    return kinds


def commonest_kind(chosen: Column) -> int:
    return int(np.bincount(chosen.values.view(np.uint32), minlength=1).argmax())


def _first_key(keys: Column) -> tuple[int, str]:
    return keys.row_of(0), keys.byte_strings()[0].decode(errors="backslashreplace")


class ExampleDecoder:
    has_free_names = True

    def discover(self, sample: Sampler, wanted: Collection[str]) -> dict[str, ItemType | None]:
        names = keys_in(sample, FEATURES)
        table = new_table()
        numbers = [table.chosen(*FEATURES, name, "kind") for name in names]
        columns = sample(table.build())
        kinds = [commonest_kind(columns[number]) for number in numbers]
        return {name: ITEM_TYPES.get(kind) for name, kind in zip(names, kinds, strict=True)}

    def program(self, types: Mapping[str, ItemType], takes_all: bool) -> Program:
        return program_on(new_table(), types, takes_all)


def keys_in(sample: Sampler, path: tuple[str, str]) -> list[str]:
    table = new_table()
    number = table.other_keys(*path)
    return sorted({key.decode(errors="replace") for key in set(sample(table.build())[number].byte_strings())})


def program_on(table: MessageTable, types: Mapping[str, ItemType], takes_all: bool) -> Program:
    """For the features, in a table that may already have columns for feature lists."""
    kinds = {name: kind_of(item_type) for name, item_type in types.items()}
    values = {name: table.values(*FEATURES, name, LIST_NAMES[kinds[name]], "value") for name in types}
    chosen = {name: table.chosen(*FEATURES, name, "kind") for name in types}
    leftovers = [table.other_keys(*FEATURES), table.other_keys(*FEATURE_LISTS)] if takes_all else []

    def extract(columns: list[Column], folder_of: FolderOf) -> dict[str, Stored]:
        if leftovers:
            _refuse_leftovers(*(columns[number] for number in leftovers))
        stored = {}
        for name, item_type in types.items():
            found = kinds_of(columns[chosen[name]])
            present = found == kinds[name]
            if (row := first_true(~present & (found != 0))) is not None:
                raise other_type(row, name, found[row], item_type)
            stored[name] = Stored(replace(typed(columns[values[name]], item_type), valid=present))
        return stored

    return Program(table.build(), extract, values)


def other_type(row: int, name: str, found: int, expected: ItemType) -> RowError:
    return RowError(
        row,
        f"holds {type_name(ITEM_TYPES[found])}, but the schema has {type_name(expected)}. "
        "A feature needs one type throughout: write this record again, or leave the feature out of fields=.",
        name,
    )


def _refuse_leftovers(features: Column, feature_lists: Column) -> None:
    if feature_lists.offsets[-1]:
        row, name = _first_key(feature_lists)
        fitting = Field(f"feature_lists/{name}", dtype="int64", shape=(None,))
        raise RowError(
            row,
            "is a feature list that was not in the sample that the schema came from. List what to read in "
            f"fields=; for this list, {fitting} would fit, with dtype='float32' or bytes if it holds those.",
            name,
        )
    if features.offsets[-1]:
        row, name = _first_key(features)
        example = repr(Field(name, dtype="int64", shape=(None,)))
        raise RowError(
            row,
            "was not in the sample that the schema came from. List what to read in fields=; for this "
            f"feature, {example} would fit, with dtype='float32' or bytes if it holds those.",
            name,
        )
