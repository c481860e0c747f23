"""The C++ kernels. Each checks its bounds; those that loop over data release the GIL."""

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Bytes = NDArray[np.uint8]
_Numbers = NDArray[np.int64]

class FaultKind(enum.Enum):
    CUT_OFF = 0
    LENGTH_CRC = 1
    DATA_CRC = 2
    MAGIC = 3
    PART_ORDER = 4
    EMPTY_VALUE = 5
    INDEX_MISMATCH = 6
    MALFORMED_MESSAGE = 7
    SHORT_HEADER = 8
    TAR_HEADER = 9
    UNREADABLE = 10

class Fault(Exception):
    """Damaged input. Its args are the kind, the row, the byte offset (scans only) and the bytes needed."""

    args: tuple[FaultKind, int, int, int]

class Framing(enum.Enum):
    TFRECORD = 0
    RECORDIO = 1
    SINGA_KV = 2
    SINGA_BIN = 3
    WHOLE_FILE = 4
    ONNX_SEQUENCE = 5
    TAR = 6
    LINE = 7
    SPANS = 8
    ARRAY_ITEM = 9

class Encoding(enum.Enum):
    BOOL = 0
    VARINT32 = 1
    VARINT64 = 2
    ZIGZAG32 = 3
    ZIGZAG64 = 4
    FIXED32 = 5
    FIXED64 = 6
    DELIMITED = 7

class Decoder:
    @property
    def widths(self) -> list[int]:
        """Bytes per item in each column; 0 for byte strings."""

class RawDecoder(Decoder): ...
class ImageHeaderDecoder(Decoder): ...

class MembersDecoder(Decoder):
    """Columns: a sample's key, the names of the fields that weren't asked for, then each of `fields`."""

    def __init__(self, fields: Sequence[str], /) -> None: ...

class MemberKind(enum.Enum):
    FILE = 0
    SPARSE = 1
    HARD_LINK = 2
    SYMBOLIC_LINK = 3
    CONTINUED = 4
    OTHER = 5

class TarListing:
    """Finds the runs of files with the same key, and lists all the members on the way."""

    def scan(self, data: _Bytes, offset: int, /) -> _Numbers:
        """As `scan_frames`, from a run's start at `offset`. It forgets what it had listed from there on."""

    def is_plain(self) -> bool:
        """Whether the runs are surely the samples: all members are plain files, and no key has two runs."""

    def members(self) -> list[tuple[MemberKind, bytes, int, bytes, int, int, int, int, int, list[int]]]:
        """As `Member` in workers/readers/tar_samples.py has them."""

class LineScanner:
    def scan(self, piece: _Bytes, /) -> tuple[_Numbers, _Numbers]:
        """Where the records start that begin in a file's next piece, and the numbers of their lines."""

class JsonArrayState(enum.Enum):
    BEFORE = 0
    FIRST = 1
    WITHIN = 2
    BETWEEN = 3
    NEXT = 4
    AFTER = 5

class JsonArrayScanner:
    state: JsonArrayState
    line: int
    def scan(self, piece: _Bytes, /) -> tuple[_Numbers, _Numbers, bool]:
        """As `LineScanner.scan`, and whether all of the piece was sound."""

class CsvDialect:
    def __init__(self, separator: int, has_quotes: bool, /) -> None: ...

class CsvState(enum.Enum):
    WHOLE = 0
    UNFINISHED = 1
    OPEN_QUOTE = 2
    STRAY_QUOTE = 3

class CellKind(enum.IntEnum):
    INTEGER = 1
    LONG_INTEGER = 2
    FLOAT = 4
    POINT_FLOAT = 8
    COMMA_FLOAT = 16
    BOOLEAN = 32
    NULL = 64
    TEXT = 128
    ID = 256
    POINT_GROUP = 512
    COMMA_GROUP = 1024

class CsvColumn:
    kinds: int
    numbers: int
    texts: int
    odd_line: int
    odd_cell: bytes

class CsvScanner:
    columns: list[CsvColumn]
    line: int
    ragged_rows: int
    line_breaks: int
    state: CsvState
    def __init__(
        self, dialect: CsvDialect, width: int, header: bytes, nulls: list[str], line: int, /
    ) -> None: ...
    def scan(self, text: _Bytes, is_last: bool, /) -> tuple[_Numbers, _Numbers, int]:
        """Where its records start, their lines, and the size of the whole rows that it has taken."""

def parse_integers(data: _Bytes, offsets: _Numbers, base: int, out: NDArray[np.uint64], /) -> int:
    """How many strings there are before the first that is no number."""

