"""Makes the tree of `Dataset.tokens` from its arguments."""

import os
from collections.abc import Iterable
from typing import Any

from loader.datasets.listing import Pattern, expand
from loader.datasets.manifests import manifest_named
from workers import ops
from workers.common.errors import ConfigError
from workers.common.limits import Limits
from workers.formats.tokens.container import TOKENS
from workers.formats.tokens.layouts import COMPANION
from workers.formats.tokens.options import TokenOptions
from workers.io import folders
from workers.protocol.catalog import Opening
from workers.schema.schema import Selection


def tokens_tree(files: Pattern | Iterable[Pattern], options: TokenOptions, filesystem: Any) -> ops.Files:
    limits = Limits.from_environment()
    if manifest_named(files, filesystem, limits):
        raise ConfigError("files is a manifest, which knows how to read its tokens. Give it to Dataset.")
    given: Any = (
        files
        if isinstance(files, list | tuple)
        else [files]
        if isinstance(files, str | os.PathLike)
        else files
    )
    listed = expand(list(map(_tokens_named, given)) if isinstance(given, list | tuple) else given, filesystem)
    if not (paths := tuple(path for path in listed if not COMPANION.fullmatch(folders.name_of(path)))):
        raise ConfigError(f"files has {listed[0]}, which goes beside a file of tokens. Name that file.")
    return ops.Files(
        paths=paths, opening=Opening(TOKENS.name, limits, options.text), selection=Selection(None, None)
    )


def _tokens_named(pattern: Any) -> Any:
    """Megatron names a pair of files by what comes before their suffixes."""
    is_prefix = isinstance(pattern, str | os.PathLike) and not os.path.exists(pattern)
    return f"{pattern}.bin" if is_prefix and os.path.exists(f"{pattern}.idx") else pattern
