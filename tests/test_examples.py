"""The examples, run by their real launchers, against the same training in one process."""

import itertools
import json
import os
import re
import signal
import sys
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from pydoc_data.topics import topics

import numpy as np
import psutil
import pyarrow as pa
import pytest

from loader import Dataset, Field, Loader
from loader.cli.demo import write_images
from tests import checkpoint_ranks
from tests.cluster import running_cluster
from tests.helpers import ROOT, eventually, run, start
from tests.loader.streams.corpus import write_corpus, write_tokens
from tests.media import write_coco, write_speech
from tests.network import loopback_only, needs_network_namespace

torch = pytest.importorskip("torch")

pytestmark = needs_network_namespace

TORCHTITAN = ROOT / ".peers/torchtitan"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def network():
    """PyTorch's rendezvous asks the name server about its peers, even those on loopback."""
    with loopback_only() as prefix:
        yield prefix


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    write_images(folder, (1, 7, 100, 997))  # the last step has one real row, so one rank has only filler
    return folder


FIELDS = {"image": Field(dtype="uint8"), "label": "label"}


def torchrun(network, ranks, *arguments):
    launcher = [*network, sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [
        *launcher,
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        *arguments,
    ]


def trained_alone(images, epochs, momentum, last_batch="pad", scale=1):
    torch.manual_seed(0)
    network = torch.nn.Linear(256, 10)
    network.load_state_dict({name: scale * weight for name, weight in network.state_dict().items()})
    optimiser = torch.optim.SGD(network.parameters(), lr=0.05, momentum=momentum)
    data = Dataset(images, fields=FIELDS)
    loader = Loader(data, 48, shuffle=True, last_batch=last_batch, output="torch", workers=0)
    for batch in (batch for _ in range(epochs) for batch in loader):
        optimiser.zero_grad()
        scores = network(batch["image"][batch.mask] / 255 - 0.5)
        torch.nn.functional.cross_entropy(scores, batch["label"][batch.mask]).backward()
        optimiser.step()
    return network.state_dict()


def test_ddp_stopped_by_sigterm_and_resumed_on_more_ranks_trains_the_same_model(images, network, tmp_path):
    saved = tmp_path / "checkpoint.pt"
    example = [ROOT / "examples/torch_ddp.py", images, f"--checkpoint={saved}"]
    first = start(torchrun(network, 2, *example, "--epochs=1000"), **ON_LOOPBACK)
    try:
        assert any(line.startswith("epoch 0 step 5 ") for line in first.stdout), first.stderr.read()
    finally:
        os.killpg(first.pid, signal.SIGTERM)
        first.communicate(timeout=60)
    epochs = torch.load(saved)["loader"]["epoch"] + 2

    run(torchrun(network, 3, *example, f"--epochs={epochs}"), **ON_LOOPBACK)
    torch.testing.assert_close(torch.load(saved)["network"], trained_alone(images, epochs, momentum=0.5))


def test_ray_train_holding_every_cpu_survives_a_killed_trainer(images, network, tmp_path):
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
            images,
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
    torch.testing.assert_close(saved["network"], trained_alone(images, 3, momentum=0))


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


@needs("lightning")
def test_lightning_resumed_at_an_epochs_end_keeps_the_carry_and_validates_each_record_once(network, tmp_path):
    (images := tmp_path / "images").mkdir()
    write_images(images, (1, 7, 100, 160))  # in steps of 48, epochs of 5, 6, 5 and 6 steps
    example = [*network, sys.executable, ROOT / "examples/lightning_ddp.py", images, images]
    output = "".join(
        run([*example, f"--folder={tmp_path}", f"--epochs={epochs}"], **ON_LOOPBACK) for epochs in (1, 4)
    )

    (everything,) = Loader(Dataset(images, fields=FIELDS), 268, output="torch", workers=0)
    expected = []
    for epoch in range(4):
        weights = trained_alone(images, epoch + 1, momentum=0.5, last_batch="roll_over")
        guesses = torch.nn.functional.linear(everything["image"] / 255 - 0.5, **weights).argmax(1)
        expected.append(f"epoch {epoch}: {(guesses == everything['label']).sum()} of 268 right")
    assert [line for line in output.splitlines() if line.startswith("epoch ")] == expected
    saved = torch.load(tmp_path / "latest.ckpt")["state_dict"]
    torch.testing.assert_close({name: saved[f"network.{name}"] for name in weights}, weights)


@needs("accelerate")
def test_accelerate_prepared_saved_and_loaded_trains_the_same_model(images, network, tmp_path):
    from safetensors.torch import load_file

    example = [ROOT / "examples/accelerate_ddp.py", images, f"--checkpoint={tmp_path}/saved", "--epochs=2"]
    for stop in (["--steps=10"], []):
        run(torchrun(network, 2, *example, *stop), ACCELERATE_USE_CPU="true", **ON_LOOPBACK)
    torch.testing.assert_close(load_file(tmp_path / "saved/model.safetensors"), trained_alone(images, 2, 0.5))


@needs("jax")
def test_jax_on_two_processes_trains_the_same_model(images, network, tmp_path):
    example = [*network, sys.executable, ROOT / "examples/jax_data_parallel.py", images, "--epochs=2"]
    example += ["--coordinator=127.0.0.1:1234", "--processes=2", f"--weights={tmp_path}/weights.npz"]
    other = start([*example, "--process=1"], JAX_PLATFORMS="cpu")
    try:
        run([*example, "--process=0"], JAX_PLATFORMS="cpu")
        assert other.wait(60) == 0
    finally:
        other.kill()
        other.communicate()
    saved = np.load(tmp_path / "weights.npz")
    weights = {"weight": torch.tensor(saved["matrix"].T), "bias": torch.tensor(saved["bias"])}
    torch.testing.assert_close(weights, trained_alone(images, 2, momentum=0, scale=0))


def write_tokenizer(path, texts):
    words = Counter(word for text in texts for word in text.split())
    vocabulary = {word: number for number, word in enumerate(["<unknown>", *dict(words.most_common(300))])}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unknown>"}
    parts = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": model,
    }
    path.write_text(json.dumps(parts))
    return pytest.importorskip("tokenizers").Tokenizer.from_file(str(path))


