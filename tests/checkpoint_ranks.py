"""A rank under torchrun: python checkpoint_ranks.py FOLDER NAME [EARLIER_NAME] [--torchtitan]

It loads a distributed checkpoint, takes some steps of 16 rows in all, and saves another.
"""

import importlib.util
import json
import sys
import types
import warnings
from pathlib import Path

from loader import Dataset, Loader
from tests.loader.streams.corpus import packed_stream

STEPS, LENGTH = 12, 17


def dataset(folder, length=LENGTH):
    return Dataset.mix(
        {
            "web": packed_stream(folder / "web", length),
            "books": Dataset.tokens(folder / "books", length, dtype="int64"),
        }
    )


def import_torchtitan():
    """Its models need a nightly PyTorch. So one's __init__, which the data doesn't need, is passed over."""
    package = types.ModuleType("torchtitan.models.deepseek_v3")
    package.__path__ = [
        importlib.util.find_spec("torchtitan").submodule_search_locations[0] + "/models/deepseek_v3"
    ]
    sys.modules[package.__name__] = package
    return importlib.import_module("loader.torchtitan")


def main():
    import torch.distributed as dist
    import torch.distributed.checkpoint as checkpoints

    dist.init_process_group("gloo")
    warnings.filterwarnings("error", "The state doesn't say")
    folder, name, *earlier = (
        Path(sys.argv[1]) / each for each in ("", *sys.argv[2:]) if each != "--torchtitan"
    )
    rank, rows = dist.get_rank(), 16 // dist.get_world_size()
    if "--torchtitan" in sys.argv:
        config = import_torchtitan().DataLoader.Config(
            dataset=lambda tokenizer, length: dataset(folder, length),
            options={"workers": 0},
            max_num_documents=2 * rows,
        )
        sizes = {"max_context_length": LENGTH - 1, "num_tokens_per_microbatch": rows * (LENGTH - 1)}
        loader = config.build(dp_world_size=dist.get_world_size(), dp_rank=rank, tokenizer=None, **sizes)
    else:
        loader = Loader(dataset(folder), rows, shuffle=True, workers=0)
    for each in earlier:
        checkpoints.load({"loader": loader}, checkpoint_id=each)
    batches = [batch for _, batch in zip(range(STEPS), loader, strict=False)]
    checkpoints.save({"loader": loader}, checkpoint_id=name)
    if "--torchtitan" in sys.argv:
        steps = [
            {
                key: getattr(batch, key).tolist()
                for key in ("input", "labels", "positions", "loss_token_counts")
            }
            for batch in batches
        ]
    else:
        steps = [batch["tokens"].tolist() for batch in batches]
    (name / f"{rank}.json").write_text(json.dumps(steps))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