def csv_rows(
    data: _Bytes, dialect: CsvDialect, is_last: bool, most: int, /
) -> list[tuple[list[bytes], bytes, int, int, int]]:
    """For each that isn't blank: its cells, its text, its line, and the next row's line and offset."""

def join_csv_rows(data: _Bytes, offsets: _Numbers, dialect: CsvDialect, out: _Bytes, /) -> _Numbers: ...

class Rule:
    def __init__(
        self,
        number: int,
        encoding: Encoding,
        repeated: bool,
        column: int = -1,
        child: int = -1,
        map: int = -1,
        oneof: int = -1,
    ) -> None: ...

class Node:
    def __init__(self, rules: Sequence[Rule], columns: Sequence[int], /) -> None: ...

class Map:
    def __init__(self, entries: Sequence[tuple[str, int]], other_keys: int, /) -> None: ...

class Oneof:
    def __init__(self, chosen: int, columns: Sequence[int], /) -> None: ...

class MessageDecoder(Decoder):
    def __init__(
        self, widths: Sequence[int], nodes: Sequence[Node], maps: Sequence[Map], oneofs: Sequence[Oneof], /
    ) -> None: ...

class FileTable:
    """Numbered files with their record offsets. Several threads may decode, but none while one detaches.

    For spans, a record has four numbers in place of an offset: the start and size of its key and value.
    """

    def __init__(self, framing: Framing, count: int, /) -> None: ...
    def attach(self, number: int, data: _Bytes, offsets: _Numbers, /) -> None: ...
    def attach_path(
        self, number: int, path: bytes, size: int, modified_ns: int, offsets: _Numbers, /
    ) -> None:
        """The file is opened for each record, which is UNREADABLE if it has another size or time by then."""

    def gather(self, files: _Numbers, starts: _Numbers, sizes: _Numbers, out: _Bytes) -> None:
        """Join a byte range of a file for each row. Raises a Fault for one that can't be read."""

    def detach(self, number: int, /) -> None: ...
    def decode(
        self,
        decoder: Decoder,
        files: _Numbers,
        records: _Numbers,
        lent: Sequence[_Bytes],
        request_pages: bool,
        most_bytes: float = ...,
        /,
    ) -> list[tuple[_Bytes, _Numbers, _Numbers | None]]:
        """Values, row offsets and string offsets of each of the decoder's columns, then of the keys.

        Raises an OverflowError soon after the values pass `most_bytes`.

        A column's values are the front of its `lent` buffer if they fit there.
        """

def decode_strings(
    decoder: Decoder, data: _Bytes, offsets: _Numbers, empty: _Bytes, /
) -> list[tuple[_Bytes, _Numbers, _Numbers | None]]:
    """As `FileTable.decode`, with a row for each string and no keys. `empty` is the values of no items."""

def map_readable(descriptor: int, size: int, /) -> _Bytes:
    """If a read of it fails, it turns to zeros. So after reading, ask `has_failed` or a `Watch`."""

def catch_mapping_failures() -> None:
    """Put our handler of SIGBUS first again, as another library may have installed its own."""

def has_failed(data: _Bytes, /) -> bool:
    """Whether it is in a mapping that has turned to zeros."""

def try_to_gather(source: _Bytes, starts: _Numbers, sizes: _Numbers, out: _Bytes) -> bool:
    """As `gather`. False if the source is someone else's mapping, and that fails."""

class Watch:
    """Remembers a failure in any of some mappings, even after they are gone."""

    def add(self, data: _Bytes, tag: int, /) -> None:
        """The mapping that it is in, if any. A mapping has one watch at most."""

    @property
    def failed(self) -> int | None:
        """The tag of a mapping that has failed."""

def map_writable(descriptor: int, size: int, /) -> _Bytes: ...
def crc32c(data: _Bytes, /) -> int: ...
def crc32c_portable(data: _Bytes, /) -> int: ...
def is_tar_header(data: _Bytes, /) -> bool: ...
def scan_frames(framing: Framing, file: _Bytes, /) -> _Numbers:
    """Where each record starts, then the file's size."""

def pad(
    values: _Bytes,
    row_shapes: _Numbers,
    shape: Sequence[int],
    fill: _Bytes,
    out: _Bytes,
    on_left: bool = False,
) -> None:
    """Lay consecutive rows out as (rows, *shape), filled at the end of each axis or at its start."""

def longest(row_shapes: _Numbers, /) -> list[int]:
    """The greatest size along each axis."""

def gather(
    sources: Sequence[_Bytes], source_numbers: _Numbers, starts: _Numbers, sizes: _Numbers, out: _Bytes
) -> None:
    """Join byte ranges of the sources."""

def locate(bounds: _Numbers, values: _Numbers, out: _Numbers) -> None:
    """For each value, the last of the ascending bounds that is not above it; -1 if none."""

