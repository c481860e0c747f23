"""All that users' programs may depend on, as text. `python -m tests.surface` writes it to fixtures/."""

import dataclasses
import inspect
import re
import tempfile
from pathlib import Path

import typer

import loader
from loader import ConfigError, Dataset, Loader
from loader.cli import app
from loader.serving.config import read_service
from workers.codecs.images.image import IMAGE_OPS
from workers.common import limits
from workers.decoders import PAYLOADS
from workers.formats import CONTAINERS

# How the ops work with the decoder. The manual doesn't offer them.
_INTERNAL = {"plan", "fixed_size", "is_random", "edits_pixels", "warps", "erase", "check_for_bytes"}
_PROTOCOLS = ("len", "iter", "next", "getitem", "setitem", "delitem", "enter", "array", "dlpack")

# A config with a wrong key in each of its sections.
_SECTIONS = {
    "loader": "wrong: 1",
    "dataset": "batch_size: 1\ndataset: {wrong: 1}",
    "mix": "batch_size: 1\ndataset: {mix: {wrong: 1}}",
    "tokens": "batch_size: 1\ndataset: {tokens: {wrong: 1}}",
    "pack": "batch_size: 1\ndataset: {files: x, pack: {wrong: 1}}",
    "field": "batch_size: 1\ndataset: {files: x, fields: {a: {wrong: 1}}}",
    "image": "batch_size: 1\ndataset: {files: x, fields: {a: {ops: [], wrong: 1}}}",
    "audio": "batch_size: 1\ndataset: {files: x, fields: {a: {mono: true, wrong: 1}}}",
    "video": "batch_size: 1\ndataset: {files: x, fields: {a: {frames: 1, wrong: 1}}}",
    "boxes": "batch_size: 1\ndataset: {files: x, fields: {a: {format: xyxy, wrong: 1}}}",
    "ops": "batch_size: 1\ndataset: {files: x, fields: {a: {ops: [wrong]}}}",
    "batching": "batch_size: 1\ndataset: {files: x}\nbatching: wrong",
    "service": "wrong: 1",
    "service workers": "name: a\nworkers: {wrong: 1}",
}


def public():
    return {name: getattr(loader, name) for name in loader.__all__ if name != "__version__"}


def with_frameworks():
    """The names that need PyTorch and transformers."""
    from loader import huggingface

    return {"DataLoader": loader.DataLoader, "huggingface.TrainerMixin": huggingface.TrainerMixin}


def members(owner):
    """Those that we wrote, by name."""
    ours = [base for base in reversed(owner.__mro__) if base.__module__.startswith(("loader", "workers"))]
    found = {name: member for base in ours for name, member in vars(base).items()}
    return {
        name: getattr(member, "__func__", member)
        for name, member in sorted(found.items())
        if (not name.startswith("_") or (name.startswith("__") and name.strip("_") in _PROTOCOLS))
        and not (owner in IMAGE_OPS.values() and name in _INTERNAL)
    }


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def python_lines(names):
    for name, value in names.items():
        if not inspect.isclass(value):
            yield name + signature(value)
        elif issubclass(value, Exception):
            yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
        else:
            yield name + ("" if value is loader.Batch else signature(value))
            found = members(value)
            if dataclasses.is_dataclass(value):
                found |= {each.name: None for each in dataclasses.fields(value) if each.name[0] != "_"}
            for member, each in sorted(found.items()):
                yield f"{name}.{member}{signature(each) if inspect.isfunction(each) else ''}"


def command_lines():
    group = typer.main.get_command(app)
    for name, command in {"": group, **group.commands}.items():
        for each in command.params:
            words = "/".join([*each.opts, *each.secondary_opts])
            yield " ".join(f"loader {name} {words} = {'required' if each.required else each.default}".split())


def config_lines():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "x").touch()
        for section, text in _SECTIONS.items():
            (path := Path(folder, "config.yaml")).write_text(text)
            try:
                (read_service if "service" in section else Loader.from_config)(path)
            except ConfigError as error:
                keys = re.findall(r"'(\w+)'", str(error).partition("Choose from:")[2])
                yield f"config {section}: {', '.join(keys)}"


def lines():
    yield from python_lines(public())
    yield f"DataError has {', '.join(vars(loader.DataError('')))}"
    yield f"stats has {', '.join(sorted(Loader(Dataset.from_arrays([1]), 1).stats()))}"
    yield from command_lines()
    yield from config_lines()
    yield f"containers: {', '.join(sorted(CONTAINERS))}"
    yield f"payloads: {', '.join(sorted(PAYLOADS))}"
    yield f"limits: {', '.join(each.name for each in dataclasses.fields(limits.Limits))}"


if __name__ == "__main__":
    for name, found in (("surface", lines()), ("surface-frameworks", python_lines(with_frameworks()))):
        (Path(__file__).parent / f"fixtures/{name}.txt").write_text("".join(f"{line}\n" for line in found))
