"""Makes the tree of `Dataset(files)` from its arguments."""

import numbers
from collections.abc import Iterable
from typing import Any

from loader.datasets.fields import Wanted
from loader.datasets.listing import Pattern, find_files
from loader.datasets.media_folders import MEDIA_FORMATS, media_tree, warn_of_metadata
from loader.datasets.protobuf import message_type
from workers import ops
from workers.common.errors import ConfigError
from workers.common.limits import Limits
from workers.formats import check_takes_payloads, is_of_folders, parse_format
from workers.formats.csv.container import CSV
from workers.ops.base import Op
from workers.ops.partitions import partition_fields, partition_of
from workers.protocol.catalog import Opening
from workers.schema.schema import Selection


def files_tree(
    files: Pattern | Iterable[Pattern],
    wanted: Wanted,
    *,
    format: str | None,
    filesystem: Any,
    message: Any,
    descriptors: Any,
    csv_options: str,
    default: Any,
    skips_bad_files: bool,
) -> Op:
    if not isinstance(default, numbers.Real | str | None):
        raise ConfigError(f"default is {default!r:.80}. Give one number, or text.")
    container, payload = parse_format(None if format in MEDIA_FORMATS else format, MEDIA_FORMATS)
    is_own = message is not None or descriptors is not None
    if is_own and payload:
        raise ConfigError(
            f"format is {format!r}, but message= says what the records hold. Give {container!r}."
        )
    if csv_options and container not in (None, CSV.name):
        raise ConfigError(
            f"format is {format!r}, but separator, header and encoding are for CSV. Leave them out."
        )
    container = CSV.name if csv_options else container
    selection = Selection(message_type(message, descriptors) if is_own else payload, wanted.stored)
    options: dict[str, Any] = {
        "default": getattr(default, "item", lambda: default)(),
        "skips_bad_files": skips_bad_files,
    }
    if format in MEDIA_FORMATS:
        opening = Opening(container, Limits.from_environment(), csv_options)
        return wanted.above(
            media_tree(files, filesystem, format, opening=opening, selection=selection, **options)
        )
    paths, container, depth = find_files(files, filesystem, container)
    if is_own and container:
        check_takes_payloads(container)
    opening = Opening(container, Limits.from_environment(), csv_options)
    options |= {"paths": paths, "opening": opening, "selection": selection}
    if is_of_folders(container):
        if format is None:
            warn_of_metadata(paths[0])
        return wanted.above(ops.Files(**options))
    partitioned = [path for path in paths if "=" in path]
    defaults = tuple(dict.fromkeys(key for path in partitioned for key in partition_of(path, depth)))
    known = partition_fields(paths) if partitioned else {}
    if known.keys() & ({each.source for each in wanted.stored.values()} if wanted.stored else set(defaults)):
        return wanted.above(ops.PartitionedFiles(known=known, defaults=defaults, **options))
    return wanted.above(ops.Files(**options))
