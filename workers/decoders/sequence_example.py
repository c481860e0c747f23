"""SequenceExample: an Example's features as context, and lists that have a Feature for each step."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from workers.columns.buffers import fresh
from workers.columns.column import Column, first_true, gather
from workers.common.errors import RowError
from workers.common.limits import Limits
from workers.decoders import example
from workers.decoders.base import FolderOf, Program, Sampler, decode_strings, typed
from workers.decoders.message_table import table_for
from workers.schema.conform import STEP_LENGTHS, Stored
from workers.schema.field import Field, ItemType
from workers.schema.schema import Payload, SequenceNames

# Before a list's name it tells the list from a context feature, and after it gives each step's count.
_PREFIX, _SUFFIX = "feature_lists/", STEP_LENGTHS


def example_or_sequence(sample: Sampler, fields: list[Field], limits: Limits) -> Payload:
    """Plain Examples, unless a feature list is in the sample or asked for."""
    lists = example.keys_in(sample, example.FEATURE_LISTS)
    if not lists and not any(str(field.source).startswith(_PREFIX) for field in fields):
        return "example"
    return SequenceNames(tuple(lists), frozenset(example.keys_in(sample, example.FEATURES)))


class SequenceDecoder:
    has_free_names = True

    def __init__(self, names: SequenceNames) -> None:
        self._lists, self._context = names.lists, names.context

    def discover(self, sample: Sampler, wanted: Collection[str]) -> dict[str, ItemType | None]:
        found = example.ExampleDecoder().discover(sample, wanted)
        table = example.new_table()
        numbers = [table.values(*example.FEATURE_LISTS, name, "feature") for name in self._lists]
        columns = sample(table.build())
        for key, number in zip(self._lists, numbers, strict=True):
            item_type, is_ragged = _survey(columns[number])
            usual = _PREFIX + key if key in self._context else key
            for name in dict.fromkeys([usual, _PREFIX + key] if wanted else [usual]):
                found[name] = item_type
                if wanted or is_ragged:
                    found[name + _SUFFIX] = np.dtype("int64")
        return found

    def program(self, types: Mapping[str, ItemType], takes_all: bool) -> Program:
        table = example.new_table()
        lists = {name: found for name in types if (found := self._list_of(name))}
        numbers = {name: table.values(*example.FEATURE_LISTS, lists[name][0], "feature") for name in lists}
        context = example.program_on(table, {n: t for n, t in types.items() if n not in lists}, takes_all)
        steps = _Steps()

        def extract(columns: list[Column], folder_of: FolderOf) -> dict[str, Stored]:
            stored = context.extract(columns, folder_of)
            for name, (_, is_lengths) in lists.items():
                found = columns[numbers[name]]
                stored[name] = steps.lengths(found) if is_lengths else steps.values(found, name, types[name])
            return stored

        return replace(context, extract=extract)

    def _list_of(self, name: str) -> tuple[str, bool] | None:
        """The list that a name stands for, and whether for its steps' lengths."""
        if name in self._context:
            return None
        if name in self._lists:
            return name, False
        key = name.removeprefix(_PREFIX)
        if key in self._lists or not key.endswith(_SUFFIX):
            return (key, False) if key != name else None
        measured = key.removesuffix(_SUFFIX)
        return (measured, True) if key != name or measured in self._lists else None


class _Steps:
    """Decodes a list's Features, which come as strings."""

    def __init__(self) -> None:
        table = table_for("Feature")
        self._values = {kind: table.values(name, "value") for kind, name in example.LIST_NAMES.items()}
        self._chosen = table.chosen("kind")
        self._kernel = table.build()

    def decode(self, features: Column) -> tuple[Column, dict[int, Column]]:
        """With a row for each step: its kind of list, and its values by kind."""
        columns = decode_strings(self._kernel, features)
        by_kind = {kind: typed(columns[n], example.ITEM_TYPES[kind]) for kind, n in self._values.items()}
        return columns[self._chosen], by_kind

    def lengths(self, features: Column) -> Stored:
        counts = np.sum([column.counts for column in self.decode(features)[1].values()], axis=0)
        return Stored(Column(counts, features.offsets), steps=Column(np.ones_like(counts), features.offsets))

    def values(self, features: Column, name: str, item_type: ItemType) -> Stored:
        chosen, by_kind = self.decode(features)
        kinds, kind = example.kinds_of(chosen), example.kind_of(item_type)
        if (step := first_true((kinds != kind) & (kinds != 0))) is not None:
            raise example.other_type(features.row_of(step), name, kinds[step], item_type)
        column = by_kind[kind]
        joined = replace(column, offsets=column.offsets[features.offsets])
        return Stored(joined, steps=Column(column.counts, features.offsets))


def _survey(features: Column) -> tuple[ItemType | None, bool]:
    """The commonest type of a sample's steps, and whether they differ in length."""
    steps = _Steps()
    while True:
        try:
            chosen, by_kind = steps.decode(features)
        except RowError as error:  # it raises when it is read in earnest
            features = gather([features], np.delete(np.arange(len(features)), error.row), fresh)
            continue
        kind = example.commonest_kind(chosen)
        lengths = np.unique(by_kind[kind].counts).tolist() if kind else []
        return example.ITEM_TYPES.get(kind), not (len(lengths) == 1 and lengths[0])
