"""Each contender's rows of tokens, from raw text or from token files. It runs in the peers' environment.

python -m benchmark.with_language CONTENDER SETTING FOLDER prints its tokens a second.
"""

import itertools
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmark.timing import CORES

LENGTH, ROWS, EOS = 4097, 8, 50256
_TEXTS_AT_ONCE = 256
_WARM_SECONDS, _SECONDS = 6.0, {"text": 20.0, "files": 4.0}

Counts = Iterator[int]  # the tokens in each batch


class Tokenize:
    def __init__(self) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_file(os.environ["TOKENIZER_FILE"])

    def __call__(self, rows: dict[str, Any]) -> dict[str, Any]:
        return {
            "tokens": [[*each.ids, EOS] for each in self._tokenizer.encode_batch_fast(list(rows["text"]))]
        }


def _sizes(batches: Iterable[Any], key: Any = None) -> Counts:
    for batch in batches:
        tokens = batch if key is None else batch[key]
        if tokens.shape[1] != LENGTH:
            raise SystemExit(f"Wrong rows: {tokens.shape}")
        yield tokens.shape[0] * LENGTH


def _endless(loader: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def _bare_counts(folder: Path) -> Counts:
    texts, tokenize = json.loads((folder / "texts.json").read_text()), Tokenize()
    for start in itertools.cycle(range(0, len(texts), _TEXTS_AT_ONCE)):
        yield sum(map(len, tokenize({"text": texts[start : start + _TEXTS_AT_ONCE]})["tokens"]))


def _bare_rate(folder: Path) -> float:
    return _rate(_bare_counts(folder), "text")


def bare(folder: Path, setting: str) -> float:
    """The texts are in memory already, and nothing is packed."""
    if setting == "threads":
        return _bare_rate(folder)
    with multiprocessing.get_context("spawn").Pool(CORES) as pool:
        return sum(pool.map(_bare_rate, [folder] * CORES))


def our_text(folder: Path, setting: str) -> float:
    from loader import Dataset, Loader

    data = Dataset(folder / "text", fields=["text"]).stream().map_batches(Tokenize).pack("tokens", LENGTH)
    with Loader(data, ROWS, shuffle=True, executor=setting) as loader:  # type: ignore[arg-type]
        return _rate(_sizes(loader, "tokens"), "text")


def hugging_face(folder: Path, setting: str) -> float:
    import datasets
    from torch.utils.data import DataLoader

    tokenize = Tokenize()

    def packed(rows: dict[str, Any]) -> dict[str, Any]:
        tokens = np.fromiter(itertools.chain.from_iterable(tokenize(rows)["tokens"]), np.int64)
        return {"tokens": list(tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH))}

    files = sorted(map(str, (folder / "text").glob("*.zst")))
    data = datasets.load_dataset("json", data_files=files, split="train", streaming=True).shuffle(seed=0)
    data = data.map(packed, batched=True, batch_size=_TEXTS_AT_ONCE, remove_columns=["text"])
    return _rate(_sizes(_endless(DataLoader(data, ROWS, num_workers=int(setting))), "tokens"), "text")


def zephon(folder: Path, setting: str) -> float:
    from transformers import PreTrainedTokenizerFast
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=os.environ["TOKENIZER_FILE"], eos_token="<|endoftext|>"
    )
    source = StaticMixtureWorkSource(
        [Dataset.from_path("text", str(folder / "text"))], {"text": 1.0}, exhausted_policy="repeat"
    )
    pipeline = Pipeline(source).tokenize(
        tokenizer, field="text", add_attention_mask=False, special_tokens="eos", parallelism=CORES
    )
    pipeline = pipeline.pack_flat(LENGTH, algorithm="wrap").batch(ROWS).options(runner=setting)
    return _rate((len(batch.records) * LENGTH for batch in pipeline), "text")


def our_files(folder: Path, setting: str) -> float:
    from loader import Dataset, Loader

    data = Dataset.tokens(
        folder / "tokens.bin", LENGTH, dtype="uint16", eos=EOS if setting == "eos" else None
    )
    with Loader(data, ROWS, shuffle=True, executor="ray" if setting == "eos" else setting) as loader:  # type: ignore[arg-type]
        batches = (batch for batch in loader.forever() if setting != "eos" or batch.positions is not None)
        return _rate(_sizes(batches, "tokens"), "files")


class Windows:
    """In the stored type, which is quicker than the usual int64."""

    def __init__(self, folder: Path) -> None:
        self._path, self._tokens = folder / "tokens.bin", np.zeros(0)

    def __len__(self) -> int:
        return self._path.stat().st_size // 2 // LENGTH

    def __getitem__(self, number: int) -> Any:
        if not len(self._tokens):
            self._tokens = np.asarray(np.memmap(self._path, np.uint16, "r"))
        return self._tokens[number * LENGTH : (number + 1) * LENGTH].copy()


def data_loader(folder: Path, setting: str) -> float:
    from torch.utils.data import DataLoader

    loader = DataLoader(
        Windows(folder), ROWS, True, num_workers=int(setting), persistent_workers=setting != "0"
    )
    return _rate(_sizes(_endless(loader)), "files")


def mosaic(folder: Path, setting: str) -> float:
    from streaming import MDSWriter, StreamingDataset
    from torch.utils.data import DataLoader

    if not (path := folder / "mds").exists():
        with MDSWriter(out=str(path), columns={"tokens": f"ndarray:uint16:{LENGTH}"}) as writer:
            for number in range(len(windows := Windows(folder))):
                writer.write({"tokens": windows[number]})
    data = StreamingDataset(local=str(path), shuffle=True, batch_size=ROWS)
    loader = DataLoader(data, ROWS, num_workers=int(setting), persistent_workers=setting != "0")
    return _rate(_sizes(_endless(loader), "tokens"), "files")


def grain(folder: Path, setting: str) -> float:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    data = grain.MapDataset.source(Windows(folder)).shuffle(0).repeat().batch(ROWS)
    batches = data.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    if int(setting):
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(int(setting), per_worker_buffer_size=16))
    return _rate(_sizes(batches), "files")


def _rate(counts: Counts, workload: str) -> float:
    """After the first batch, and some seconds that are not timed."""
    next(counts)
    for seconds in (_WARM_SECONDS, _SECONDS[workload]):
        started, tokens = time.perf_counter(), 0
        while time.perf_counter() < started + seconds:
            tokens += next(counts)
    return tokens / (time.perf_counter() - started)


CONTENDERS: dict[str, Callable[[Path, str], float]] = {
    each.__name__: each
    for each in (bare, our_text, hugging_face, zephon, our_files, data_loader, mosaic, grain)
}

if __name__ == "__main__":
    print(CONTENDERS[sys.argv[1]](Path(sys.argv[3]), sys.argv[2]), flush=True)
