"""Makes a dataset's catalog from the summaries of its files."""

import hashlib
import struct

from workers import formats
from workers.common.errors import DataError
from workers.io.stores.base import Url
from workers.protocol.catalog import Catalog, FileSummary, Opening


def catalog_of(files: tuple[FileSummary, ...], opening: Opening) -> Catalog:
    filled = [file for file in files if file.count]
    for file in {file.container: file for file in reversed(filled)}.values():
        if formats.family_of(file.container) != formats.family_of(filled[0].container):
            raise DataError(
                f"is a {file.container} file, but {filled[0].path} is {filled[0].container}. A dataset has "
                "one format: leave one kind out with a narrower pattern.",
                path=file.path,
            )
    # Saved states hold this fingerprint, so the way it is made never changes.
    identity = b"".join(struct.pack("<QQ", file.count, file.size) + file.digest for file in filled)
    # Workers keep a catalog with its credentials, so those are part of what tells it from another.
    stores = {id(file.path.store): file.path.store for file in files if isinstance(file.path, Url)}.values()
    credentials = ascii(sorted({each for store in stores for each in (repr(store), *store.secrets)})).encode()
    containers = [file.container for file in (*filled, *files) if file.container]
    return Catalog(
        files,
        container=containers[0] if containers else opening.container or "tfrecord",
        count=sum(file.count for file in files),
        fingerprint=hashlib.blake2b(identity, digest_size=16).hexdigest(),
        key=hashlib.blake2b(identity + _terms(files, opening) + credentials, digest_size=16).hexdigest(),
        limits=opening.limits,
        is_cached=any(file.is_cached for file in filled),
    )


def _terms(files: tuple[FileSummary, ...], opening: Opening) -> bytes:
    """All that tells catalogs with one fingerprint apart. It is made by columns, for speed."""
    texts = [
        f"{f.path}\0{f.container} {f.compression} {f.count} {f.is_cached} {f.version} "
        f"{f.listed_in and f.listed_in[1]}"
        for f in files
    ]
    listed_in = {str(file.listed_in[0]) for file in files if file.listed_in}
    text = "\n".join([*texts, *sorted(listed_in), ascii(opening)])
    return text.encode(errors="surrogatepass") + b"".join(file.shards for file in files)
