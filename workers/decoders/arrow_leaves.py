"""The names that an Arrow schema offers. A struct's members go by dotted names."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from workers.common.errors import DataError
from workers.common.limits import Limits
from workers.decoders.arrow_columns import Descent
from workers.decoders.arrow_objects import python_values
from workers.decoders.arrow_types import is_encoded, is_list, joined, unit_of
from workers.decoders.nested_names import Path, ambiguity, exact_name
from workers.schema.conform import STEP_LENGTHS
from workers.schema.objects import objects_column
from workers.schema.take import Part, strings_part


class _Node(NamedTuple):
    """A column, or a member of a struct at any depth within one."""

    column: int
    path: Path  # the column's name, then a member's at each struct
    numbers: range = range(0)  # of the Parquet columns to read for it
    lists: int = 0  # how many it lies within
    is_default: bool = True
    kind: Any = None  # of its items
    is_leaf: bool = True
    is_object: bool = False


class Leaves:
    """What a schema offers, and which of its columns the wanted names need.

    `wanted` says for each name what it is asked for as: "object", "int64", "uint64", "float64" or "" for
    whatever it is. That matters only where the stored type doesn't settle it, as for a decimal.
    """

    def __init__(
        self, schema: Any, wanted: Mapping[str, str], with_defaults: bool, limits: Limits, path: str
    ) -> None:
        self._limits, self._path, self._count = limits, path, 0
        self._nodes: dict[str, list[_Node]] = {}
        for column, field in enumerate(schema):
            for name, node in self._below(field.type, _Node(column, (field.name,))):
                self._nodes.setdefault(name, []).append(node)
        own = [node for name, nodes in self._nodes.items() for node in nodes if ".".join(node.path) == name]
        self._exact = {exact_name(node.path): [node] for node in own}
        self._repeated = [path for path, count in Counter(node.path for node in own).items() if count > 1]
        leaves = [(name, node) for name, nodes in self._nodes.items() for node in nodes if node.is_leaf]
        self.defaults = list(dict.fromkeys(name for name, leaf in leaves if leaf.is_default))
        steps = [name + STEP_LENGTHS for name, leaf in leaves if leaf.lists > 1 and not leaf.is_object]
        self._wanted = dict.fromkeys([*self.defaults, *steps] if with_defaults else (), "") | dict(wanted)
        self._values: dict[str, _Node] = {}
        self._steps: dict[str, _Node] = {}
        for name, asked in self._wanted.items():
            if found := self._find(name, asked == "object"):
                self._values[name] = found
            elif (found := self._find(name.removesuffix(STEP_LENGTHS), False)) and found.lists > 1:
                self._steps[name] = found._replace(is_object=False)
        self.names = list(dict.fromkeys([*self._nodes, *steps, *self._values, *self._steps]))
        self.units = {
            name: unit
            for name, node in self._values.items()
            if not node.is_object and (unit := unit_of(node.kind))
        }
        chosen = [*self._values.values(), *self._steps.values()]
        self.columns = sorted({node.column for node in chosen})
        self.numbers = sorted({number for node in chosen for number in node.numbers})
        self.leaves_some_out = len(self.columns) < len(schema)

    def parts(self, table: Any) -> dict[str, Part]:
        """`table` has at least the columns that are needed."""
        needed = {node.path[0] for node in (*self._values.values(), *self._steps.values())}
        columns = {name: joined(table.column(name)) for name in needed}
        parts = {}
        for name, node in (self._values | self._steps).items():
            column, path = columns[node.path[0]], node.path[1:]
            if node.is_object:
                parts[name] = strings_part(objects_column(python_values(column, path)), object)
            elif name in self._steps:
                parts[name] = Descent(column, path).step_lengths()
            else:
                parts[name] = Descent(column, path).values(self._wanted[name])
        return parts

    def _find(self, name: str, as_object: bool) -> _Node | None:
        found = self._nodes.get(name) or self._exact.get(name, [])
        if as_object:
            found = [node for node in found if name in (".".join(node.path), exact_name(node.path))]
        else:
            found = [node for node in found if node.is_leaf] or found
        if len(found) > 1:
            raise DataError(ambiguity(node.path for node in found), path=self._path, field=name)
        if not found:
            return None
        self._check_readable(name, found[0])
        return found[0]._replace(is_object=True) if as_object else found[0]

    def _check_readable(self, name: str, node: _Node) -> None:
        import pyarrow as pa

        # What holds it is picked by name, and what it holds becomes keys.
        if any(path[: len(node.path)] == node.path[: len(path)] for path in self._repeated):
            raise DataError(ambiguity([node.path]), path=self._path, field=name)
        is_old_interval = str(node.kind) in ("month_interval", "day_time_interval")
        if is_old_interval and not hasattr(pa.lib, "DayTimeIntervalArray"):
            problem = f"is a {node.kind}, which pyarrow {pa.__version__} can't read"
            raise DataError(
                f"{problem}. Upgrade that, or name the other columns in fields=.", path=self._path, field=name
            )

    def _below(self, kind: Any, node: _Node, depth: int = 0) -> Iterator[tuple[str, _Node]]:
        import pyarrow as pa

        if depth > self._limits.nesting:
            problem = f"is nested {depth} deep or more, {self._limits.exceeded('nesting')}"
            raise DataError(problem, path=self._path, field=node.path[0])
        name, first = ".".join(node.path), self._count
        if isinstance(kind, pa.BaseExtensionType):  # which Parquet reads only whole
            inner = list(self._below(kind.storage_type, node, depth))
            yield from ((key, each._replace(numbers=range(first, self._count))) for key, each in inner)
        elif is_encoded(kind):
            yield from self._below(kind.value_type, node, depth + 1)
        elif is_list(kind):
            yield from self._below(kind.field(0).type, node._replace(lists=node.lists + 1), depth + 1)
        elif pa.types.is_struct(kind):
            # Hugging Face's images and sounds, where the column's own name stands for the bytes.
            is_media = sorted(field.name for field in kind) == ["bytes", "path"]
            for field in kind:
                member = node._replace(
                    path=(*node.path, field.name), is_default=node.is_default and not is_media
                )
                for key, each in self._below(field.type, member, depth + 1):
                    if is_media and field.name == "bytes":
                        yield name, each._replace(is_default=node.is_default)
                    yield key, each
            yield (
                name,
                node._replace(numbers=range(first, self._count), kind=kind, is_leaf=False, is_object=True),
            )
        else:
            self._count += 1
            yield (
                name,
                node._replace(numbers=range(first, first + 1), kind=kind, is_object=pa.types.is_union(kind)),
            )
