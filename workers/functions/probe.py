"""What a map's first few results show, besides their schema."""

import hashlib
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workers.columns.column import Array
from workers.schema.returned import Returned

_WHERE_TO_MIX = "Mix rows, as MixUp and CutMix do, in the training loop."


class Probed(NamedTuple):
    """One record. `is_alone` if a function of many rows was given only this one, because it draws."""

    returned: Returned
    is_alone: bool


def shapes_digest(probed: Sequence[Probed]) -> str:
    shapes = [
        {name: array.shape for name, (array, _) in each.returned.items() if array is not None}
        for each in probed
    ]
    return hashlib.blake2b(ascii(shapes).encode(), digest_size=16).hexdigest()


def warn_of_single_rows(name: str) -> None:
    warnings.warn(
        f"map_batches calls {name} with one row at a time, because it draws from a global generator. So it "
        f"can't mix rows. {_WHERE_TO_MIX} Otherwise draw from a second argument, as in fn(rows, rngs), which "
        "is also quicker.",
        stacklevel=2,
    )


def compare_with_alone(name: str, among_others: Returned, alone: Returned) -> None:
    """Warns if one record's results differ."""
    for field, (array, _) in among_others.items():
        if not _are_close(array, alone.get(field, (None,))[0]):
            warnings.warn(
                f"{name} gave a row another {field!r} alone than among other rows. map_batches groups rows "
                f"as suits the workers, so that would differ from run to run. {_WHERE_TO_MIX} Leave padding "
                "to fields=.",
                stacklevel=2,
            )
            return


def _are_close(one: Array | None, other: Array | None) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return one is other
    if one.dtype.kind in "fcV":  # whose rounding may depend on the size of a product
        ours, theirs = one.astype(complex), other.astype(complex)
        return bool(np.allclose(ours, theirs, 1e-2, 1e-3 * abs(np.nan_to_num(ours)).max(initial=0), True))
    return bool(np.array_equal(one, other))
