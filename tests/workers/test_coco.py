import gzip
import json

import numpy as np
import pytest
from pycocotools.coco import COCO

from loader import Boxes, DataError, Dataset, File, Image, Loader, Resize
from tests.images import encoded, scene
from tests.stores import Front, files_in


def annotations():
    def annotation(n):
        shape = {"size": [20, 30], "counts": [7, 593]} if n == 3 else [[n, 1, 9.5, 1, 9, 9]] * (1 + n % 2)
        where = {"bbox": [n, 2, 10.5, 8], "segmentation": shape, "area": 84, "iscrowd": int(n == 3)}
        return {"id": 900100000000 + n, "image_id": (9, 4)[n % 3 == 0], "category_id": (90, 1)[n % 2]} | where

    return {
        "info": {"description": "a test"},
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "height": 20, "width": 30, "license": 1} for n in (9, 2, 4)
        ],
        "annotations": list(map(annotation, range(5))),
        "categories": [{"id": 1, "name": "person"}, {"id": 90, "name": "toothbrush"}],
    }


@pytest.fixture
def path(tmp_path):
    (tmp_path / "instances.json").write_text(json.dumps(annotations()))
    return tmp_path / "instances.json"


@pytest.mark.parametrize("way", ["plain", "indented", "gzip", "remote"])
def test_it_gives_what_pycocotools_does(path, way):
    theirs = COCO(path)
    if way == "indented":
        path.write_text(json.dumps(annotations(), indent=0, sort_keys=True))
    if way == "gzip":
        path.write_bytes(gzip.compress(path.read_bytes()))
    with Front(files_in(path.parent)) as server:
        records = list(Dataset(f"http://{server.address}/{path.name}" if way == "remote" else path))
    assert [record["image_id"] for record in records] == theirs.getImgIds()
    for record in records:
        own = theirs.imgToAnns[record["image_id"]]
        assert record["file_name"] == theirs.imgs[record["image_id"]]["file_name"]
        assert record["boxes"].shape == (len(own), 4)
        assert record["boxes"].tolist() == [
            [x, y, x + w, y + h] for x, y, w, h in (each["bbox"] for each in own)
        ]
        for name, key in (
            ("classes", "category_id"),
            ("segmentations", "segmentation"),
            ("iscrowd", "iscrowd"),
        ):
            assert list(record[name]) == [each[key] for each in own]


def test_other_keys_are_read_if_they_are_asked_for(path):
    record = Dataset(path, fields=["class_names", "bbox", "license", "annotation_ids"])[2]
    assert (record["class_names"], record["bbox"][1].tolist()) == (["toothbrush", "person"], [3, 2, 10.5, 8])
    assert (record["license"], record["annotation_ids"][1]) == (1, 900100000003)


def test_captions_and_files_with_no_annotations(path):
    captions = [{"id": n, "image_id": 2, "caption": f"text {n}"} for n in range(2)]
    path.write_text(json.dumps(annotations() | {"annotations": captions}))
    assert Dataset(path).column("captions") == [[], ["text 0", "text 1"], []]
    path.write_text(json.dumps({key: each for key, each in annotations().items() if key != "annotations"}))
    assert list(Dataset(path)[0]) == ["image_id", "file_name", "height", "width"]


def test_a_detection_batch_is_ready_to_use(path):
    for n in (9, 2, 4):
        (path.parent / f"{n}.jpg").write_bytes(encoded(scene(20, 30)))
    data = Dataset(path).decode(image=Image(File("file_name"), Resize(40)), boxes=Boxes(like="image"))
    (batch,) = Loader(data, 3, workers=1)
    keep = batch.extras["keep"]["boxes"]
    assert batch["classes"][keep].tolist() == [1, 90, 90, 90, 1]
    assert np.array_equal(batch["boxes"][keep][0], [2, 4, 23, 20])


def test_json_lines_with_such_keys_is_still_json_lines(path):
    line = json.dumps({"images": [{"file_name": "x" * 5000}], "annotations": []}) + "\n"
    path.write_text(line * 2)
    assert len(Dataset(path)) == 2
    path.write_text(json.dumps(annotations()))
    assert (len(Dataset(path, format="jsonl")), len(Dataset(path))) == (1, 3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"image_id": 4', '"image_id": 5', "the image 5, which it doesn't list"),
        ('"id": 2', '"id": 9', "the same id"),
        ('"id": 2', '"ID": 2', "lacks the key 'id'"),
        ("]}", "", "can't be read as COCO"),
        ("[1, 2, 10.5, 8]", "[1, 2]", "record 0, field 'boxes'"),
    ],
)
def test_a_fault_is_named(path, old, new, message):
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(DataError, match=message):
        list(Dataset(path))
