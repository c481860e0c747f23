"""Words the faults that the native kernels report."""

from workers.columns import Numbers
from workers.content import Content
from workers.errors import DataError, RowError
from workers.native import kernels

Kind = kernels.FaultKind

_DAMAGE = {
    Kind.LENGTH_CRC: "the record's length fails its CRC check",
    Kind.DATA_CRC: "the record's data fails its CRC check",
    Kind.MAGIC: "the magic number that opens a record is not there",
    Kind.PART_ORDER: "the parts of a split record are out of order",
    Kind.MALFORMED_MESSAGE: "the sequence is cut off or damaged here, or holds other things than tensors",
    Kind.EMPTY_VALUE: "the record's value is empty, which SINGA never writes",
    Kind.TAR_HEADER: "a tar header here or just after is damaged",
}


def scan_error(fault: kernels.Fault, content: Content, container: str, left: int) -> DataError:
    """`left` is how many bytes there are from the fault's offset on."""
    kind, record, offset, needed = fault.args
    if kind is Kind.CUT_OFF:
        problem = (
            f"the record needs at least {needed:,} bytes, but only {left:,} are left, so "
            "the file is cut off or the record's length is damaged"
        )
    else:
        problem = _DAMAGE[kind]
    if record == 0:
        remedy = f"Check that it is a {container} file, and copy or write it again."
    else:
        remedy = (
            f"Copy or write the file again; or, to keep only the {record:,} whole records before this one, "
            f"truncate a {'decompressed ' * bool(content.compression)}copy to {offset} bytes."
        )
    return DataError(f"{problem}. {remedy}", path=content.path, record=record, offset=offset)


def too_large(content: Content, size: int, record: int, offset: int | None) -> DataError:
    problem = f"the record takes {size:,} bytes or more, {content.limits.exceeded('record_size')}"
    return DataError(problem, path=content.path, record=record, offset=offset)


def check_record_sizes(content: Content, sizes: Numbers, offsets: Numbers | None = None) -> int:
    """Gives the largest."""
    largest = int(sizes.max(initial=0))
    if largest > content.limits.record_size:
        record = int((sizes > content.limits.record_size).argmax())
        raise too_large(
            content, int(sizes[record]), record, None if offsets is None else int(offsets[record])
        )
    return largest


def row_error(fault: kernels.Fault, container: str) -> RowError:
    kind, row, _, needed = fault.args
    as_bytes = f"If the records hold something else, format='{container}/raw' gives their bytes."
    if kind is Kind.MALFORMED_MESSAGE:
        problem = f"the record is not a well-formed protobuf message. Write it again. {as_bytes}"
    elif kind is Kind.SHORT_HEADER:
        problem = f"the record is shorter than its image header, which needs {needed:,} bytes. {as_bytes}"
    elif kind is Kind.INDEX_MISMATCH:
        problem = (
            "the record's length isn't what the index has. If the file has an .idx file, that is wrong: "
            "remove it. Otherwise copy or write the file again."
        )
    else:
        problem = f"{_DAMAGE[kind]}, so the file is damaged. Copy or write it again."
    return RowError(row, problem)
