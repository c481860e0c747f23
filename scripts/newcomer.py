"""A new user's first hour, run by scripts/check-install in an empty folder with the installed package."""

import importlib.metadata
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow.json
import pyarrow.parquet

import loader

CHECKOUT = Path(__file__).resolve().parents[1]
IMAGES, TEXTS = 300, 1000

SERVICE = """
name: newcomer
workers: 2
loaders:
  train: {dataset: {files: texts.jsonl}, batch_size: 20, shuffle: true, prefetch: 16KiB}
"""

WITH_OTHER_FRAMEWORKS = """
import numpy as np, onnx.numpy_helper, tensorflow as tf, loader

example = tf.train.Example()
example.features.feature["n"].int64_list.value.append(7)
with tf.io.TFRecordWriter("theirs.tfrecord") as writer:
    writer.write(example.SerializeToString())
onnx.save_tensor(onnx.numpy_helper.from_array(np.arange(3)), "theirs.pb")
both = loader.Dataset.zip(loader.Dataset("theirs.tfrecord"), loader.Dataset("theirs.pb"))
(batch,) = loader.Loader(both, 1)
loader.TensorProto.from_numpy(batch["tensor"]).write("ours.pb")
ours = tf.train.Example.FromString(next(iter(tf.data.TFRecordDataset("pixels.tfrecord"))).numpy())
print(batch["n"], onnx.numpy_helper.to_array(onnx.load_tensor("ours.pb")), sorted(ours.features.feature))
"""


def expect(text: str, *command: str, status: int = 0) -> str:
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    if result.returncode != status or text not in result.stdout + result.stderr:
        sys.exit(
            f"{command} gave {result.returncode}, and {text!r} was expected:\n{result.stdout}{result.stderr}"
        )
    return result.stdout


def require(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"It is not so that {claim}.")


def see_what_is_installed() -> None:
    require(Path(loader.__file__).is_relative_to(sys.prefix), "the installed package is the one in use")
    files = {str(path) for path in importlib.metadata.files("shardloader") or ()}
    typed = {"loader/py.typed", "workers/py.typed", "_shardloader_native-stubs/__init__.pyi"}
    require(typed <= files, "its types are installed")
    tops = {name.split("/")[0] for name in files if not name.startswith(("..", "_", "shardloader-"))}
    require(tops == {"loader", "workers"}, f"it installs two packages, and not {tops}")
    expect(loader.__version__, "loader", "--version")


def run_the_demo() -> None:
    expect("The loss fell", "loader", "demo")


def read_files_of_ones_own() -> None:
    random = np.random.default_rng(0)
    for number in range(IMAGES):
        (folder := Path("photos", f"class-{number % 3}")).mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(random.integers(0, 256, (40, 60, 3), np.uint8)).save(folder / f"{number}.jpg")
    lines = (json.dumps({"id": n, "tokens": [n] * (n % 9)}) + "\n" for n in range(TEXTS))
    Path("texts.jsonl").write_text("".join(lines))
    pyarrow.parquet.write_table(pyarrow.json.read_json("texts.jsonl"), "texts.parquet", row_group_size=300)
    with loader.Writer("pixels.tfrecord") as writer:
        writer.write_all({"image": random.bytes(64), "label": n % 10} for n in range(TEXTS))
    expect("1,000 records", "loader", "inspect", "texts.jsonl")
    expect("OK: every record", "loader", "run", "texts.jsonl", "--trainers=2", "--epochs=3", "--shuffle")
    expect("OK: 1,000 records", "loader", "verify", "texts.parquet", "--workers=0")
    expect("Wrote step 0", "loader", "preview", "photos")
    expect("Wrote 300 records", "loader", "pack", "photos", "data")


def run_the_readmes_example() -> None:
    for number, shard in enumerate(list(Path("data").iterdir())):
        shard.rename(f"data/train-{number}.tfrecord")
    _, example = re.findall(r"```python\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)
    Path("train.py").write_text(f"def step(images, labels):\n    print(images.shape)\n\n\n{example}")
    expect("(256, 224, 224, 3)", "python", "train.py")


def be_told_of_a_hidden_package() -> None:
    for name, command in (("workers", ["python", "train.py"]), ("loader", ["loader", "--version"])):
        Path(f"{name}.py").touch()
        expect(f"{name}.py hides Shardloader's own", "env", "PYTHONPATH=.", *command, status=1)
        Path(f"{name}.py").unlink()


def train_on_two_ranks() -> None:
    launcher = ["torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    example = [str(CHECKOUT / "examples/torch_ddp.py"), "pixels.tfrecord", "--checkpoint=checkpoint.pt"]
    command = ["env", "GLOO_SOCKET_IFNAME=lo", *launcher, "--local-addr=127.0.0.1", *example]
    expect("epoch 0 step 20", *command, "--epochs=1")
    require(expect("epoch 1 step 20", *command, "--epochs=2").startswith("epoch 1 step 0"), "it resumes")


def work_beside_tensorflow_and_onnx() -> None:
    for first in ("import loader; loader.TensorProto()", ""):
        expect("[7] [[0 1 2]] ['image', 'label']", "python", "-c", first + WITH_OTHER_FRAMEWORKS)


def lose_a_services_worker_and_resume() -> None:
    def tokens(batches: loader.Loader, count: int | None = None) -> list[object]:
        return [batch["tokens"].tolist() for batch in itertools.islice(batches, count)]

    expected = tokens(loader.Loader(loader.Dataset("texts.jsonl"), 20, shuffle=True, workers=0))
    Path("service.yaml").write_text(SERVICE)
    with subprocess.Popen(["loader", "serve", "service.yaml"], stdout=subprocess.PIPE, text=True) as server:
        try:
            require(any("Ctrl-C" in line for line in server.stdout or ()), "the service starts")
            victim = json.loads(expect("running", "loader", "status", "newcomer", "--json"))["workers"][0]
            with loader.connect("newcomer", "train") as train:
                seen: list[object] = []
                for batch in itertools.islice(train, 30):
                    seen.append(batch["tokens"].tolist())
                    if batch.step == 5:
                        os.kill(victim["pid"], signal.SIGKILL)
                checkpoint = json.dumps(train.state_dict())
            with loader.connect("newcomer", "train") as train:
                train.load_state_dict(json.loads(checkpoint))
                require(seen + tokens(train) == expected, "the batches are those of an unbroken run")
            expect("has stopped", "loader", "stop", "newcomer")
            require(server.wait(30) == 0, "the service ends")
        finally:
            server.kill()


def main() -> None:
    steps = [see_what_is_installed, run_the_demo, read_files_of_ones_own, run_the_readmes_example]
    steps += [be_told_of_a_hidden_package]
    steps += [train_on_two_ranks] if find_spec("torch") else []
    steps += [work_beside_tensorflow_and_onnx] if find_spec("tensorflow") else []
    for step in [*steps, lose_a_services_worker_and_resume]:
        started = time.monotonic()
        step()
        print(f"{step.__name__.replace('_', ' ')}: {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
