"""Pre-training with GPT-2's tokenizer: starting, resuming, rates beside the peers, and a mix's shares."""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sysconfig
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmark.machine import in_new_process, scratch_folder
from benchmark.scale_out import Web
from benchmark.timing import CORES
from benchmark.with_language import EOS, LENGTH, ROWS, Tokenize
from loader import Dataset, Loader
from workers.common.cache_dir import cache_folder

_FILES, _TEXTS_EACH, _TEXT_BYTES, _TOKENS = 32, 1000, 4000, 200_000_000
_WEIGHTS = (0.5, 0.2, 0.15, 0.1, 0.05)
_ROUNDS = 3

# For each workload: a label, a contender, and its settings, of which the best counts.
_RATES = {
    "Raw text": [
        ("The bare tokenizer", "bare", ("processes", "threads")),
        ("Shardloader", "our_text", ("ray",)),
        ("Shardloader, with threads", "our_text", ("threads",)),
        ("Hugging Face's streaming datasets", "hugging_face", ("0", str(CORES))),
        ("Zephon", "zephon", ("threads", "process")),
    ],
    "Token files": [
        ("DataLoader on a memory map", "data_loader", ("0", str(CORES))),
        ("Shardloader", "our_files", ("ray",)),
        ("Shardloader, with the documents' bounds", "our_files", ("eos",)),
        ("Shardloader, with threads", "our_files", ("threads",)),
        ("Mosaic Streaming", "mosaic", ("0", str(CORES))),
        ("Grain", "grain", ("0", str(CORES))),
    ],
}
_OWN_THREADS = {("bare", "threads"), ("hugging_face", "0"), ("zephon", "threads")}  # the tokenizer's


def _write(folder: Path) -> None:
    """The texts are Python's own library, cut into pieces of uneven length."""
    sources = sorted(
        path for path in Path(sysconfig.get_path("stdlib")).rglob("*.py") if "site-" not in str(path)
    )
    whole, random = "".join(path.read_text(errors="replace") for path in sources), np.random.default_rng(0)
    sizes = random.lognormal(np.log(_TEXT_BYTES) - 0.5, 1, _FILES * _TEXTS_EACH).astype(int) + 1
    texts = [
        whole[start : start + size]
        for start, size in zip(random.integers(len(whole), size=len(sizes)), sizes, strict=True)
    ]
    (folder / "text").mkdir(parents=True)
    (folder / "texts.json").write_text(json.dumps(texts))
    for number in range(_FILES):
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts[number::_FILES])
        (folder / f"text/{number}.jsonl.zst").write_bytes(pa.compress(lines.encode(), "zstd", asbytes=True))
    tokens = np.concatenate(Tokenize()({"text": texts[:2000]})["tokens"]).astype(np.uint16)
    np.resize(tokens, _TOKENS).tofile(folder / "tokens.bin")


def _text(files: Any, tokenize: Any = Tokenize) -> Dataset:
    return Dataset(files, fields=["text"]).stream().map_batches(tokenize, version=1).pack("tokens", LENGTH)


def _first_batch(url: str) -> tuple[float, float]:
    started, data = time.perf_counter(), _text(url)
    listed = time.perf_counter()
    next(iter(Loader(data, ROWS, shuffle=True, workers=0)))
    return listed - started, time.perf_counter() - listed


def starts(web: Web) -> None:
    (web.folder / "many").mkdir()
    for number in range(10_000):  # all alike, so that it doesn't matter which are opened
        (web.folder / f"many/{number}.jsonl.zst").symlink_to(web.folder / "text/0.jsonl.zst")
    for files in (100, 10_000):
        runs = []
        for _ in range(_ROUNDS):
            shutil.rmtree(cache_folder(), ignore_errors=True)
            before = web.sent.value
            seconds = in_new_process(_first_batch, f"{web.url}/many/{{0..{files - 1}}}.jsonl.zst")
            runs.append((*seconds, web.sent.value - before - files))  # a byte of each tells its size
        listing, first, fetched = np.median(runs, axis=0)
        found = f"the first batch in {first:.2f} s and {fetched:,.0f} bytes"
        print(f"{files:,} files: listed in {listing:.2f} s, then {found}")


