"""Refuses a field whose values are only in the names of folders, such as `year=2024/`."""

from collections.abc import Callable, Mapping
from urllib.parse import unquote

from workers.common.errors import ConfigError
from workers.io.folders import key_of
from workers.protocol.catalog import FileSummary
from workers.schema.field import Field

Describe = Callable[[tuple[FileSummary, ...], Field], object]


def check_not_partitions(
    files: tuple[FileSummary, ...], fields: Mapping[str, Field], describe: Describe
) -> None:
    """Its default would otherwise stand in for every value. Some writers store it in the files as well.

    `describe` infers one field from some files, and so raises if their records lack it.
    """
    partitioned: dict[str, list[FileSummary]] = {}
    for file in files:
        if file.count and "=" in file.path:
            for key in {unquote(step.partition("=")[0]) for step in _steps(file) if "=" in step}:
                partitioned.setdefault(key, []).append(file)
    for name, field in fields.items():
        if under := partitioned.get(str(field.source)):
            try:
                describe(tuple(under), Field(field.source, dtype=field.dtype))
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
