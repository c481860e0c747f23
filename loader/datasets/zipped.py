"""The source of `Dataset.zip`: record i is record i of each of its members, side by side."""

import secrets
from dataclasses import replace

from loader.datasets.base import GetExecutor, Source, digest_of
from workers.common.errors import ConfigError, DataError
from workers.ops.recipes import Zipped
from workers.orders.layout import Layout
from workers.orders.subset_layout import SubsetLayout
from workers.schema.schema import GEOMETRY, FieldSpec, Schema


class ZipSource(Source):
    """A member with a name lends it to its only field, or has its fields put under it."""

    def __init__(self, members: list[Source], names: list[str | None]) -> None:
        super().__init__()
        self.inners = members
        self._names = names
        self._schema: Schema | None = None

    def __str__(self) -> str:
        return " zipped with ".join(map(str, self.inners))

    def count(self, get_executor: GetExecutor = None) -> int:
        first, *others = self.inners
        for other in others:
            if other.count(get_executor) != first.count(get_executor):
                raise DataError(
                    f"Datasets are zipped by position, but {first} has {first.count():,} records and {other} "
                    f"has {other.count():,}. Check that they belong together."
                )
        return first.count(get_executor)

    def schema(self, get_executor: GetExecutor = None) -> Schema:
        if self._schema is None:
            self.count(get_executor)
            self._schema = self._joined([source.schema(get_executor) for source in self.inners])
        return self._schema

    def fingerprint(self) -> str:
        return digest_of(" ".join(["zip", *sorted(source.fingerprint() for source in self.inners)]))

    def layout(self) -> Layout:
        layout, is_cached = self._largest().layout(), any(source.layout().is_cached for source in self.inners)
        return layout if layout.is_cached == is_cached else replace(layout, is_cached=is_cached)

    def _largest(self) -> Source:
        """Whose shards it takes for its own, since a window should spare fetching those again above all."""
        return max(
            sorted(self.inners, key=lambda each: each.fingerprint()), key=lambda each: each.layout().nbytes
        )

    def _joined(self, schemas: list[Schema]) -> Schema:
        specs: dict[str, FieldSpec] = {}
        members, pictures = [], []
        for source, given, schema in zip(self.inners, self._names, schemas, strict=True):
            names: dict[str, str] = {}
            for spec in schema.fields:
                name = (
                    spec.name
                    if given is None
                    else given
                    if len(schema.fields) == 1
                    else f"{given}.{spec.name}"
                )
                if name in specs:
                    raise ConfigError(
                        f"Two of the zipped datasets have a field {name!r}. Name them, as in "
                        "Dataset.zip(image=images, label=labels), or rename it with fields=."
                    )
                specs[name] = replace(spec, name=name)
                names |= {spec.name: name, spec.name + GEOMETRY: name + GEOMETRY}
            members.append((source.origin(), names))
            pictures += [names[name] for name in schema.pictures]
        lead = None
        if any(isinstance(source.layout(), SubsetLayout) for source in self.inners):
            lead = next(iter(members[self.inners.index(self._largest())][1].values()), None)
        row_bytes, recipe = sum(schema.row_bytes for schema in schemas), Zipped(tuple(members), lead)
        return Schema(
            "zip", tuple(specs.values()), False, row_bytes, secrets.token_hex(8), recipe, tuple(pictures)
        )