class _Counting(Tokenize):
    """Notes the texts of each call. It can't be pickled, so the loader runs this very object."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[list[str]] = []

    def __reduce__(self) -> Any:
        raise TypeError

    def __call__(self, rows: dict[str, Any]) -> dict[str, Any]:
        self.calls.append(rows["text"])
        return super().__call__(rows)


def _resume(folder: Path, state: dict[str, Any]) -> tuple[float, int]:
    started, counting = time.perf_counter(), _Counting()
    loader = Loader(_text(folder / "text", counting), ROWS, shuffle=True, workers=0)
    loader.load_state_dict(state)
    counting.calls.clear()  # of the schema's sample
    next(iter(loader))
    return time.perf_counter() - started, len(counting.calls)


def resumes(web: Web) -> None:
    loader = Loader(
        _text(web.folder / "text", counting := _Counting()), ROWS, shuffle=True, lanes=2, workers=0
    )
    loader.describe()
    counting.calls.clear()
    states = {batch.step + 1: loader.state_dict() for batch in itertools.islice(loader, 1000)}
    texts = Counter(text for call in counting.calls for text in call if len(text) > 1000)
    print(f"In 1,000 steps, {len(texts):,} long texts were tokenised {texts.total():,} times")
    for steps in (100, 1000):
        runs = []
        for _ in range(_ROUNDS):
            shutil.rmtree(cache_folder(), ignore_errors=True)
            runs.append(in_new_process(_resume, web.folder, states[steps]))
        seconds, blocks = np.median(runs, axis=0)
        print(f"Resuming after {steps:,} steps: {seconds:.2f} s, and {blocks:.0f} blocks for its two lanes")


def shares(web: Web) -> None:
    """Its sources' texts are cut to very different lengths."""

    def cut_to(size: int) -> Dataset:
        texts = Dataset(web.folder / "text", fields=["text"]).stream(block_size="64KiB")
        return (
            texts.map(lambda record: {"text": record["text"][:size]})
            .map_batches(Tokenize)
            .pack("tokens", 257)
        )

    sources = [
        *map(cut_to, (100, 1000, 100_000, 300)),
        Dataset.tokens(web.folder / "tokens.bin", 257, dtype="uint16", eos=EOS),
    ]
    data = Dataset.mix(dict(zip("abcde", sources, strict=True)), _WEIGHTS)
    with Loader(data, 64, shuffle=True, lanes=8, executor="threads") as loader:
        batches = itertools.islice(loader, 400)
        totals = np.cumsum(
            [np.bincount(batch.source, (batch.segment_ids > 0).sum(1), 5) for batch in batches], 0
        )
    found = (windows := totals[100:] - totals[:-100]) / windows.sum(axis=1, keepdims=True)
    furthest = abs(found / _WEIGHTS - 1).max()
    print(f"Over any 100 steps of 64 rows, each source's share is within {furthest:.2%} of its weight")


def _rate(python: str, contender: str, setting: str, folder: Path) -> float:
    variables = {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(folder / "hub"),
    }
    variables["TOKENIZERS_PARALLELISM"] = str((contender, setting) in _OWN_THREADS).lower()
    command = [python, "-P", "-m", "benchmark.with_language", contender, setting, str(folder)]
    run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if run.returncode:
        raise SystemExit(f"{contender} failed with {setting}:\n{run.stderr}")
    return float(run.stdout.splitlines()[-1])


def _rates(workload: str, web: Web, python: str, rounds: int) -> None:
    runs = {(name, each): list[float]() for _, name, settings in _RATES[workload] for each in settings}
    for (name, setting), rates in list(runs.items()) * rounds:
        rates.append(_rate(python, name, setting, web.folder))
    print(f"| {workload} | Best setting | Million tokens a second | Ratio |\n|---|---|---|---|")
    first = 0.0
    for label, name, settings in _RATES[workload]:
        rate, setting = max((float(np.median(runs[name, each])), each) for each in settings)
        first = first or rate
        print(f"| {label} | {setting} | {rate / 1e6:,.2f} | {rate / first:.2f} |", flush=True)


def main() -> None:
    parts = ("starts", "resumes", "shares", "text", "files")
    parser = argparse.ArgumentParser(prog="scripts/bench language", description=__doc__)
    parser.add_argument("--language", required=True, help=argparse.SUPPRESS)  # the peers' Python
    parser.add_argument("--only", choices=parts, action="append", help="default: each in turn")
    parser.add_argument("--rounds", type=int, default=_ROUNDS, help="runs of each contender (default: 3)")
    parser.add_argument("--tokenizer", help="GPT-2's tokenizer.json (default: from the Hugging Face Hub)")
    options = parser.parse_args()
    from huggingface_hub import hf_hub_download

    os.environ["TOKENIZER_FILE"] = options.tokenizer or hf_hub_download(
        "openai-community/gpt2", "tokenizer.json"
    )
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with scratch_folder() as scratch:
        _write(scratch / "web")
        web = Web(scratch / "web")
        for name in options.only or parts:
            if name in ("text", "files"):
                _rates("Raw text" if name == "text" else "Token files", web, options.language, options.rounds)
            else:
                {"starts": starts, "resumes": resumes, "shares": shares}[name](web)


if __name__ == "__main__":
    main()
