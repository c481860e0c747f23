"""Pre-trains a tiny language model on compressed text and token files, with distributed checkpoints.

    torchrun --nproc-per-node 2 examples/pretraining.py 'web/*.jsonl.zst' 'books/*.bin' run
    torchrun --nproc-per-node 3 examples/pretraining.py 'web/*.jsonl.zst' 'books/*.bin' run --anneal

The second command goes on from the first one's checkpoint in `run`, on more ranks and with more of the books.
The text is in a field `text`, and the token files are uint16. It needs PyTorch and tokenizers, which fetches
GPT-2's vocabulary unless --tokenizer names a tokenizer.json.
"""

import argparse
import itertools
import os
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoints
from packed_language_model import IGNORED, LENGTH, TinyModel, open_tokenizer
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from loader import Dataset, Loader

ROWS = 12  # in a step, over all ranks
LANES = 6  # so that each of 1, 2, 3 or 6 ranks has its own


def corpus(options: argparse.Namespace, eos: int) -> Dataset:
    name = options.tokenizer

    class Tokenize:  # a class, so that each worker opens the tokenizer once
        def __init__(self) -> None:
            self.tokenizer = open_tokenizer(name)

        def __call__(self, rows: dict[str, Any]) -> dict[str, Any]:
            return {"tokens": [[*each.ids, eos] for each in self.tokenizer.encode_batch_fast(rows["text"])]}

    # A row has one token more than the model sees, which is the last one's label.
    web = (
        Dataset(options.text, fields=["text"])
        .stream()
        .map_batches(Tokenize, version=1)
        .pack("tokens", LENGTH + 1)
    )
    books = Dataset.tokens(options.tokens, LENGTH + 1, dtype="uint16", eos=eos)
    weights = {"web": 0.25, "books": 0.75} if options.anneal else {"web": 0.75, "books": 0.25}
    return Dataset.mix({"web": web, "books": books}, weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("text", "tokens", "checkpoint"):
        parser.add_argument(name)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--steps", type=int, default=200, help="how many more to take")
    parser.add_argument("--anneal", action="store_true")
    options = parser.parse_args()
    dist.init_process_group("gloo")

    vocabulary = open_tokenizer(options.tokenizer).get_vocab_size()
    data = corpus(options, eos=vocabulary - 1)
    loader = Loader(data, ROWS // dist.get_world_size(), shuffle=True, lanes=LANES, output="torch")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(TinyModel(vocabulary))
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.003 if options.anneal else 0.01)

    def state() -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimiser)
        return {"model": weights, "moments": moments["state"], "loader": loader.state_dict()}

    if os.path.exists(options.checkpoint):
        checkpoints.load(saved := state(), checkpoint_id=options.checkpoint)
        moments = get_state_dict(model, optimiser)[1] | {"state": saved["moments"]}  # with this run's rate
        set_state_dict(model, optimiser, model_state_dict=saved["model"], optim_state_dict=moments)
        loader.load_state_dict(saved["loader"], allow_changes=options.anneal)

    for batch in itertools.islice(loader, options.steps):
        labels = batch.for_transformers()["labels"][:, 1:]  # with none across a document's end
        scores = model(batch["tokens"][:, :-1].long(), batch.positions[:, :-1], batch.segment_ids[:, :-1])
        loss = torch.nn.functional.cross_entropy(scores.flatten(0, 1), labels.flatten(), reduction="sum")
        totals = torch.stack([loss.detach(), (labels != IGNORED).sum(), (batch.source == 1).sum()])
        dist.all_reduce(totals)
        optimiser.zero_grad()
        (loss * dist.get_world_size() / totals[1]).backward()
        optimiser.step()
        if dist.get_rank() == 0:
            print(
                f"step {batch.step}: loss {totals[0] / totals[1]:.4f}, {totals[2]:.0f} rows of books",
                flush=True,
            )
    checkpoints.save(state(), checkpoint_id=options.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
