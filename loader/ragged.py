"""`Ragged`: a batch's rows of differing lengths, with no padding."""

from typing import Any, NamedTuple


class Ragged(NamedTuple):
    """Row i is `values[offsets[i] : offsets[i + 1]]`. The offsets are int64, and start at 0."""

    values: Any
    offsets: Any
