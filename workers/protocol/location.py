"""`Location`: where a record is stored."""

from typing import NamedTuple

from workers.common.errors import DataError


class Location(NamedTuple):
    """A file, a record's number in it from 0, and the byte that it starts at. What is unknown is None."""

    path: str | None
    record: int | None
    offset: int | None = None


def location_in(error: DataError) -> Location:
    return Location(error.path, error.record, error.offset)
