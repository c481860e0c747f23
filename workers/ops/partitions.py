"""Refuses a field whose values are only in the names of folders, such as `year=2024/`."""

from collections.abc import Callable, Mapping
from urllib.parse import unquote

from workers.common.errors import ConfigError
from workers.io.folders import key_of
from workers.protocol.catalog import FileSummary
from workers.schema.field import Field
from workers.schema.infer import golden_places

_MOST_CHECKED = 16  # partitions, since each costs a sample

Describe = Callable[[tuple[FileSummary, ...], Field], object]


def check_not_partitions(
    files: tuple[FileSummary, ...], fields: Mapping[str, Field], describe: Describe
) -> None:
    """Its default would otherwise stand in for every value. Some writers store it in the files as well.

    `describe` infers one field from some files, and so raises if their records lack it.
    """
    partitioned: dict[str, dict[str, list[FileSummary]]] = {}  # by key, then by value
    for file in files:
        if file.count and "=" in file.path:
            for key, _, value in {step.partition("=") for step in _steps(file) if "=" in step}:
                partitioned.setdefault(unquote(key), {}).setdefault(value, []).append(file)
    for name, field in fields.items():
        partitions = list(partitioned.get(str(field.source), {}).values())
        for number in golden_places(len(partitions), _MOST_CHECKED):
            try:
                describe(tuple(under := partitions[number]), Field(field.source, dtype=field.dtype))
            except ConfigError as error:
                if f"no field {field.source!r}" not in str(error):
                    continue
                raise ConfigError(
                    f"Field {name!r}: {field.source!r} is a partition column, whose values are in the names "
                    f"of folders, as in {under[0].path}, and those aren't read. Leave it out of fields. To "
                    "have it, make a Dataset of each partition, add its value with map, and concat them."
                ) from None


def _steps(file: FileSummary) -> list[str]:
    return key_of(file.path).split("/")[:-1]
