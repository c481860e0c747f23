"""Makes a dataset from its section of a config."""

import functools
import glob
import os
from pathlib import Path
from typing import Any

from loader.config.keys import arguments, construct, one_of
from loader.config.yaml_text import Place, Unquoted, read_yaml
from loader.dataset import Dataset
from workers.codecs import CODECS
from workers.codecs.file import File
from workers.schema.field import Field


def read_dataset(path: str | os.PathLike[str]) -> Dataset:
    """The dataset of a loader's config, whose other keys are passed over."""
    top, content = read_yaml(path)
    if not isinstance(content, dict) or "dataset" not in content:
        raise top.error("The config has no 'dataset'. Add it.")
    return dataset_of(top / "dataset", content["dataset"])


def dataset_of(place: Place, content: Any) -> Dataset:
    for key, change in (
        ("pack", _packed),
        ("decode", _decoded),
        ("stream", _streamed),
    ):  # the last comes first
        if isinstance(content, dict) and key in content:
            data = dataset_of(place, {name: each for name, each in content.items() if name != key})
            return change(place / key, content[key], data)
    if isinstance(content, dict) and "tokens" in content:
        return _tokens(place, content)
    if isinstance(content, dict) and "zip" in content:
        return _zipped(place, content)
    if isinstance(content, dict) and content.keys() & {"concat", "mix"}:
        return _concat_or_mix(place, content)
    if isinstance(content, dict) and "from_files" in content:
        return _whole_files(place, content)
    folder = place.path.absolute().parent
    options = arguments(place, content, Dataset)
    for key in options.keys() & {"default", "header"}:
        options[key] = (
            list(map(str, content[key]))
            if key == "header" and isinstance(content[key], list)
            else _value(content[key], None)
        )
    options = _without_filesystem(place, options)
    if options.get("descriptors"):
        options["descriptors"] = folder / os.path.expanduser(options["descriptors"])
    if isinstance(fields := options.get("fields"), dict):
        options["fields"] = {name: _field(place / "fields" / name, fields[name]) for name in fields}
    return construct(place, Dataset, options)


def _whole_files(place: Place, content: dict[str, Any]) -> Dataset:
    files, place = content["from_files"], place / "from_files"
    if len(content) > 1 or not all(
        isinstance(each, str) for each in (files if isinstance(files, list) else [files])
    ):
        raise place.error("from_files stands alone or beside decode, and has a pattern or a list of them.")
    return construct(place, Dataset.from_files, {"files": _patterns(place.path.absolute().parent, files)})


def _patterns(folder: Path, files: str | list[str]) -> list[str]:
    return [beside(folder, str(pattern)) for pattern in ([files] if isinstance(files, str) else files)]


def _tokens(place: Place, content: dict[str, Any]) -> Dataset:
    given, place = content["tokens"], place / "tokens"
    if len(content) > 1:
        raise place.error("tokens has its own files and options, as in tokens: {files: a.bin, length: 4097}.")
    options = _without_filesystem(place, arguments(place, given, Dataset.tokens))
    return construct(place, Dataset.tokens, options)


def _without_filesystem(place: Place, options: dict[str, Any]) -> dict[str, Any]:
    if options.get("filesystem") is not None:
        raise (place / "filesystem").error("filesystem can be given only in Python. Use URLs here.")
    return options | {"files": _patterns(place.path.absolute().parent, options["files"])}


def _streamed(place: Place, content: Any, data: Dataset) -> Dataset:
    if isinstance(content, dict):
        return construct(place, data.stream, arguments(place, content, data.stream))
    if not isinstance(is_stream := _value(content, None), bool):
        raise place.error(
            f"stream is {content!r}. Give true, false or its options, as in {{block_size: 1MiB}}."
        )
    return construct(place, data.stream, {}) if is_stream else data


def _packed(place: Place, content: Any, data: Dataset) -> Dataset:
    return construct(place, data.pack, arguments(place, content, data.pack))


def _decoded(place: Place, fields: Any, data: Dataset) -> Dataset:
    if not isinstance(fields, dict):
        raise place.error("decode has a name for each field, as in image: {source: {column: path}, ops: []}.")
    decoded = {str(name): _field(place / name, each) for name, each in fields.items()}
    for name in [name for name, each in decoded.items() if isinstance(each, Field)]:
        advice = "For an image, add `ops: []`, and for sound, `mono: true`."
        raise (place / name).error(f"{name} says nothing to decode. {advice}")
    return construct(place, data.decode, decoded)


