"""The examples, run by their real launchers, against the same training in one process."""

import os
import signal
import sys
from contextlib import suppress

import psutil
import pytest

from loader import Dataset, Field, Loader
from loader.cli.shapes import write_pictures
from tests.cluster import running_cluster
from tests.helpers import ROOT, eventually, run, start
from tests.network import loopback_only, needs_network_namespace

torch = pytest.importorskip("torch")

pytestmark = needs_network_namespace

ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def network():
    """PyTorch's rendezvous asks the name server about its peers, even those on loopback."""
    with loopback_only() as prefix:
        yield prefix


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    write_pictures(folder, (1, 7, 100, 997))  # the last step has one real row, so one rank has only filler
    return folder


def trained_alone(pictures, epochs, momentum):
    torch.manual_seed(0)
    network = torch.nn.Linear(256, 10)
    optimiser = torch.optim.SGD(network.parameters(), lr=0.05, momentum=momentum)
    data = Dataset(pictures, fields={"image": Field(dtype="uint8"), "label": "label"})
    loader = Loader(data, 48, shuffle=True, output="torch", workers=0)
    for batch in (batch for _ in range(epochs) for batch in loader):
        optimiser.zero_grad()
        scores = network(batch["image"][batch.mask] / 255 - 0.5)
        torch.nn.functional.cross_entropy(scores, batch["label"][batch.mask]).backward()
        optimiser.step()
    return network.state_dict()


def test_ddp_stopped_by_sigterm_and_resumed_on_more_ranks_trains_the_same_model(pictures, network, tmp_path):
    def torchrun(ranks, epochs):
        launcher = [*network, sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return [
            *launcher,
            ROOT / "examples/torch_ddp.py",
            pictures,
            f"--checkpoint={saved}",
            f"--epochs={epochs}",
        ]

    saved = tmp_path / "checkpoint.pt"
    first = start(torchrun(2, 1000), **ON_LOOPBACK)
    try:
        assert any(line.startswith("epoch 0 step 5 ") for line in first.stdout), first.stderr.read()
    finally:
        os.killpg(first.pid, signal.SIGTERM)
        first.communicate(timeout=60)
    epochs = torch.load(saved)["loader"]["epoch"] + 2

    run(torchrun(3, epochs), **ON_LOOPBACK)
    torch.testing.assert_close(torch.load(saved)["network"], trained_alone(pictures, epochs, momentum=0.5))


def test_ray_train_holding_every_cpu_survives_a_killed_trainer(pictures, network, tmp_path):
    pytest.importorskip("pandas")

    def trainers():
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_trainer = process.name().startswith("ray::RayTrainW")
                if is_trainer and process.environ().get("RAY_TMPDIR") == cluster["RAY_TMPDIR"]:
                    found.append(process)
        return found

    with running_cluster(2, network=network) as cluster:
        command = [
            sys.executable,
            ROOT / "examples/ray_train.py",
            pictures,
            f"--storage={tmp_path}",
            "--epochs=3",
        ]
        job = start([*network, *command], RAY_TRAIN_HEALTH_CHECK_INTERVAL_S=0.3, **cluster, **ON_LOOPBACK)
        try:
            eventually(lambda: len(list(tmp_path.rglob("state.pt"))) >= 2 or job.poll() is not None, 120)
            originals = trainers()
            originals[0].kill()
            eventually(lambda: set(trainers()) - set(originals), 120)
            output, errors = job.communicate(timeout=180)
        finally:
            job.kill()
    assert job.returncode == 0, errors
    saved = torch.load(f"{output.split('final checkpoint: ')[1].splitlines()[0]}/state.pt")
    torch.testing.assert_close(saved["network"], trained_alone(pictures, 3, momentum=0))