def test_a_language_model_learns_from_text_that_is_tokenized_and_packed(network, tmp_path):
    pytest.importorskip("tokenizers")
    texts = sorted(topics.values())[:12]
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    words = Counter(word for text in texts for word in text.split())
    write_tokenizer(tmp_path / "words.json", texts)
    example = [ROOT / "examples/packed_language_model.py", tmp_path / "texts.jsonl", "--epochs=3"]
    output = run(torchrun(network, 2, *example, f"--tokenizer={tmp_path / 'words.json'}"), **ON_LOOPBACK)
    tokens, losses = zip(*re.findall(r"(\d+) tokens, loss ([\d.]+)", output), strict=True)
    assert list(map(int, tokens)) == [words.total() - len(texts)] * 3
    assert float(losses[2]) < 0.9 * float(losses[0])


@needs("tokenizers")
def test_pretraining_anneals_on_three_ranks_as_it_would_on_one(network, tmp_path):
    words = write_tokenizer(tmp_path / "words.json", texts := list(topics.values()))
    for part in range(3):
        lines = "".join(json.dumps({"text": text[:2000]}) + "\n" for text in texts[part::3]).encode()
        (tmp_path / f"{part}.jsonl.zst").write_bytes(pa.compress(lines, "zstd", asbytes=True))
    np.array(words.encode(" ".join(texts)).ids, np.uint16).tofile(tmp_path / "books.bin")

    def train(ranks, name, *options):
        example = [ROOT / "examples/pretraining.py", tmp_path / "*.zst", tmp_path / "*.bin", tmp_path / name]
        output = run(
            torchrun(network, ranks, *example, f"--tokenizer={tmp_path / 'words.json'}", *options),
            **ON_LOOPBACK,
        )
        return np.array(re.findall(r"step (\d+): loss ([\d.]+), (\d+) rows", output), float)

    annealing = ("--steps=10", "--anneal")
    many = np.r_[train(2, "many", "--steps=10"), train(3, "many", *annealing)]
    one = np.r_[train(1, "one", "--steps=10"), train(1, "one", *annealing)]
    assert many[:, 0].tolist() == list(range(20)) and many == pytest.approx(one, abs=0.01)
    assert (many[:10, 2].sum(), many[10:, 2].sum()) == pytest.approx((30, 90), abs=1)
    assert many[-1, 1] < 0.9 * many[0, 1]


