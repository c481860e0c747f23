"""Tokenizes text in the workers, packs it into full rows, and trains a tiny language model.

    torchrun --nproc-per-node 2 examples/packed_language_model.py ['data/*.jsonl']

The records have a field `text`. With no files it reads the Python reference that comes with Python. It needs
PyTorch and tokenizers, which fetches GPT-2's vocabulary unless --tokenizer names a tokenizer.json.
"""

import argparse
import os
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from tokenizers import Tokenizer

from loader import Dataset, Field, Loader, Packed

LENGTH, WIDTH, HEADS = 128, 32, 2
IGNORED = -100  # the label that cross_entropy passes over


class TinyModel(torch.nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens = torch.nn.Embedding(vocabulary, WIDTH)
        self.positions = torch.nn.Embedding(LENGTH, WIDTH)
        self.layer = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True)
        self.scores = torch.nn.Linear(WIDTH, vocabulary)

    def forward(self, tokens: Any, positions: Any, segment_ids: Any) -> Any:
        # A token sees only those before it in its own document.
        is_later = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        is_hidden = is_later | (segment_ids[:, :, None] != segment_ids[:, None, :])
        embedded = self.tokens(tokens) + self.positions(positions)
        return self.scores(self.layer(embedded, src_mask=is_hidden.repeat_interleave(HEADS, dim=0)))


def open_tokenizer(name: str) -> Any:
    return (Tokenizer.from_file if os.path.exists(name) else Tokenizer.from_pretrained)(name)


def tokenized(texts: Dataset, name: str) -> Dataset:
    class Tokenize:  # a class, so that each worker opens the tokenizer once
        def __init__(self) -> None:
            self.tokenizer = open_tokenizer(name)

        def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
            tokens = self.tokenizer.encode(record["text"]).ids
            return {"tokens": tokens[:-1], "labels": tokens[1:]}

    return texts.map(Tokenize, fields={"labels": Field(pad=IGNORED)}, version=name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="?")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    dist.init_process_group("gloo")

    texts = (
        Dataset(options.files, fields=["text"])
        if options.files
        else Dataset.from_arrays({"text": [*topics.values()]})
    )
    batching = Packed("tokens", LENGTH, method="concat")
    loader = Loader(tokenized(texts, options.tokenizer), 4, shuffle=True, batching=batching, output="torch")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(
        TinyModel(open_tokenizer(options.tokenizer).get_vocab_size())
    )
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.01)

    for epoch in range(options.epochs):
        totals = torch.zeros(2, dtype=torch.float64)
        for batch in loader:
            labels = batch["labels"].masked_fill(~batch.mask[:, None], IGNORED)
            scores = model(batch["tokens"], batch.positions, batch.segment_ids)
            loss = torch.nn.functional.cross_entropy(scores.flatten(0, 1), labels.flatten(), reduction="sum")
            optimiser.zero_grad()
            # DDP averages over ranks, so this makes the mean over the step's real tokens.
            (loss * dist.get_world_size() / batch.global_tokens).backward()
            optimiser.step()
            totals += torch.stack([loss.detach(), (labels != IGNORED).sum()])
        dist.all_reduce(totals)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: {totals[1]:.0f} tokens, loss {totals[0] / totals[1]:.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
