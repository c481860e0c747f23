"""Words the faults that the native kernels report."""

from workers.errors import DataError, RowError
from workers.files import OpenFile
from workers.native import kernels

Kind = kernels.FaultKind

_DAMAGE = {
    Kind.LENGTH_CRC: "the record's length fails its CRC check",
    Kind.DATA_CRC: "the record's data fails its CRC check",
    Kind.MAGIC: "the magic number that opens a record is not there",
    Kind.PART_ORDER: "the parts of a split record are out of order",
    Kind.MALFORMED_MESSAGE: "the sequence is cut off or damaged here, or holds other things than tensors",
    Kind.EMPTY_VALUE: "the record's value is empty, which SINGA never writes",
}


def scan_error(fault: kernels.Fault, file: OpenFile, container: str) -> DataError:
    kind, record, offset, needed = fault.args
    if kind is Kind.CUT_OFF:
        problem = (
            f"the record needs at least {needed:,} bytes, but only {file.stamp.size - offset:,} are left, so "
            "the file is cut off or the record's length is damaged"
        )
    else:
        problem = _DAMAGE[kind]
    if record == 0:
        remedy = f"Check that it is a {container} file, and copy or write it again."
    else:
        remedy = (
            f"Copy or write the file again; or, to keep only the {record:,} whole records before this one, "
            f"truncate a copy to {offset} bytes."
        )
    return DataError(f"{problem}. {remedy}", path=file.path, record=record, offset=offset)


def row_error(fault: kernels.Fault, container: str) -> RowError:
    kind, row, _, needed = fault.args
    as_bytes = f"If the records hold something else, format='{container}/raw' gives their bytes."
    if kind is Kind.MALFORMED_MESSAGE:
        problem = f"the record is not a well-formed protobuf message. Write it again. {as_bytes}"
    elif kind is Kind.SHORT_HEADER:
        problem = f"the record is shorter than its image header, which needs {needed:,} bytes. {as_bytes}"
    elif kind is Kind.INDEX_MISMATCH:
        problem = "the record's length has changed since the file was indexed. Copy or write the file again."
    else:
        problem = f"{_DAMAGE[kind]}, so the file is damaged. Copy or write it again."
    return RowError(row, problem)
