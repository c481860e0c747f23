"""The containers, and how to tell which one a file is."""

from workers.decoders import DECODERS
from workers.errors import ConfigError, DataError, suggest
from workers.files import OpenFile
from workers.formats.base import Container
from workers.formats.onnx import ONNX, ONNX_SEQUENCE
from workers.formats.recordio import RECORDIO
from workers.formats.singa import SINGA, SINGA_BINFILE
from workers.formats.tfrecord import TFRECORD

# Those with the firmest signatures come first. SINGA's shards and ONNX's files have none.
CONTAINERS: dict[str, Container] = {
    container.name: container for container in (TFRECORD, RECORDIO, SINGA_BINFILE, SINGA, ONNX_SEQUENCE, ONNX)
}

_COMPRESSION_SIGNATURES = {
    "gzip": (b"\x1f\x8b",),
    "zlib": (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"),
    "zstd": (b"\x28\xb5\x2f\xfd",),
}


def detect(file: OpenFile) -> Container:
    for container in CONTAINERS.values():
        if container.recognises(file):
            return container
    for name, signatures in _COMPRESSION_SIGNATURES.items():
        if file.head.startswith(signatures):
            raise DataError(
                f"looks {name}-compressed, and only plain files are read. Decompress it.", path=file.path
            )
    raise DataError(
        f"is in no known format: it begins {file.head[:16]!r}. If it is not data, leave it out with a "
        f"narrower pattern. If it is, give format= as one of {', '.join(map(repr, CONTAINERS))} to see what "
        "is wrong with it.",
        path=file.path,
    )


def parse_format(name: object) -> tuple[str | None, str | None]:
    """The container and payload named by "container" or "container/payload"."""
    if name is None:
        return None, None
    container, separator, payload = str(name).partition("/")
    if container not in CONTAINERS:
        raise ConfigError(f"There is no format {container!r}. {suggest(container, CONTAINERS)}")
    if separator and payload not in DECODERS:
        choices = [f"{container}/{known}" for known in DECODERS]
        raise ConfigError(f"There is no format {name!r}. {suggest(name, choices)}")
    return container, payload or None
