"""Makes the tree of `Dataset(files)` from its arguments."""

import numbers
from collections.abc import Iterable
from typing import Any

from loader.datasets.fields import Wanted
from loader.datasets.listing import Pattern, find_files
from loader.datasets.manifests import manifest_named
from loader.datasets.media_folders import MEDIA_FORMATS, media_tree, warn_of_metadata
from loader.datasets.protobuf import message_type
from workers import ops
from workers.common.errors import ConfigError
from workers.common.limits import Limits
from workers.formats import check_takes_payloads, is_of_folders, parse_format
from workers.formats.csv.container import CSV
from workers.indexing.catalogs import catalog_of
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
    limits, catalog = Limits.from_environment(), None
    if listed := manifest_named(files, filesystem, limits):
        is_other_format = container and listed.container and container != listed.container
        if is_other_format or csv_options not in ("", listed.options):
            raise ConfigError(
                "The manifest has another format, separator, header or encoding. Leave those out."
            )
        opening = Opening(listed.container or container, limits, listed.options)
        paths, defaults = tuple(file.path for file in listed.files), listed.partitions
        catalog = catalog_of(listed.files, opening)
    else:
        paths, container, defaults = find_partitioned_files(files, filesystem, container)
        opening = Opening(container, limits, csv_options)
        if is_of_folders(container) and format is None:
            warn_of_metadata(paths[0])
    if is_own and opening.container:
        check_takes_payloads(opening.container)
    options |= {"paths": paths, "opening": opening, "selection": selection, "indexed": catalog}
    is_partitioned = not is_of_folders(opening.container) and any("=" in path for path in paths)
    known = partition_fields(paths) if is_partitioned else {}
    if known.keys() & ({each.source for each in wanted.stored.values()} if wanted.stored else set(defaults)):
        return wanted.above(ops.PartitionedFiles(known=known, defaults=defaults, **options))
    return wanted.above(ops.Files(**options))


def find_partitioned_files(
    files: Pattern | Iterable[Pattern], filesystem: Any, container: str | None
) -> tuple[tuple[str, ...], str | None, tuple[str, ...]]:
    """As `find_files`, with the partitions' keys below the folder that was named."""
    paths, container, depth = find_files(files, filesystem, container)
    keys = (key for path in paths if "=" in path for key in partition_of(path, depth))
    return paths, container, tuple(dict.fromkeys(keys))
