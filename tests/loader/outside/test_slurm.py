"""deploy/slurm.sh, under a real Slurm."""

import sys

import pytest

from loader import Dataset, Loader
from tests.helpers import ROOT, eventually
from tests.network import needs_network_namespace
from tests.remote import take
from tests.slurm import needs_slurm, running_slurm

pytestmark = [pytest.mark.ray, needs_network_namespace, needs_slurm]

CONFIG = """
name: "tokens"  # in quotes
workers: {count: 2, cpus: 1, labels: {role: data}}
loaders:
  train: {dataset: {files: data.csv}, batch_size: 4, shuffle: true, prefetch: 1}
"""

TRAINER = """
import os, sys
from pathlib import Path
from loader import connect
from tests.helpers import eventually
from tests.remote import take

train = connect(os.environ["LOADER_URL"], "train", tls_ca=os.environ["LOADER_CA"], rank="auto", timeout=1800)
batches, rank = train.forever(), os.environ["SLURM_PROCID"]
Path(f"before-{rank}").write_text(repr(take(batches, 20)))
eventually(Path("cancelled").exists, 300)
Path(f"after-{rank}").write_text(repr(take(batches, 300)))
assert train.stats()["retries"] and "ray" not in sys.modules
"""


def test_trainers_on_other_nodes_go_on_when_the_services_job_is_submitted_again(tmp_path):
    (tmp_path / "data.csv").write_text("x,y\n" + "".join(f"{n},{n * n}\n" for n in range(1001)))
    (tmp_path / "service.yaml").write_text(CONFIG)
    (tmp_path / "train.py").write_text(TRAINER)

    def outputs():
        return "".join(path.read_text() for path in sorted(tmp_path.glob("slurm-*.out")))

    with running_slurm() as slurm:

        def submit(options, *arguments):
            words = ["sbatch", "--parsable", "--nodes=2", *options.split(), ROOT / "deploy/slurm.sh"]
            return slurm(*words, *arguments, cwd=tmp_path).strip()

        def has_ended(job):
            return job not in slurm("squeue", "--noheader", "--format=%i").split()

        training = submit("--partition=gpu --ntasks-per-node=2", "train", sys.executable, "train.py")
        service = submit("--partition=cpu --exclusive", "serve", "service.yaml")
        eventually(
            lambda: len(list(tmp_path.glob("before-*"))) == 4 or has_ended(service) or has_ended(training),
            300,
        )
        assert len(list(tmp_path.glob("before-*"))) == 4, outputs()
        slurm("scancel", service)
        eventually(lambda: has_ended(service), 100)
        assert not list(tmp_path.glob(".served-*"))
        (tmp_path / "cancelled").touch()
        service = submit("--partition=cpu --exclusive --nodelist=cpu1", "serve", "service.yaml")
        eventually(lambda: has_ended(service) or has_ended(training), 300)
        assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", training), outputs()

    for rank in range(4):
        alone = Loader(Dataset(tmp_path / "data.csv"), 4, shuffle=True, rank=rank, world_size=4, workers=0)
        batches = alone.forever()
        for part, steps in (("before", 20), ("after", 300)):
            assert (tmp_path / f"{part}-{rank}").read_text() == repr(take(batches, steps))
