"""PyTorch DDP, with a masked loss, a checkpoint on SIGTERM, and resuming at any number of ranks.

    torchrun --nproc-per-node 2 examples/torch_ddp.py 'data/train-*' --checkpoint checkpoint.pt

The records are tf.Examples with `image`, raw bytes of one size, and `label`.
"""

import argparse
import os
import signal
import threading

import torch
import torch.distributed as dist

from loader import Dataset, Field, Loader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files")
    parser.add_argument("--checkpoint", required=True)
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--global-batch", type=int, default=48, help="a multiple of the number of ranks")
    options = parser.parse_args()

    told_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    data = Dataset(options.files, fields={"image": Field(dtype="uint8"), "label": "label"})
    loader = Loader(data, options.global_batch // ranks, shuffle=True, output="torch")
    torch.manual_seed(0)
    network = torch.nn.Linear(len(data[0]["image"]), options.classes).to(device)
    optimiser = torch.optim.SGD(network.parameters(), lr=0.05, momentum=0.5)
    parts = {"network": network, "optimiser": optimiser, "loader": loader}
    if os.path.exists(options.checkpoint):
        for name, state in torch.load(options.checkpoint, map_location=device).items():
            parts[name].load_state_dict(state)
    model = torch.nn.parallel.DistributedDataParallel(network)

    steps = (batch for _ in range(loader.epoch, options.epochs) for batch in loader)
    for batch in steps:
        batch = batch.to(device)
        scores = model(batch["image"] / 255 - 0.5)
        losses = torch.nn.functional.cross_entropy(scores, batch["label"], reduction="none")
        # Filler rows count for nothing. DDP averages over ranks, so this makes the mean over real rows.
        share = (losses * batch.mask).sum() / batch.global_count
        optimiser.zero_grad()
        (share * ranks).backward()
        optimiser.step()

        # The signal reaches ranks at different moments, and they must all stop after the same step.
        totals = torch.tensor([share.item(), told_to_stop.is_set()], device=device)
        dist.all_reduce(totals)
        if rank == 0:
            print(f"epoch {batch.epoch} step {batch.step} loss {totals[0]:.5f}", flush=True)
        if totals[1]:
            break

    if rank == 0:  # the loader's state is the same on every rank
        partial = f"{options.checkpoint}.partial"
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        os.replace(partial, options.checkpoint)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