def fill_nulls(columns: Sequence[_Bytes], valid: _Bytes, fills: Sequence[_Bytes]) -> None:
    """In each column, put its fill in the place of each value whose flag in its row of `valid` is 0."""

def find_rows(
    sources: Sequence[tuple[int, int, _Numbers | None]],
    source_numbers: _Numbers,
    rows: _Numbers,
    starts: _Numbers,
    sizes: _Numbers,
) -> None:
    """Write where each row lies in its source, which is a width and a stride, or else its rows' offsets."""

def take_rows(
    sources: Sequence[_Bytes],
    stride: int,
    source_numbers: _Numbers,
    rows: _Numbers,
    offsets: Sequence[int],
    widths: Sequence[int],
    outs: Sequence[_Bytes],
) -> None:
    """Fill each of `outs` with its width of bytes, at its offset, in each of these rows of the sources."""

def take_columns(
    sources: Sequence[Sequence[_Bytes]],
    widths: Sequence[int],
    source_numbers: _Numbers,
    rows: _Numbers,
    outs: Sequence[_Bytes],
) -> None:
    """Likewise, where each of `outs` has sources of its own, with rows of just its width."""

def interleave(columns: Sequence[_Bytes], count: int, out: _Bytes) -> None:
    """Lay columns of `count` rows side by side."""

def permute(positions: _Numbers, size: int, keys: Sequence[int]) -> None:
    """Replace each position by its image under the permutation of 0..size-1 that eight keys select."""

def permute_each(positions: _Numbers, sizes: _Numbers, keys: NDArray[np.uint64]) -> None:
    """Likewise, with a size and one key for each position."""

def best_fit(sizes: _Numbers, capacity: int, bins: _Numbers) -> int:
    """Put each size in turn in the fullest bin that has room, and write which. Gives the number of bins."""

def number_segments(sizes: _Numbers, ids: NDArray[np.int32], positions: NDArray[np.int32]) -> None:
    """From (rows, segments) sizes, write each item's segment, from 1, and place in it. The rest are 0."""

def dlpack_capsule(memory: _Bytes, code: int, width: int) -> object:
    """The memory as a flat tensor of the DLPack type with that code and width in bytes."""

def split_strings(data: _Bytes, offsets: _Numbers, as_text: bool, /) -> list[bytes] | list[str]: ...

class Filter(enum.Enum):
    NEAREST = 0
    BILINEAR = 1
    BICUBIC = 2

class Kernels(enum.Enum):
    BEST = 0
    PORTABLE = 1
    LIBJPEG = 2

class Edit(enum.IntEnum):
    """images/edits.h gives their arguments."""

    NONE = 0
    BRIGHTNESS = 1
    CONTRAST = 2
    SATURATION = 3
    HUE = 4
    GREY = 5
    SOLARIZE = 6
    POSTERIZE = 7
    AUTO_CONTRAST = 8
    EQUALIZE = 9
    SHARPNESS = 10
    BLUR = 11
    WARP = 12
    ERASE = 13

def edit_size() -> int: ...
def has_jpeg_decoder() -> bool: ...
def checksum_halves(data: _Bytes, starts: _Numbers, sizes: _Numbers, out: _Numbers) -> None:
    """For each span, 64 bits from a CRC-32C of each half. A hash would take several times as long."""

def outline_jpegs(data: _Bytes, offsets: _Numbers, out: _Numbers) -> None:
    """A row of height, width, components, scans and whether it ends.

    `scans` is 0 only for what is no JPEG.
    """

def render(
    data: _Bytes,
    sources: _Numbers,
    outputs: Sequence[
        tuple[_Numbers, NDArray[np.float64], _Bytes, Filter, bool, int, Sequence[int], bool, _Bytes]
    ],
    checkpoints: _Bytes,
    rooms: _Numbers,
    kernels: Kernels = Kernels.BEST,
) -> tuple[int, str]:
    """Draw the sources' views. Gives how many sources it did, and if that is not all, the next one's damage.

    A source is its start and size in `data`, height, width, channels and form. Its room is a start and a
    capacity in `checkpoints`, and how much of that is filled, which decoding updates.

    An output is views, each one's edits, the memory to write, and the fields of a `Style`. A view is its
    source's number, which never falls, its start in that memory, and a `View`. images/render.h has both.
    """

def erase(out: _Bytes, erasures: _Numbers, values: _Bytes, is_planar: bool) -> None:
    """Fill boxes with items that are chosen at random from `values`, of shape (channels, choices, item size).

    An erasure is its image's start in `out`, height and width, the box, and a key for the choices.
    """