def _zipped(place: Place, content: dict[str, Any]) -> Dataset:
    members, place = content["zip"], place / "zip"
    if len(content) > 1 or not isinstance(members, dict | list) or not members:
        raise place.error("zip stands alone, and has a list of datasets or a name for each.")
    if isinstance(members, list):
        return Dataset.zip(*_listed(place, members))
    return Dataset.zip(**_named(place, members))


def _concat_or_mix(place: Place, content: dict[str, Any]) -> Dataset:
    kind = "mix" if "mix" in content else "concat"
    given, place = content[kind], place / kind
    if len(content) > 1 or not isinstance(given, dict | list if kind == "mix" else list):
        keys = " under `datasets`, beside their `weights`" * (kind == "mix")
        raise place.error(f"{kind} stands alone, and has a list of datasets{keys}.")
    if isinstance(given, list):
        options = {"datasets": _listed(place, given)}
    else:
        options = arguments(place, given, Dataset.mix)
        members, within = options["datasets"], place / "datasets"
        options["datasets"] = (
            _listed(within, members) if isinstance(members, list) else _named(within, members)
        )
    make = Dataset.mix if kind == "mix" else lambda datasets: Dataset.concat(*datasets)
    return construct(place, make, options)


def _listed(place: Place, contents: list[Any]) -> list[Dataset]:
    return [dataset_of(place / number, each) for number, each in enumerate(contents)]


def _named(place: Place, contents: dict[str, Any]) -> dict[str, Dataset]:
    return {str(name): dataset_of(place / name, each) for name, each in contents.items()}


def beside(folder: Path, pattern: str) -> str:
    """Relative paths start at the config's folder, so that it works from anywhere."""
    if "://" in pattern or not pattern:
        return pattern
    pattern = os.path.expanduser(pattern)
    joined = os.path.join(folder, pattern)
    is_glob = glob.escape(pattern) != pattern and not os.path.exists(joined)
    return os.path.join(glob.escape(str(folder)), pattern) if is_glob else joined


def _field(place: Place, content: Any) -> Any:
    # With only `like` it would be a mask, which is never what that name means.
    if isinstance(content, dict) and content.keys() - {"source"} == {"like"} and place.keys[-1] == "boxes":
        content = content | {"format": "xyxy"}
    for kind, codec in CODECS.items():
        if isinstance(content, dict) and content.keys() & codec.config_keys:
            return _declaration(place, content, kind)
    if isinstance(content, dict) and "column" in content:
        return _file(place, content)
    if content is None or isinstance(content, str):
        return Field(None if content is None else str(content))
    options = arguments(place, content, Field)
    if isinstance(source := options.get("source"), str | list):
        options["source"] = (
            str(source) if isinstance(source, str) else [_value(each, "str") for each in source]
        )
    for key in options.keys() & {"default", "pad"}:
        options[key] = _value(options[key], options.get("dtype"))
    return construct(place, Field, options)


def _file(place: Place, content: dict[str, Any]) -> File:
    def located(path: str) -> str:
        return path if "://" in path else os.path.join(place.path.absolute().parent, os.path.expanduser(path))

    options = arguments(place, content, File)
    if options.get("root") is not None:
        options["root"] = located(options["root"])
    allowed = options.get("allow", [])
    options["allow"] = [located(each) for each in ([allowed] if isinstance(allowed, str) else allowed)]
    for key in options.keys() & {"offset", "length"}:
        options[key] = _value(content[key], None)
    return construct(place, File, options)


def _declaration(place: Place, content: dict[str, Any], kind: type) -> Any:
    options = dict(content)
    listed = options.pop("ops", None) or []
    source = options.pop("source", None)
    if isinstance(source, dict):
        source = _field(place / "source", source)
    elif isinstance(source, str):
        source = str(source)
    if listed and not CODECS[kind].ops:
        raise (place / "ops").error(f"{kind.__name__} takes no ops. Leave them out.")
    if not isinstance(listed, list):
        raise (place / "ops").error("ops must be a list, as in [{Resize: 256}, RandomFlip].")
    ops = [one_of(place / "ops" / number, each, "op", CODECS[kind].ops) for number, each in enumerate(listed)]
    options = arguments(place, options, kind, given={"ops"})
    for key in options.keys() & {"offset", "duration"}:
        options[key] = _value(options[key], None)
    return construct(place, functools.partial(kind, source, *ops), options)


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
