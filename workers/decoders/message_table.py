"""Turns a message descriptor and the wanted fields into the table that drives the native decoder."""

from dataclasses import dataclass, field
from typing import Any

from google.protobuf.descriptor import FieldDescriptor as Type

from workers.common.errors import ConfigError
from workers.decoders.descriptors import message_class
from workers.native import kernels

Encoding = kernels.Encoding

# Each protobuf type's encoding and item width.
_LAYOUTS = {
    protobuf_type: layout
    for layout, types in {
        (Encoding.BOOL, 1): [Type.TYPE_BOOL],
        (Encoding.VARINT32, 4): [Type.TYPE_INT32, Type.TYPE_UINT32, Type.TYPE_ENUM],
        (Encoding.VARINT64, 8): [Type.TYPE_INT64, Type.TYPE_UINT64],
        (Encoding.ZIGZAG32, 4): [Type.TYPE_SINT32],
        (Encoding.ZIGZAG64, 8): [Type.TYPE_SINT64],
        (Encoding.FIXED32, 4): [Type.TYPE_FLOAT, Type.TYPE_FIXED32, Type.TYPE_SFIXED32],
        (Encoding.FIXED64, 8): [Type.TYPE_DOUBLE, Type.TYPE_FIXED64, Type.TYPE_SFIXED64],
        (Encoding.DELIMITED, 0): [Type.TYPE_BYTES, Type.TYPE_STRING, Type.TYPE_MESSAGE],
    }.items()
    for protobuf_type in types
}

_NONE = -1


@dataclass
class _Map:
    entries: dict[str, "_Node"] = field(default_factory=dict)
    other_keys: int = _NONE


@dataclass
class _Node:
    descriptor: Any
    columns: dict[str, int] = field(default_factory=dict)
    children: dict[str, "_Node"] = field(default_factory=dict)
    maps: dict[str, _Map] = field(default_factory=dict)
    oneofs: dict[str, int] = field(default_factory=dict)  # the column that says which field is set


class MessageTable:
    """Collects the columns wanted from a message. Each method returns its column's number.

    A path names fields from the root. After a map with string keys comes a key, which leads to
    that entry's value: ("features", "feature", "label", "int64_list", "value"). A path can't go
    through a repeated message. An absent field gives a row with no items.
    """

    def __init__(self, descriptor: Any) -> None:
        self._root = _Node(descriptor)
        self._widths: list[int] = []

    def values(self, *path: str) -> int:
        """The items of a number, bytes or string field."""
        node, name = self._walk(path)
        if name not in node.columns:
            node.columns[name] = self._add_column(_LAYOUTS[node.descriptor.fields_by_name[name].type][1])
        return node.columns[name]

    def chosen(self, *path: str) -> int:
        """The number (uint32) of the field that is set in a oneof."""
        return self._chosen_column(*self._walk(path))

    def other_keys(self, *path: str) -> int:
        """The keys of a map that no other path names."""
        node, name = self._walk(path)
        wanted = node.maps.setdefault(name, _Map())
        if wanted.other_keys == _NONE:
            wanted.other_keys = self._add_column(0)
        return wanted.other_keys

    def build(self) -> kernels.MessageDecoder:
        table = _Flattened()
        table.add(self._root)
        return kernels.MessageDecoder(self._widths, table.nodes, table.maps, table.oneofs)

    def _walk(self, path: tuple[str, ...]) -> tuple[_Node, str]:
        node, (name, *rest) = self._root, path
        while True:
            described = node.descriptor.fields_by_name.get(name)
            if described is not None and described.containing_oneof is not None:
                # Setting another field of the oneof discards this one, so all of them are followed.
                self._chosen_column(node, described.containing_oneof.name)
            if not rest:
                return node, name
            step, *rest = rest
            if described.message_type.GetOptions().map_entry:
                entries = node.maps.setdefault(name, _Map()).entries
                node, name = entries.setdefault(step, _Node(described.message_type)), "value"
            elif described.is_repeated:
                raise ValueError(f"{described.full_name} is a repeated message")
            else:
                node, name = node.children.setdefault(name, _Node(described.message_type)), step

    def _chosen_column(self, node: _Node, oneof: str) -> int:
        if oneof not in node.oneofs:
            node.oneofs[oneof] = self._add_column(4)
        return node.oneofs[oneof]

    def _add_column(self, width: int) -> int:
        self._widths.append(width)
        return len(self._widths) - 1


def table_for(message: str) -> MessageTable:
    """For one of the messages of protos/."""
    return MessageTable(message_class(message).DESCRIPTOR)


class _Flattened:
    """The tree as the kernel's lists, parents before their children."""

    def __init__(self) -> None:
        self.nodes: list[kernels.Node] = []
        self.maps: list[kernels.Map] = []
        self.oneofs: list[kernels.Oneof] = []

    def add(self, node: _Node) -> tuple[int, list[int]]:
        """The node's number, and all the columns at or below it."""
        for name in node.columns.keys() & (node.children.keys() | node.maps.keys()):
            raise ConfigError(f"fields reads {name!r} both whole and in part. Keep one of the two ways.")
        number = len(self.nodes)
        self.nodes.append(kernels.Node([], []))
        targets = {name: {"column": column} for name, column in node.columns.items()}
        filled = {name: [column] for name, column in node.columns.items()}
        for name, child in node.children.items():
            child_number, filled[name] = self.add(child)
            targets[name] = {"child": child_number}
        for name, wanted in node.maps.items():
            map_number, filled[name] = self._add_map(wanted)
            targets[name] = {"map": map_number}
        for oneof, chosen in node.oneofs.items():
            members = [member.name for member in node.descriptor.oneofs_by_name[oneof].fields]
            for name in members:
                targets.setdefault(name, {})["oneof"] = len(self.oneofs)
            self.oneofs.append(kernels.Oneof(chosen, [c for name in members for c in filled.get(name, [])]))

        rules = []
        for name, target in targets.items():
            described = node.descriptor.fields_by_name[name]
            encoding, _ = _LAYOUTS[described.type]
            rules.append(kernels.Rule(described.number, encoding, described.is_repeated, **target))
        columns = [*node.oneofs.values(), *(column for group in filled.values() for column in group)]
        self.nodes[number] = kernels.Node(rules, columns)
        return number, columns

    def _add_map(self, wanted: _Map) -> tuple[int, list[int]]:
        entries = []
        columns = [] if wanted.other_keys == _NONE else [wanted.other_keys]
        for key, entry in wanted.entries.items():
            number, below = self.add(entry)
            entries.append((key, number))
            columns += below
        self.maps.append(kernels.Map(entries, wanted.other_keys))
        return len(self.maps) - 1, columns
