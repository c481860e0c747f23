"""Makes a loader from a YAML file whose keys are the constructors' arguments."""

import functools
import glob
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic

from loader.batching import Buckets, Packed, TokenBudget
from loader.dataset import Dataset
from loader.yaml_text import Document, Place, Unquoted
from workers.errors import ConfigError, suggest
from workers.fields import Field
from workers.images.image import Image
from workers.images.ops import OPS

Built = TypeVar("Built")

_BATCHINGS = {each.__name__: each for each in (Buckets, TokenBudget, Packed)}

# How to read the text of the keys whose annotations admit more than YAML can say, or that nest.
_TEXT_TYPES: dict[str, Any] = {
    "dataset": dict[str, Any],
    "files": list[str] | str,
    "fields": dict[str, Any] | list[str] | str | None,
    "message": str | None,
    "descriptors": str | None,
    "dtype": str | None,
    "shape": list[int | None] | int | None,
    "pad": Any,
    "pad_side": str,
    "pad_to": dict[int, list[int] | int] | list[int] | int | None,
    "pad_multiple": dict[int, int] | int | None,
    "max_length": dict[int, int] | int | None,
    "truncate": Annotated[bool | str, pydantic.Field(union_mode="left_to_right")],
    "batching": Any,
    "datasets": list[Any],
    "weights": list[float] | None,
    "until": str,
    "method": str,
    "boundaries": list[int] | int | None,
    "companions": list[str] | str | None,
    "ops": Any,
    "mode": str | None,
    "layout": str,
    "interpolation": str,
    "last_batch": str,
    "output": str,
    "on_error": str,
    "transport": str,
}


def build(
    make_loader: Callable[..., Built], path: str | os.PathLike[str], overrides: Mapping[str, Any]
) -> Built:
    document = Document(Path(path))
    if isinstance(document.content, dict) and "loaders" in document.content:
        raise document.error(
            (), "is a service's config. Start it with `loader serve`, and get its loaders by loader.connect."
        )
    options = loader_options(document, (), document.content, make_loader, overrides)
    return construct(document, (), make_loader, options, overrides)


def read_dataset(path: str | os.PathLike[str]) -> Dataset:
    """The dataset of a loader's config, whose other keys are passed over."""
    document = Document(Path(path))
    if not isinstance(document.content, dict) or "dataset" not in document.content:
        raise document.error((), "The config has no 'dataset'. Add it.")
    return _dataset(document, ("dataset",), document.content["dataset"])


