"""Small corpora whose every token says where it is from, and ways to look at a stream's rows."""

import gzip
import json

import numpy as np

from loader import Dataset, Loader
from loader.dataset import tree_of
from tests.fixtures.write_tokens import FOLDER

FILE, RECORD = 1_000_000, 1000  # a token is its file, its record and its place, in these units


def tokens_of(number, length):
    return [number * RECORD + place for place in range(length)]


def write_corpus(folder, counts, suffix="jsonl.gz", first_file=1, longest=30):
    """Gives each record's tokens by its id. Some have none."""
    folder.mkdir(parents=True, exist_ok=True)
    random, documents = np.random.default_rng(first_file), {}
    for file, count in enumerate(counts, first_file):
        lengths = {file * FILE // RECORD + record: int(random.integers(longest)) for record in range(count)}
        text = "".join(json.dumps({"id": id, "length": size}) + "\n" for id, size in lengths.items()).encode()
        path = folder / f"{file}.{suffix}"
        path.write_bytes(gzip.compress(text, mtime=0) if suffix.endswith(".gz") else text)
        documents |= {id: tokens_of(id, size) for id, size in lengths.items()}
    return documents


def tokenise(rows):
    return {
        "tokens": [tokens_of(int(id), int(size)) for id, size in zip(rows["id"], rows["length"], strict=True)]
    }


def packed_stream(files, length=16, method="concat", block_size=64, function=tokenise):
    stream = Dataset(files).stream(block_size=block_size)
    return stream.map_batches(function, version=1).pack("tokens", length, method=method)


def write_tokens(path, file, count):
    path.parent.mkdir(parents=True, exist_ok=True)
    (file * FILE + np.arange(count)).astype("i8").tofile(path)
    return path


def ranks_of(data, batch_size, world_size=1, state=None, load=None, **options):
    options = {"shuffle": True, "workers": 0} | options
    ranks = [
        Loader(data, batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)
    ]
    for loader in ranks * (state is not None):
        loader.load_state_dict(json.loads(json.dumps(state)), **load or {})
    return ranks


def rows_of(ranks, steps, field="tokens"):
    """The next steps of all ranks, as each row's source and values in the order of the stream."""
    rows = []
    for rank, loader in enumerate(ranks):
        loader.skip(0)
        batches = loader.forever()
        for step in range(steps):
            batch = next(batches)
            for row, index in enumerate(batch.index.tolist()):
                place = index if tree_of(loader.dataset).is_stream else (step, row, rank)
                values = batch[field][row]
                values = values if batch.segment_ids is None else values[batch.segment_ids[row] > 0]
                rows.append(
                    (place, None if batch.source is None else int(batch.source[row]), values.tolist())
                )
        loader.skip(0)
    return [row[1:] for row in sorted(rows)]


def flat(rows, source=None):
    return [token for number, values in rows if source in (None, number) for token in values]


def write_config(folder):
    (folder / "web.jsonl").write_text(
        "".join(json.dumps({"tokens": tokens_of(n, n % 20)}) + "\n" for n in range(99))
    )
    (path := folder / "train.yaml").write_text(f"""
batch_size: 4
shuffle: true
dataset:
  mix:
    datasets:
      web:
        files: web.jsonl
        stream: {{block_size: 200}}
        pack: {{field: tokens, length: 9}}
      books:
        tokens: {{files: "{FOLDER}/dolma-uint16.npy", length: 9, stride: 8}}
    weights:
      0: {{web: 0.8, books: 0.2}}
      1_00: {{web: 0.5, books: 0.5}}
""")
    return path
