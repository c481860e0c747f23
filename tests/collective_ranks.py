"""One of four ranks under torchrun: python collective_ranks.py DATA RESULTS"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from loader import ConfigError, Dataset, Loader, TokenBudget
from tests.helpers import digest


def steps_with_all_reduce(loader, group):
    promised, taken = len(loader), 0
    for _ in loader:
        dist.all_reduce(torch.ones(1), group=group)
        taken += 1
    return [promised, taken]


def main():
    dist.init_process_group("gloo")
    rank, three = dist.get_rank(), dist.new_group([0, 1, 2])
    data = Dataset(sys.argv[1], fields=["id", "image"])
    results = {"found ranks": [i for b in Loader(data, 50, shuffle=True) for i in b["id"][b.mask].tolist()]}
    for policy in ("pad", "discard", "roll_over") if rank < 3 else ():
        loader = Loader(data, 5, shuffle=True, last_batch=policy, rank=rank, world_size=3)
        results[policy] = [steps_with_all_reduce(loader, three) for _ in range(3)]
    few = data.filter(lambda record: record["id"] < 108 or record["id"] % 10 == 0, fields="id")
    by_budget = Loader(
        Dataset(sys.argv[1], fields=["tokens"]), 64, shuffle=True, batching=TokenBudget("tokens", 600)
    )
    for name, loader in (("filtered", Loader(few, 5, shuffle=True)), ("budget", by_budget)):
        results[name] = [steps_with_all_reduce(loader, None) for _ in range(3)]
    replica = Loader(data, 50, shuffle=True, rank=rank // 2, world_size=2)
    results["replica"] = [[digest(batch), batch["id"][batch.mask].tolist()] for batch in replica]

    dist.barrier()
    try:
        for _ in Loader(data, 50, shuffle=True, seed=1 + rank).forever():
            pass
    except ConfigError as error:
        results["own seeds"] = str(error)
        dist.barrier()
    Path(sys.argv[2], f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
