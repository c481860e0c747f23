"""COCO's annotations: a record for each image, with lists that have an item for each of its annotations.

The file is one JSON value, so it is parsed whole. Its index's blob has the records, as JSON objects.
"""

import json
import re
from dataclasses import replace
from typing import Any

import numpy as np

from workers.columns.buffers import Memory
from workers.columns.column import offsets_of
from workers.common.errors import DataError
from workers.io.content import Content
from workers.native import kernels
from workers.protocol.catalog import Index
from workers.readers.base import Reader
from workers.readers.files import CatalogFiles
from workers.readers.framed import FramedContainer, FramedReader, ShardBytes, index_of_frames
from workers.readers.text import BLANKS
from workers.schema.field import Field
from workers.schema.schema import Schema, Selection

_OPENING = re.compile(BLANKS + rb'\{\s*"(info|licenses|type|images|annotations|categories)"\s*:')
_NEXT_OBJECT = re.compile(rb"\}[ \t]*[\r\n]\s*\{")  # as JSON Lines has, and one JSON value can't
_SIGNS = (rb'"images"\s*:\s*\[', rb'"(annotations|categories)"\s*:\s*\[', rb'"(file_name|coco_url)"\s*:')

_RENAMED = {
    "id": "annotation_ids",
    "category_id": "classes",
    "segmentation": "segmentations",
    "caption": "captions",
}

# A sample can't tell these: it may have only whole numbers, or as many annotations for every image.
_KNOWN = {
    "boxes": Field(dtype="float32", shape=(None, 4)),
    "bbox": Field(dtype="float32", shape=(None, 4)),
    "area": Field(dtype="float32", shape=(None,)),
    "classes": Field(dtype="int64", shape=(None,)),
    "iscrowd": Field(dtype="int64", shape=(None,)),
    "annotation_ids": Field(shape=(None,)),
    "keypoints": Field(dtype="float32", shape=(None, None)),
    "segmentations": Field(dtype=object),
    "class_names": Field(dtype=str, shape=(None,)),
    "captions": Field(dtype=str, shape=(None,)),
}
_DEFAULTS = (
    "image_id",
    "file_name",
    "height",
    "width",
    "boxes",
    "classes",
    "area",
    "iscrowd",
    "segmentations",
    "keypoints",
    "captions",
)


def _recognises(content: Content) -> bool:
    if not _OPENING.match(content.head) or _NEXT_OBJECT.search(content.head):
        return False
    unseen, tail = set(_SIGNS), b""
    for piece in content.pieces():
        text = tail + piece.tobytes()
        if _NEXT_OBJECT.search(text):
            return False
        unseen, tail = {sign for sign in unseen if not re.search(sign, text)}, text[-256:]
    return not unseen


class _Coco(FramedContainer):
    takes_payloads = has_offsets = False

    def index(self, content: Content) -> Index:
        if content.size > content.limits.record_size:
            problem = f"is one JSON value of {content.size:,} bytes, {content.limits.exceeded('record_size')}"
            raise DataError(problem, path=content.path)
        try:
            texts = [
                json.dumps(each, separators=(",", ":")).encode()
                for each in _records(json.loads(content.whole().tobytes()))
            ]
        except KeyError as error:
            problem = f"lacks the key {error} in a place where COCO's format needs it. Correct the file."
            raise DataError(problem, path=content.path) from None
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            problem = f"can't be read as COCO's annotations: {error}. Correct it, or copy it again."
            raise DataError(problem, path=content.path) from None
        index = index_of_frames(offsets_of(list(map(len, texts))), content)
        return replace(index, blob=np.frombuffer(b"".join(texts), np.uint8))

    def mapped(self, content: Content, index: Index) -> Memory:
        return index.blob

    def load(self, content: Content, index: Index, records: range, wanted: None) -> ShardBytes:
        offsets = index.numbers[records.start : records.stop + 1]
        return ShardBytes(index.blob[offsets[0] : offsets[-1]].copy(), offsets - offsets[0])

    def locate(self, index: Index, record: int) -> tuple[int | None, int | None]:
        return None, None

    def reader(self, files: CatalogFiles) -> Reader:
        return _CocoReader(self, files)


def _records(coco: dict[str, Any]) -> list[dict[str, Any]]:
    """In the order of the file's images. All have the same lists, even if those are empty."""
    images, annotations = coco["images"], coco.get("annotations", [])
    by_image: dict[Any, list[Any]] = {image["id"]: [] for image in images}
    if len(by_image) < len(images):
        raise ValueError("two of its images have the same id")
    names = {each["id"]: each.get("name", "") for each in coco.get("categories", [])}
    keys: dict[str, Any] = {}
    for each in annotations:
        if each["image_id"] not in by_image:
            raise ValueError(f"an annotation is of the image {each['image_id']!r}, which it doesn't list")
        by_image[each["image_id"]].append(each)
        keys |= each

    def record(image: dict[str, Any]) -> dict[str, Any]:
        own = by_image[image["id"]]
        lists = {
            _RENAMED.get(key, key): [each.get(key, 0 if key == "iscrowd" else None) for each in own]
            for key in keys
            if key != "image_id"
        }
        if "bbox" in lists:
            lists["boxes"] = list(map(_corners, lists["bbox"]))
        if "classes" in lists:
            lists["class_names"] = [names.get(each, "") for each in lists["classes"]]
        # LVIS names its images only by their URLs.
        name = {"file_name": "/".join(image["coco_url"].split("/")[-2:])} if "coco_url" in image else {}
        return name | image | {"image_id": image["id"]} | lists

    return list(map(record, images))


def _corners(box: Any) -> Any:
    """One that is no box is kept as it is, and makes its record a bad one."""
    if not (isinstance(box, list) and len(box) == 4 and all(isinstance(each, int | float) for each in box)):
        return box
    return [box[0], box[1], box[0] + box[2], box[1] + box[3]]


class _CocoReader(FramedReader):
    def describe(self, selection: Selection) -> Schema:
        fields = selection.fields
        if fields is None and self._files.catalog.count:
            first = json.loads(self._first_record())
            fields = {name: Field(name) for name in _DEFAULTS if name in first}
        return super().describe(
            Selection("json", fields and {name: _known(each) for name, each in fields.items()})
        )

    def _first_record(self) -> bytes:
        index = self._files.index(self._files.file_of(0))
        return index.blob[: index.numbers[1]].tobytes()


def _known(field: Field) -> Field:
    if field.dtype is object or not (known := _KNOWN.get(str(field.source))):
        return field
    return replace(
        field, dtype=known.dtype if field.dtype is None else field.dtype, shape=field.shape or known.shape
    )


COCO = _Coco("coco", kernels.Framing.WHOLE_FILE, _recognises, lambda payloads: ["json"])
