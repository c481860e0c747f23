"""The containers, and how to tell which one a file is."""

import re

from workers.common.errors import ConfigError, DataError, UnreadableError, suggest
from workers.decoders import PAYLOADS
from workers.decoders.plain import is_image
from workers.formats.array_files import MNIST, NPY
from workers.formats.arrow_ipc import ARROW
from workers.formats.class_folders import FILE_FOLDER, IMAGE_FOLDER, ClassFolder, FolderContainer
from workers.formats.json_lines import BLANKS, JSON_LINES, RAW_LINES
from workers.formats.lmdb import LMDB
from workers.formats.onnx import ONNX, ONNX_SEQUENCE
from workers.formats.parquet import PARQUET
from workers.formats.recordio import INSIGHTFACE, RECORDIO
from workers.formats.singa import SINGA, SINGA_BINFILE
from workers.formats.tfrecord import TFRECORD
from workers.formats.webdataset import WEBDATASET
from workers.io.compression import compression_of, may_be_text
from workers.io.content import Content
from workers.io.files import OpenFile
from workers.protocol.catalog import Opening
from workers.readers.base import Container
from workers.readers.framed import FramedContainer

# Those with the firmest signatures come first. SINGA's shards and ONNX's files have none.
CONTAINERS: dict[str, Container] = {
    container.name: container
    for container in (
        *(TFRECORD, INSIGHTFACE, RECORDIO, WEBDATASET, LMDB, PARQUET, ARROW, NPY, SINGA_BINFILE),
        *(MNIST, SINGA, JSON_LINES, RAW_LINES, ONNX_SEQUENCE, ONNX, IMAGE_FOLDER, FILE_FOLDER),
    )
}

_LOOKALIKES = {
    rb"PK\x03\x04": "a zip or .npz archive. Unpack it",
    rb"FEA1": "Feather 1, which is not Arrow's format. Write it again as Feather 2",
    rb"version https://git-lfs": "a Git LFS pointer in place of the data. Run `git lfs pull`",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page, as a failed download leaves. Download it again",
    BLANKS + rb"\[": "a JSON array. Write each record as an object on its own line, as `jq -c '.[]'` does",
    rb"\x80[\x02-\x05]": (
        "a pickle, which could run code and is never loaded. Save the data in another format"
    ),
}


def identify(file: OpenFile, opening: Opening) -> tuple[Container | None, Content]:
    """A file's container, and its content. There is no container if that is empty."""
    plain = Content(file, "", opening.limits)
    named = CONTAINERS[opening.container] if opening.container else None
    if isinstance(file, ClassFolder):
        return named, plain
    if container := recognised(plain, named):
        return container, plain
    content = Content(file, compression_of(file.head), opening.limits)
    try:
        if not content.head:
            return None, content
    except DataError as error:
        if named is None or isinstance(error, UnreadableError) or not may_be_text(file.head):
            raise
        return named, plain
    if container := named or recognised(content):
        return container, content
    raise _unknown(content)


def recognised(content: Content, only: Container | None = None) -> Container | None:
    candidates = [only] if only else CONTAINERS.values()
    return next((each for each in candidates if each.recognises(content)), None)


def may_be_read_as(container: str, file: OpenFile, opening: Opening) -> bool:
    """Whether an index that was made for this container serves."""
    if container == RAW_LINES.name:
        return opening.container == container
    if opening.container or container != RECORDIO.name:
        return opening.container in (None, container)
    return not INSIGHTFACE.recognises(Content(file, "", opening.limits))


def is_of_folders(container: str | None) -> bool:
    return isinstance(CONTAINERS.get(container or ""), FolderContainer)


def family_of(container: str) -> str:
    """Files of one family can share a dataset."""
    return RECORDIO.name if container == INSIGHTFACE.name else container


def parse_format(name: object) -> tuple[str | None, str | None]:
    """The container and payload named by "container" or "container/payload"."""
    if name is None:
        return None, None
    container, separator, payload = str(name).partition("/")
    if container not in CONTAINERS:
        raise ConfigError(f"There is no format {container!r}. {suggest(container, CONTAINERS)}")
    if separator:
        check_takes_payloads(container)
    if separator and payload not in PAYLOADS:
        choices = [f"{container}/{known}" for known in PAYLOADS]
        raise ConfigError(f"There is no format {name!r}. {suggest(name, choices)}")
    return RAW_LINES.name if name == RAW_LINES.name else container, payload or None


def check_takes_payloads(container: str) -> None:
    if not isinstance(CONTAINERS[container], FramedContainer):
        raise ConfigError(f"{container} files say what they hold. Leave out any payload or message.")


def _unknown(content: Content) -> DataError:
    head, once = content.head, f" once read as {content.compression}" if content.compression else ""
    kinds = [kind for pattern, kind in _LOOKALIKES.items() if re.match(pattern, head)]
    if is_image(head):
        kinds.append("an image. Images are read by naming their folder, with a subfolder for each class")
    if kinds:
        advice = f". It looks like {kinds[0]}; or leave it out with a narrower pattern."
    else:
        advice = (
            f": it begins {head[:16]!r}. If it is not data, leave it out with a narrower pattern. If it is, "
            f"give format= as one of {', '.join(map(repr, CONTAINERS))} to see what is wrong with it."
        )
    return DataError(f"is in no known format{once}{advice}", path=content.path)
