"""Hugging Face's `imagefolder` and `audiofolder`: files that a metadata table beside them lists."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from loader.datasets.listing import Pattern, expand
from loader.datasets.resolve import resolve
from workers import ops
from workers.codecs.file import File
from workers.common.errors import DataError
from workers.common.terminal import warn
from workers.io import folders
from workers.ops.base import Op
from workers.schema.field import Field
from workers.schema.schema import Selection

# Each with the name that it gives to the file of `file_name`.
MEDIA_FORMATS = {"imagefolder": "image", "audiofolder": "audio", "videofolder": "video"}

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_SPLITS = {"train", "validation", "val", "test"}


def media_tree(
    files: Pattern | Iterable[Pattern], filesystem: Any, format: str, selection: Selection, **options: Any
) -> Op:
    """The metadata is indexed at once, since the fields depend on the names of its columns."""
    listed = expand(files, filesystem)
    if not (paths := tuple(path for path in listed if folders.name_of(path) in _METADATA)):
        raise DataError(
            f"has no {', '.join(_METADATA[:-1])} or {_METADATA[-1]}. For a folder of classes, give "
            "format='image_folder' or 'file_folder'.",
            path=folders.parent(listed[0]),
        )
    splits = {folders.name_of(folders.parent(path)) for path in paths} & _SPLITS
    if len(splits) > 1 and not isinstance(files, list | tuple):
        problem = f"holds the splits {', '.join(map(repr, sorted(splits)))}, which would be merged"
        raise DataError(
            f"{problem}. Name one of them, or give a list.", path=folders.parent(folders.parent(paths[0]))
        )
    table = resolve(ops.Files(paths=paths, selection=Selection(None, None), **options))
    columns = [spec.source for spec in table.schema.fields]
    media = {each.removesuffix("_file_name"): each for each in columns if each.endswith("_file_name")}
    media |= {MEDIA_FORMATS[format]: "file_name"} if "file_name" in columns else {}
    if not media:
        raise DataError("has no column file_name, which names each record's file. Add it.", path=paths[0])
    names = {column: name for name, column in media.items()}
    fields = dict(
        selection.fields or {names.get(each, each): Field(names.get(each, each)) for each in columns}
    )
    sources: dict[str, str | File] = {
        name: File(name) for name, each in fields.items() if each.source in media
    }
    fields |= {name: Field(media[fields[name].source]) for name in sources}
    leaf = ops.Files(paths=paths, selection=replace(selection, fields=fields), **options)
    return ops.Fetch(children=(leaf,), sources=sources, limits=leaf.opening.limits) if sources else leaf


def warn_of_metadata(class_folder: str) -> None:
    for folder in (class_folder, folders.parent(class_folder)):
        for path in (folders.below(folder, name) for name in _METADATA):
            if folders.look(path, may_be_denied=True):
                warn(
                    f"{path} isn't read, since the images are taken as class folders. To read it, give "
                    "format='imagefolder'. To go on with no warning, give format='image_folder'.",
                    stacklevel=4,
                )
                return