def loader_options(
    document: Document, place: Place, content: Any, make_loader: Callable[..., Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    options = arguments(document, place, content, make_loader, given)
    if "dataset" not in given:
        options["dataset"] = _dataset(document, (*place, "dataset"), options["dataset"])
    if options.get("batching") is not None:
        options["batching"] = _one_of(
            document, (*place, "batching"), options["batching"], "batching", _BATCHINGS
        )
    return options


def _dataset(document: Document, place: Place, content: Any) -> Dataset:
    if isinstance(content, dict) and "zip" in content:
        return _zipped(document, place, content)
    if isinstance(content, dict) and content.keys() & {"concat", "mix"}:
        return _blended(document, place, content)
    folder = document.path.absolute().parent
    options = arguments(document, place, content, Dataset, {})
    if options.get("filesystem") is not None:
        raise document.error((*place, "filesystem"), "filesystem can be given only in Python. Use URLs here.")
    files = options["files"]
    options["files"] = [beside(folder, pattern) for pattern in ([files] if isinstance(files, str) else files)]
    if options.get("descriptors"):
        options["descriptors"] = folder / os.path.expanduser(options["descriptors"])
    if isinstance(fields := options.get("fields"), dict):
        options["fields"] = {
            name: _field(document, (*place, "fields", name), fields[name]) for name in fields
        }
    return construct(document, place, Dataset, options, {})


def _zipped(document: Document, place: Place, content: dict[str, Any]) -> Dataset:
    members, place = content["zip"], (*place, "zip")
    if len(content) > 1 or not isinstance(members, dict | list) or not members:
        raise document.error(place, "zip stands alone, and has a list of datasets or a name for each.")
    if isinstance(members, list):
        return Dataset.zip(
            *(_dataset(document, (*place, number), each) for number, each in enumerate(members))
        )
    return Dataset.zip(**{name: _dataset(document, (*place, name), each) for name, each in members.items()})


def _blended(document: Document, place: Place, content: dict[str, Any]) -> Dataset:
    kind = "mix" if "mix" in content else "concat"
    given, place = content[kind], (*place, kind)
    if len(content) > 1 or not isinstance(given, dict | list if kind == "mix" else list):
        keys = " under `datasets`, beside their `weights`" * (kind == "mix")
        raise document.error(place, f"{kind} stands alone, and has a list of datasets{keys}.")
    is_bare = isinstance(given, list)
    options = {"datasets": given} if is_bare else arguments(document, place, given, Dataset.mix, {})
    listed = place if is_bare else (*place, "datasets")
    options["datasets"] = [
        _dataset(document, (*listed, n), each) for n, each in enumerate(options["datasets"])
    ]
    make: Callable[..., Dataset] = (
        Dataset.mix if kind == "mix" else lambda datasets: Dataset.concat(*datasets)
    )
    return construct(document, place, make, options, {})


def beside(folder: Path, pattern: str) -> str:
    """Relative paths start at the config's folder, so that it works from anywhere."""
    if "://" in pattern or not pattern:
        return pattern
    pattern = os.path.expanduser(pattern)
    joined = os.path.join(folder, pattern)
    is_glob = glob.escape(pattern) != pattern and not os.path.exists(joined)
    return os.path.join(glob.escape(str(folder)), pattern) if is_glob else joined


def _field(document: Document, place: Place, content: Any) -> Field | Image:
    if isinstance(content, dict) and content.keys() & {"ops", "mode", "layout", "like"}:
        return _image(document, place, content)
    if content is None or isinstance(content, str):
        return Field(None if content is None else str(content))
    options = arguments(document, place, content, Field, {})
    for key in options.keys() & {"default", "pad"}:
        options[key] = _value(options[key], options.get("dtype"))
    return construct(document, place, Field, options, {})


def _image(document: Document, place: Place, content: dict[str, Any]) -> Image:
    options, listed = dict(content), content.get("ops") or []
    source = options.pop("source", None)
    if isinstance(source, dict):
        source = _field(document, (*place, "source"), source)
    if not isinstance(listed, list):
        raise document.error((*place, "ops"), "ops must be a list, as in [{Resize: 256}, RandomFlip].")
    ops = [_one_of(document, (*place, "ops", number), each, "op", OPS) for number, each in enumerate(listed)]
    options = arguments(document, place, options | {"ops": None}, Image, {"ops": None})
    del options["ops"]
    return construct(document, place, functools.partial(Image, source, *ops), options, {})


def _one_of(document: Document, place: Place, content: Any, kind: str, classes: Mapping[str, Any]) -> Any:
    """A name; or that, with the first argument or a dict of them."""
    name, given = (
        next(iter(content.items())) if isinstance(content, dict) and len(content) == 1 else (content, None)
    )
    if not isinstance(name, str) or name not in classes:
        raise document.error(place, f"there is no {kind} {name!r}. {suggest(name, classes)}")
    if not isinstance(given, dict):
        given = {} if given is None else {next(iter(inspect.signature(classes[name]).parameters)): given}
    return construct(
        document, place, classes[name], arguments(document, (*place, name), given, classes[name], {}), {}
    )


def _value(content: Any, dtype: str | None) -> Any:
    """A number if the dtype is numeric or, without one, if it is written as a number."""
    if isinstance(content, list):
        return [_value(item, dtype) for item in content]
    if isinstance(content, str if dtype else Unquoted) and dtype not in ("str", "bytes"):
        if content.lower() in ("true", "false"):
            return content.lower() == "true"
        for number_type in (int, float):
            try:
                return number_type(content.lower().replace(".inf", "inf").replace(".nan", "nan"))
            except ValueError:
                continue
    return str(content) if isinstance(content, str) else content


def arguments(
    document: Document, place: Place, content: Any, constructor: Callable[..., Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """A section's values, typed as the constructor's arguments. `given` are supplied elsewhere."""
    parameters = inspect.signature(constructor).parameters
    section = f"{place[-1]!r}" if place else "The config"
    if not isinstance(content, dict):
        raise document.error(place, f"{section} must have `key: value` lines. Keys: {', '.join(parameters)}.")
    options = {}
    for key, text in content.items():
        if key not in parameters:
            raise document.error((*place, key), f"there is no key {key!r} here. {suggest(key, parameters)}")
        try:
            options[key] = pydantic.TypeAdapter(
                _TEXT_TYPES.get(key, parameters[key].annotation)
            ).validate_python(text)
        except pydantic.ValidationError as error:
            found = "empty" if text is None else repr(text)[:200]
            raise document.error((*place, key), f"{key} is {found}. {error.errors()[0]['msg']}.") from None
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in options and key not in given:
            raise document.error(place, f"{section} has no {key!r}. Add it.")
    return options


def construct(
    document: Document,
    place: Place,
    constructor: Callable[..., Built],
    options: Mapping[str, Any],
    overrides: Mapping[str, Any],
) -> Built:
    try:
        return constructor(**{**options, **overrides})
    except ConfigError as error:
        key = str(error).partition(" ")[0]  # a message about one option begins with its name
        if key in overrides:
            raise
        raise document.error((*place, key), str(error)) from None
