"""Fine-tunes a chat model on the assistant's turns, in packed rows, with Hugging Face's Trainer.

    torchrun --nproc-per-node 2 examples/chat_fine_tuning.py 'chats/*.jsonl'

Each record has `messages`, a list of turns with a `role` and a `content`. Run it again with more --epochs, on
any number of ranks, and it goes on from its last checkpoint.
"""

import argparse
import os
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from loader import Dataset, Field, Loader, Packed
from loader.huggingface import Trainer

IGNORED = -100  # the label that the loss passes over


def tokenized(chats: Dataset, model: str, length: int) -> Dataset:
    class Tokenize:  # a class, so that each worker opens the tokenizer once
        def __init__(self) -> None:
            self.tokenizer = AutoTokenizer.from_pretrained(model)

        def ids(self, turns: list[Any], asks: bool = False) -> Any:
            return self.tokenizer.apply_chat_template(turns, add_generation_prompt=asks)["input_ids"]

        def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
            turns = record["messages"]
            ids = self.ids(turns)
            labels = [IGNORED] * len(ids)
            for number in range(1, len(turns)):
                if turns[number]["role"] == "assistant":
                    reply = slice(
                        len(self.ids(turns[:number], asks=True)), len(self.ids(turns[: number + 1]))
                    )
                    labels[reply] = ids[reply]
            return {"input_ids": ids, "labels": labels}

    tokens = Field(dtype="int32", shape=(None,), max_length=length, truncate=True)
    return chats.map(Tokenize, fields={"input_ids": tokens, "labels": tokens}, version=model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", default="tuned")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rate", type=float, default=1e-4)
    options = parser.parse_args()
    arguments = TrainingArguments(  # which also joins the other ranks
        options.folder,
        num_train_epochs=options.epochs,
        learning_rate=options.rate,
        lr_scheduler_type="constant",
        eval_on_start=True,
        save_total_limit=1,
        use_cpu=not torch.cuda.is_available(),
    )

    chats = tokenized(Dataset(options.files, fields=["messages"]), options.model, options.length)
    train, validation = chats.split([0.9, 0.1])
    batching = Packed("input_ids", options.length)
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(options.model),
        arguments,
        train_dataset=Loader(train, 2, shuffle=True, batching=batching),
        eval_dataset=Loader(validation, 2, batching=batching),
    )
    trainer.train(get_last_checkpoint(options.folder) if os.path.isdir(options.folder) else None)
    trainer.evaluate()
    *_, before, after = (entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry)
    if trainer.is_world_process_zero():
        batches = trainer.train_dataset.stats()["batches"]
        print(f"{batches} batches on each rank, validation loss {before:.3f} -> {after:.3f}")


if __name__ == "__main__":
    main()