def checkpointed(network, folder, ranks, *arguments, **variables):
    """Each rank's steps. Each run has a cache of its own, so its marks can only come from the checkpoint."""
    variables |= ON_LOOPBACK | {"SHARDLOADER_CACHE_DIR": str(folder / f"cache-{arguments[0]}")}
    run(torchrun(network, ranks, ROOT / "tests/checkpoint_ranks.py", folder, *arguments), **variables)
    return [json.loads((folder / arguments[0] / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.fixture
def unbroken(tmp_path):
    """The first 36 steps on one rank."""
    write_corpus(tmp_path / "web", [200] * 9)
    write_tokens(tmp_path / "books/a.bin", 20, 9000)
    loader = Loader(checkpoint_ranks.dataset(tmp_path), 16, shuffle=True, lanes=4, workers=0)
    return list(itertools.islice(loader, 3 * checkpoint_ranks.STEPS))


def test_a_distributed_checkpoint_of_four_ranks_resumes_on_two_and_on_eight_with_no_replay(
    network, tmp_path, unbroken
):
    runs = [(4, 0, "four"), (2, 12, "two", "four"), (8, 12, "eight", "four"), (1, 24, "one", "eight")]
    for ranks, first, *names in runs:
        for rank, steps in enumerate(checkpointed(network, tmp_path, ranks, *names)):
            assert steps == [batch["tokens"][rank::ranks].tolist() for batch in unbroken[first : first + 12]]


@pytest.mark.skipif(not TORCHTITAN.exists(), reason="needs torchtitan, which .ci/run installs")
def test_torchtitans_microbatches_go_on_at_another_number_of_ranks(network, tmp_path, unbroken):
    path, joined = os.pathsep.join(map(str, (ROOT, TORCHTITAN))), 0
    for ranks, first, *names in [(4, 0, "four"), (2, 12, "two", "four")]:
        for rank, steps in enumerate(
            checkpointed(network, tmp_path, ranks, *names, "--torchtitan", PYTHONPATH=path)
        ):
            for step, batch in zip(steps, unbroken[first:], strict=False):
                tokens, positions = batch["tokens"][rank::ranks], batch.positions[rank::ranks]
                assert step["input"] == tokens[:, :-1].ravel().tolist()
                assert step["labels"] == np.where(positions > 0, tokens, -100)[:, 1:].ravel().tolist()
                assert step["loss_token_counts"] == np.count_nonzero(positions[:, 1:])
                found, opens = np.reshape(step["positions"], (len(tokens), -1)), positions[:, :-1] == 0
                assert (found == 0).sum() == min(opens.sum(), 2 * len(tokens)) and opens[found == 0].all()
                assert ((np.diff(found) == 1) | (found[:, 1:] == 0)).all() and not found[:, 0].any()
                joined += opens.sum() > 2 * len(tokens)
    assert joined


def test_ranks_on_uneven_files_stay_in_step_through_collectives(mixed_folder, network, tmp_path):
    script = ROOT / "tests/collective_ranks.py"
    run(torchrun(network, 4, script, mixed_folder, tmp_path), **ON_LOOPBACK)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]

    assert sorted(i for rank in ranks for i in rank["found ranks"]) == list(range(1108))
    for policy, steps in {"pad": [74] * 3, "discard": [73] * 3, "roll_over": [73, 74, 74]}.items():
        assert [rank[policy] for rank in ranks[:3]] == [[[count, count] for count in steps]] * 3
    assert [rank["filtered"] for rank in ranks] == [[[11, 11]] * 3] * 4  # R03
    assert all(rank["budget"] == ranks[0]["budget"] for rank in ranks)  # R04
    assert all(promised == taken > 0 for promised, taken in ranks[0]["budget"])
    replicas = [rank["replica"] for rank in ranks]
    assert replicas[0] == replicas[1] and replicas[2] == replicas[3]
    assert sorted(i for replica in replicas[::2] for _, ids in replica for i in ids) == list(range(1108))
    assert all("disagree" in rank["own seeds"] for rank in ranks)


@needs("transformers")
@needs("lightning")
def test_the_drop_in_and_the_trainer_are_exact_on_two_ranks_under_each_framework(network, tmp_path):
    from tests.framework_ranks import under_trainer

    run(
        torchrun(network, 2, ROOT / "tests/framework_ranks.py", tmp_path),
        ACCELERATE_USE_CPU="true",
        **ON_LOOPBACK,
    )
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]

    for rank in (each["accelerate"] for each in ranks):
        assert [rank[str(count)] for count in (17, 21, 24)] == [
            [list(range(count)), [False, True, True]] for count in (17, 21, 24)
        ]
        assert rank["skipped"] == rank["whole"][1:]

    steps = [one + other for one, other in zip(*(rank["lightning"]["seen"] for rank in ranks), strict=True)]
    epochs = [[n for step in steps[start : start + 3] for n in step] for start in (0, 3)]
    assert list(map(sorted, epochs)) == [list(range(17))] * 2 and epochs[0] != epochs[1] and len(steps) == 6
    for rank, expected in zip(ranks, ([[0, 2, 4, 6], [8]], [[1, 3, 5, 7]]), strict=True):
        assert rank["lightning"]["predicted"] == [[batch, batch] for batch in expected]
    assert np.sum([rank["disagreeing"] for rank in ranks], axis=0).tolist() == [0, 1, 1, 1, 0]

    for name, alone in under_trainer(tmp_path).items():
        for found in (rank["trainer"][name] for rank in ranks):
            assert (found["labels"], found["loss"]) == (alone["labels"], pytest.approx(alone["loss"], 1e-4))
            np.testing.assert_allclose(found["weights"], alone["weights"], atol=1e-5)


@needs("transformers")
def test_a_chat_model_is_tuned_on_two_ranks_and_resumed_on_one(network, tmp_path):
    from tests.tiny_models import save_chat_model

    save_chat_model(tmp_path / "model")
    turns = (("user", "what is {0} plus one"), ("assistant", "it is {1}"))
    chats = [[{"role": role, "content": text.format(n, n + 1)} for role, text in turns] for n in range(41)]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
    example = [ROOT / "examples/chat_fine_tuning.py", tmp_path / "chats.jsonl", f"--model={tmp_path}/model"]
    example += [f"--folder={tmp_path}/tuned", "--length=48", "--rate=0.02"]
    outputs = [
        run(torchrun(network, ranks, *example, f"--epochs={epochs}"), **ON_LOOPBACK)
        for ranks, epochs in ((2, 2), (1, 5))
    ]
    (before, first), (resumed, second) = (
        map(float, re.search(r"loss (\S+) -> (\S+)", each).groups()) for each in outputs
    )
    assert max(first, second) < 0.8 * before and resumed == pytest.approx(first, abs=0.01)
    # 37 chats of 12 tokens make 10 rows, and so an epoch has 3 steps on two ranks and 5 on one.
    assert [int(re.search(r"(\d+) batches", each)[1]) for each in outputs] == [2 * 3, 3 * 5]


@pytest.mark.parametrize("name", ["detection", "speech"])
def test_a_model_learns_from_coco_or_a_nemo_manifest(name, network, tmp_path):
    data = (
        [write_speech(tmp_path, 64)]
        if name == "speech"
        else [write_coco(tmp_path / "coco.json", tmp_path, 64), tmp_path, "--side=64"]
    )
    output = run([*network, sys.executable, ROOT / f"examples/{name}.py", *data, "--epochs=12"])
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 2
