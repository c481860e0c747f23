"""Reads the pickles of releases up to b43a76d, which name the classes of those releases.

A class that has only moved is found where it now is. One that is gone loads as a stand-in, which holds its
attributes and makes the op or value that has taken its place.
"""

import functools
from dataclasses import replace
from typing import Any

from workers import legacy_names
from workers.common.limits import Limits
from workers.legacy_names import moved_to
from workers.ops import Arrays, Concat, Decode, Files, Filter, Map, Mix, Select, Split, Subset, Zip
from workers.ops.base import Op
from workers.ops.concat import groups_of
from workers.protocol.catalog import Catalog, FileSummary, Opening
from workers.schema.schema import Selection


class Gone:
    def __init__(self, *arguments: object) -> None:
        """An enum is loaded by calling it."""

    @functools.cached_property
    def op(self) -> Op:
        """For what was a source. Its kind shows in its attributes."""
        return _op_of(vars(self))


class GoneTuple(tuple[Any, ...]):
    def __new__(cls, *items: Any) -> "GoneTuple":
        return super().__new__(cls, items)


def _op_of(old: dict[str, Any]) -> Op:
    if "_paths" in old:
        # The first release's catalogs didn't know their shards.
        opening = Opening(*old.get("_opening") or (old["_container"], Limits.from_environment()))
        catalog = _catalog_of(old["_catalog"]) if "_opening" in old and old["_catalog"] else None
        return Files(paths=old["_paths"], opening=opening, selection=old["_selection"], indexed=catalog)
    if "_table" in old:
        fields = {spec.name: spec.field for spec in old["_schema"].fields}
        return Arrays(table=old["_table"], selection=Selection(None, fields))
    children = tuple(each.op for each in old.get("_members") or old["inners"])
    if "_weights" in old:
        weights = tuple(map(float, old["_weights"]))
        return Mix(children=children, groups=groups_of(children), weights=weights, until=old["_until"])
    if "_members" in old:
        return Concat(children=children, groups=groups_of(children))
    if "_names" in old:
        return Zip(children=children, names=tuple(old["_names"]))
    if "_images" in old:
        return Decode(children=children, declared=old["_images"], limits=old["_limits"])
    if "_code" in old:
        code, is_batched, declared = old["_code"], old["_is_batched"], old["_fields"]
        version = old.get("version")
        return Map(children=children, code=code, is_batched=is_batched, declared=declared, version=version)
    if old["_picks"]:
        return Subset(children=children, records=old["_picks"].records)
    choice = dict(vars(old["_choice"]))
    if "_given" in choice:
        return Select(children=children, indices=choice["_given"])
    if "sizes" in choice:
        return Split(children=children, **choice)
    return Filter(children=children, inputs=choice.pop("fields"), **choice)


def _catalog_of(old: Any) -> Catalog:
    def arguments(gone: Gone) -> dict[str, Any]:
        return {name.replace("is_held", "is_cached"): value for name, value in vars(gone).items()}

    return replace(Catalog(**arguments(old)), files=tuple(FileSummary(**arguments(f)) for f in old.files))


def _gone(names: str, stand_in: str = "Gone") -> dict[str, str]:
    return dict.fromkeys(names.split(), f"{__name__}:{stand_in}")


_SOURCE_MODULES = (
    "array_source blend_sources concat_source derived_sources file_source layouts source subset_source "
    "zip_source sources sources.arrays sources.blends sources.concat sources.files sources.layouts "
    "sources.mapped sources.pictures sources.subsets sources.zipped"
)
_SOURCES = _gone(
    "ArraySource BlendSource ConcatSource FileSource Listed MappedSource MixSource Passing PictureSource "
    "Share SubsetLayout SubsetSource ZipSource _Rejoined"
)
_POSITIONS = moved_to("loader.plans.planner", "Position Sorting")

# workers/__init__.py has the classes that may be pickled alone.
legacy_names.register(
    {f"loader.{module}": _SOURCES for module in _SOURCE_MODULES.split()}
    | {
        "loader.cursor": moved_to("loader.state.cursor", "Cursor Loop Standing"),
        "loader.plan": _POSITIONS,
        "loader.plans.base": _POSITIONS,
        "loader.tensor_proto": moved_to("loader.writing.tensor_proto", "TensorProto"),
        "workers.arrays": moved_to("workers.readers.arrays", "ArrayTable")
        | {"Held": "workers.readers.arrays:StoredArray"},
        "workers.images.sources": _gone("Form"),
        "workers.limits": moved_to("workers.common.limits", "Limits"),
        "workers.messages": _gone("Catalog FieldSpec FileSummary JsonTypes Members Schema SequenceNames")
        | moved_to("workers.schema.schema", "MessageType Selection")
        | _gone("Opening", "GoneTuple"),
        "workers.padding": _gone("AxisRule", "GoneTuple"),
        "workers.recipes": _gone("Joined Mapped Picks Pictured Selected Zipped")
        | _gone("Origin Picture", "GoneTuple"),
        "workers.shards": _gone("Layout"),
        "workers.stores": {},
        "workers.stores.base": moved_to("workers.io.stores.base", "Url"),
        "workers.stores.choosing": moved_to("workers.io.stores.open", "_itself _make_gcs _make_s3"),
        "workers.stores.filesystems": moved_to("workers.io.stores.filesystems", "ArrowStore FsspecStore"),
        "workers.stores.http": moved_to("workers.io.stores.http", "HttpStore"),
    }
)
