"""Runs the manual's code, among the files and names that each page takes for granted."""

import ast
import itertools
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

import loader
from loader import Dataset, Image, Loader, RandomFlip, TensorProto, Writer
from tests import writers
from tests.helpers import ROOT, run
from tests.images import encoded, scene
from tests.media import video_file, write_coco, write_speech

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

PHOTO_PROTO = """syntax = "proto3"; package shop;
message Photo {
  message Time { int64 seconds = 1; }
  message Box { float score = 1; }
  int64 id = 1; Time taken = 2; repeated Box boxes = 3;
}"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def run_python(page, folder):
    """Each dataset and loader that the code makes is read from too, since making one reads nothing."""
    os.chdir(folder)
    names = {name: getattr(loader, name) for name in loader.__all__} | {"np": np, "__name__": "__main__"}
    names |= GIVEN[page]() if page in GIVEN else {}
    for block in blocks(page, "python"):
        for statement in ast.parse(block).body:
            before = dict(names)
            if isinstance(statement, ast.Expr):
                names["_"] = eval(ast.unparse(statement), names)
            else:
                exec(ast.unparse(statement), names)
            for made in [value for name, value in names.items() if value is not before.get(name)]:
                _read_from(made)
    for block in blocks(page, "yaml"):  # of a field
        config = {"dataset": {"files": "train-0.tar", "fields": yaml.safe_load(block)}, "batch_size": 2}
        Path("page.yaml").write_text(json.dumps(config))
        _read_from(Loader.from_config("page.yaml"))


def follow(page, folder):
    """Does as a reader would: saves each script under the name in its first line, and runs each command.

    Gives what the commands printed and what the page says they print, in pairs. There "..." ends a quotation.
    """
    python = shlex.quote(sys.executable)
    commands = f'python() {{ {python} "$@"; }}; loader() {{ python -m loader "$@"; }}'
    printed = None
    for language, block in blocks(page, r"(\w+)"):
        if language == "python":
            (folder / block.splitlines()[0].removeprefix("# ")).write_text(block)
        elif language == "sh":
            output = run(["bash", "-ec", f"{commands}\n{block}"], cwd=folder)
            printed = [line.rstrip() for line in output.splitlines()]
        else:
            shown = block.splitlines()
            yield ([*printed[: len(shown) - 1], "..."] if shown[-1] == "..." else printed), shown


def _read_from(made):
    if isinstance(made, Dataset):
        made = Loader(made, 2, workers=0)
    if isinstance(made, Loader):
        with made.split(1)[0] as copy:
            batch = next(copy.forever())
            assert (batch if copy.current is None else copy.current).mask.any()


def _write(path, records, **options):
    with Writer(path, **options) as writer:
        writer.write_all(records)


def _jpegs(count):
    return [encoded(scene(30, 40, seed)) for seed in range(count)]


def _numbers():
    return Dataset.from_arrays({"tokens": [np.arange(n % 9 + 1) for n in range(300)]})


def _readme():
    _write("data/train-0.tfrecord", [{"image/encoded": jpeg, "image/class/label": 1} for jpeg in _jpegs(6)])
    return {"step": lambda images, labels: None, "dataset": _pairs()}


def _pairs():
    return [(np.ones(4, np.float32), n % 2) for n in range(70)]


def _pytorch():
    import torch

    return _trainers() | {"torch": torch, "dataset": _pairs(), "step": lambda x, y: None}


def _huggingface():
    from tests.tiny_models import arguments, documents, language_model

    data, model = Dataset.from_arrays({"input_ids": documents(21)}), language_model("llama")
    return {"model": model, "arguments": arguments("out"), "train": data, "validation": data}


def _own_code():
    images = Dataset.from_arrays({"image": _jpegs(4)}, fields={"image": Image("image", RandomFlip())})
    return {
        "my_dataset": _pairs(),
        "my_collate": list,
        "step": lambda *_: None,
        "photos": images,
        "texts": Dataset.from_arrays({"text": ["one", "three"]}),
        "load_tokenizer": lambda: lambda texts: {"input_ids": [list(text.encode()) for text in texts]},
        "urls": Dataset.from_arrays({"url": ["a", "b"]}),
        "fetch": str.encode,
    }


def _sequences():
    clips = {
        "audio": [np.ones(n) for n in range(9)],
        "duration": np.arange(9) / 2,
        "bucket": np.arange(9) % 2,
    }
    return _training() | {"clips": Dataset.from_arrays(clips)}


def _formats():
    from grpc_tools import protoc

    Path("photo.proto").write_text(PHOTO_PROTO)
    assert not protoc.main(["", "-I.", "--python_out=.", "--descriptor_set_out=photo.binpb", "photo.proto"])
    exec(Path("photo_pb2.py").read_text(), module := {})
    _write("photos-0", [module["Photo"](id=1, taken={"seconds": 2}, boxes=[{"score": 0.5}])])
    record = {"image/raw": bytes(3072), "tokens": [1, 2], "image/class/label": 3}
    for path in ("train-0", "data/train-0"):
        _write(path, [record])
    chat = {"messages": [{"role": "user", "content": "Hello"}], "meta": {"lang": "en"}}
    Path("chats.jsonl").write_text(json.dumps(chat))
    Path("notes.txt").write_text("\t2\t3\n")
    os.mkdir("events")
    pq.write_table(pa.table({"time": pa.array([1], pa.timestamp("ms")), "id": [1]}), "events/0.parquet")
    return {"photo_pb2": type("module", (), module)}


def _images():
    jpegs = _jpegs(4)
    Path("train-0.tar").write_bytes(writers.tar_bytes((f"{n}.jpg", jpeg) for n, jpeg in enumerate(jpegs)))
    _write("data/train/0", [{"image": jpeg} for jpeg in jpegs])
    Path("train.yaml").write_text("{dataset: {files: data/train, fields: {image: {ops: []}}}, batch_size: 3}")
    photos = Dataset("data/train", fields={"image": Image("image", RandomFlip())})
    return {
        "photos": photos,
        "batch": next(iter(Loader(photos, 2, workers=0))),
        "row": 0,
        "point": np.array([3, 4]),
    }


def _augmentation():
    members = ({f"{n}.jpg": jpeg, f"{n}.cls": b"3"} for n, jpeg in enumerate(_jpegs(4) * 64))
    Path("train-0.tar").write_bytes(writers.tar_bytes(pair for each in members for pair in each.items()))
    return {"step": lambda *_: None}


def _named_files():
    os.makedirs("photos/cat")
    os.mkdir("masks")
    for number, jpeg in enumerate(_jpegs(10)):
        Path(f"photos/cat/{number}.jpg").write_bytes(jpeg)
        Path(f"masks/{number}.png").write_bytes(encoded(np.ones((30, 40), np.uint8), "PNG"))
    Path("photos/train.csv").write_text(
        "path,id,label\n" + "".join(f"cat/{n}.jpg,{n},3\n" for n in range(10))
    )
    shutil.copytree("photos/cat", "captioned/train")
    Path("captioned/train/metadata.csv").write_text("file_name,text\n1.jpg,A cat\n")
    return {}


def _tables():
    Path("train.csv").write_text("id,path,label\n007,cat/1.jpg,3\n")
    Path("day_0.tsv").write_text("\t".join(["1", "", *["5"] * 12, "", *["68fd1e64"] * 25]))
    pq.write_to_dataset(pa.table({"x": [1, 2], "year": [2023, 2024]}), "events", ["year"])
    np.save("images.npy", np.zeros((3, 4, 4), np.uint8))
    np.save("labels.npy", np.arange(3))
    return {}


def _audio_video():
    write_speech(Path())
    Path("a.mp4").write_bytes(video_file())
    Path("videos.csv").write_text("path\na.mp4\n")
    return {}


def _detection():
    write_coco(Path("annotations/instances_train.json"), Path("train"))
    return {}


def _mixing():
    for name in ("2024", "2025", "books"):
        os.mkdir(name)
        pq.write_table(pa.table({"score": [4] * 2600, "label": list(range(10)) * 260}), f"{name}/0.parquet")
    np.save("images.npy", np.zeros((3, 4, 4), np.uint8))
    np.save("labels.npy", np.arange(3))
    return {}


def _trainers():
    import torch

    data = Dataset.from_arrays({"image": np.ones((3, 4), np.float32), "label": [0, 1, 0]})
    return {
        "batch": next(iter(Loader(data, 4, output="torch", workers=0))),
        "model": torch.nn.Linear(4, 2),
        "cross_entropy": torch.nn.functional.cross_entropy,
        "world_size": 1,
    }


def _writing():
    for number, jpeg in enumerate(_jpegs(2)):
        os.makedirs(f"photos/{number}")
        Path(f"photos/{number}/0.jpg").write_bytes(jpeg)
    np.save("images.npy", np.zeros((3, 4, 4), np.uint8))
    np.save("labels.npy", np.arange(3))
    shutil.copy("images.npy", "x.npy")
    shutil.copy("labels.npy", "y.npy")
    _write("old/0.rec", [{"data": jpeg, "label": 1} for jpeg in _jpegs(2)])
    return {"examples": [(scene(4, 4), 1)]}


def _large_jobs():
    os.mkdir("corpus")
    pq.write_table(pa.table({"text": ["ab " * n for n in range(1, 9)]}), "corpus/0.parquet")
    run([sys.executable, "-m", "loader", "index", "corpus", "-o", "corpus/train.manifest", "--workers", "0"])
    return {"tokenize": lambda record: {"tokens": list(record["text"].encode())}}


def _pretraining():
    for name in ("web", "books", "code"):
        os.mkdir(name)
    for number in range(5):
        lines = (json.dumps({"text": "A line.\n" * (1 + n * 7 % 300)}) + "\n" for n in range(300))
        Path(f"web/{number}.jsonl.zst").write_bytes(
            pa.compress("".join(lines).encode(), "zstd", asbytes=True)
        )
    for name in ("books", "code"):
        np.arange(300_000).astype(np.uint16).tofile(f"{name}/0.bin")

    class Tokenize:
        def __call__(self, rows):
            return {"tokens": [list(text.encode()) for text in rows["text"]]}

    given = {"is_clean": lambda record: len(record["text"]) > 8, "Tokenize": Tokenize, "steps": 3}
    return given | {"step": lambda *_: None, "itertools": itertools}


def _classic():
    TensorProto.from_numpy(np.arange(3)).write("input_0.pb")
    return {"images": np.ones((99, 4)), "labels": np.ones(99), "step": lambda *_: None, "data": _numbers()}


def _training():
    return {"data": _numbers(), "train": Loader(_numbers(), 100), "checkpoint": {}}


def _outside():
    os.environ["SHARDLOADER_SERVICE_TOKEN"] = "x" * 16
    return _training() | {"step": lambda *_: None}


GIVEN = {
    "outside": _outside,
    "README": _readme,
    "formats": _formats,
    "tables": _tables,
    "images": _images,
    "augmentation": _augmentation,
    "detection": _detection,
    "audio-video": _audio_video,
    "named-files": _named_files,
    "own-code": _own_code,
    "pytorch": _pytorch,
    "huggingface": _huggingface,
    "sequences": _sequences,
    "mixing": _mixing,
    "trainers": _trainers,
    "large-jobs": _large_jobs,
    "pretraining": _pretraining,
    "streams": _pretraining,
    "writing": _writing,
    "classic": _classic,
    **dict.fromkeys(("epochs", "running", "service", "tuning", "troubleshooting"), _training),
}
