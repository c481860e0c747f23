"""The containers, and how to tell which one a file is."""

import re
from collections.abc import Iterable

from workers.common.errors import ConfigError, DataError, UnreadableError, suggest
from workers.decoders import PAYLOADS
from workers.decoders.plain import is_image
from workers.formats.array_files import MNIST, NPY
from workers.formats.arrow_ipc import ARROW
from workers.formats.class_folders import FILE_FOLDER, IMAGE_FOLDER, ClassFolder, FolderContainer
from workers.formats.coco import COCO
from workers.formats.csv.container import CSV
from workers.formats.json_array import JSON_ARRAY
from workers.formats.json_lines import JSON_LINES, RAW_LINES
from workers.formats.lmdb import LMDB
from workers.formats.mds import MDS, SHARD_NAME
from workers.formats.onnx import ONNX, ONNX_SEQUENCE
from workers.formats.parquet import PARQUET
from workers.formats.recordio import INSIGHTFACE, RECORDIO
from workers.formats.singa import SINGA, SINGA_BINFILE
from workers.formats.tfrecord import TFRECORD
from workers.formats.tokens.container import TOKENS
from workers.formats.webdataset import WEBDATASET
from workers.io.compression import compression_of, may_be_text
from workers.io.content import Content
from workers.io.files import OpenFile
from workers.protocol.catalog import MANIFEST_MAGIC, FileSummary, Opening
from workers.readers.base import Container
from workers.readers.framed import FramedContainer
from workers.readers.text import BLANKS

# Those with the firmest signatures come first. SINGA's shards and ONNX's files have none.
CONTAINERS: dict[str, Container] = {
    container.name: container
    for container in (
        *(TFRECORD, INSIGHTFACE, RECORDIO, WEBDATASET, LMDB, PARQUET, ARROW, NPY, SINGA_BINFILE),
        *(MNIST, SINGA, MDS, COCO, JSON_LINES, JSON_ARRAY, RAW_LINES, ONNX_SEQUENCE, ONNX, CSV),
        *(IMAGE_FOLDER, FILE_FOLDER, TOKENS),
    )
}

# Files of these often lie beside data of other formats, as its labels or notes.
SIDE_FORMATS = frozenset(each.name for each in (CSV, JSON_ARRAY, COCO, MDS))

_LOOKALIKES = {
    rb"PK\x03\x04": "a zip or .npz archive. Unpack it; or if it is a spreadsheet, save it as CSV",
    rb"FEA1": "Feather 1, which is not Arrow's format. Write it again as Feather 2",
    rb"version https://git-lfs": "a Git LFS pointer in place of the data. Run `git lfs pull`",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page, as a failed download leaves. Download it again",
    BLANKS
    + rb'\[\s*[-\d"[]': "a JSON array whose items aren't objects. Make each an object with named values",
    rb"\x80[\x02-\x05]": (
        "a pickle, which could run code and is never loaded. Save the data in another format"
    ),
}


def identify(file: OpenFile, opening: Opening) -> tuple[Container | None, Content]:
    """A file's container, and its content. There is no container if it has no records of its own."""
    plain = Content(file, "", opening.limits, opening.options)
    named = CONTAINERS[opening.container] if opening.container else None
    if isinstance(file, ClassFolder):
        return named, plain
    if file.head.startswith(MANIFEST_MAGIC):  # among the files that it lists
        return None, plain
    if container := recognised(plain, named):
        return container, plain
    content = Content(file, compression_of(file.head), opening.limits, opening.options)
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
    found = next(
        (each for each in ([only] if only else CONTAINERS.values()) if each.recognises(content)), None
    )
    return None if found is CSV and not only and _lookalikes(content) else found


def is_settled(summary: FileSummary, opening: Opening) -> bool:
    """Whether the index that was made for it surely serves, with no look at the file."""
    if opening.container or summary.container == RAW_LINES.name:
        return opening.container == summary.container
    return not _special_cases(summary)


def may_be_read_as(summary: FileSummary, file: OpenFile, opening: Opening) -> bool:
    """Whether the index that was made for it serves."""
    if opening.container or summary.container == RAW_LINES.name:
        return opening.container == summary.container
    content = Content(file, summary.compression, opening.limits)
    if summary.container == CSV.name and not file.is_remote:  # which reads any text if it is asked to
        return recognised(content) is CSV
    return not any(each.recognises(content) for each in _special_cases(summary))


def _special_cases(summary: FileSummary) -> list[Container]:
    """Of its container, which may have been asked for, or known first."""
    if summary.container == JSON_LINES.name and summary.count == 1:
        return [MDS, COCO]
    return [INSIGHTFACE] if summary.container == RECORDIO.name else []


def is_of_folders(container: str | None) -> bool:
    return isinstance(CONTAINERS.get(container or ""), FolderContainer)


def family_of(container: str) -> str:
    """Files of one family can share a dataset."""
    return RECORDIO.name if container == INSIGHTFACE.name else container


def parse_format(name: object, others: Iterable[str] = ()) -> tuple[str | None, str | None]:
    """The container and payload named by "container" or "container/payload". `others` are suggested too."""
    if name is None:
        return None, None
    container, separator, payload = str(name).partition("/")
    if container not in CONTAINERS:
        raise ConfigError(f"There is no format {container!r}. {suggest(container, [*CONTAINERS, *others])}")
    if separator:
        check_takes_payloads(container)
    if separator and payload not in PAYLOADS:
        choices = [f"{container}/{known}" for known in PAYLOADS]
        raise ConfigError(f"There is no format {name!r}. {suggest(name, choices)}")
    return RAW_LINES.name if name == RAW_LINES.name else container, payload or None


def takes_payloads(container: str) -> bool:
    return isinstance(kind := CONTAINERS[container], FramedContainer) and kind.takes_payloads


def check_takes_payloads(container: str) -> None:
    if not takes_payloads(container):
        raise ConfigError(f"{container} files say what they hold. Leave out any payload or message.")


def _lookalikes(content: Content) -> list[str]:
    kinds = [kind for pattern, kind in _LOOKALIKES.items() if re.match(pattern, content.head)]
    if SHARD_NAME.fullmatch(content.path):
        kinds.append("a shard of MDS. Name its folder, which has its index.json")
    return kinds


def _unknown(content: Content) -> DataError:
    head, once = content.head, f" once read as {content.compression}" if content.compression else ""
    kinds = _lookalikes(content)
    if is_image(head):
        kinds.append("an image. Images are read by naming their folder, with a subfolder for each class")
    if kinds:
        advice = f". It looks like {kinds[0]}; or leave it out with a narrower pattern."
    else:
        advice = (
            f": it begins {head[:16]!r}. If it is not data, leave it out with a narrower pattern. If it is, "
            f"give format= as one of {', '.join(map(repr, CONTAINERS))} to see what is wrong with it."
        )
        advice += " For tokens, use Dataset.tokens." * content.path.endswith((".bin", ".npy", ".ds"))
    return DataError(f"is in no known format{once}{advice}", path=content.path)
