"""The records that a rank has skipped, and its budget for them."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from workers.common.errors import DataError

_MOST_LISTED = 1000


class Skips:
    def __init__(self, budget: int) -> None:
        self.listed: deque[dict[str, Any]] = deque(maxlen=_MOST_LISTED)
        self._budget = budget
        self._epoch = -1
        self._in_epoch: set[int] = set()  # a set, so that a batch delivered again counts once

    def admit(self, epoch: int, skipped: Sequence[tuple[int, DataError]]) -> int:
        """Note a batch's bad records, and count the new ones. Raises, noting none, if they are too many."""
        known = self._in_epoch if epoch == self._epoch else set()
        new = {index: error for index, error in skipped if index not in known}
        if len(known) + len(new) > self._budget:
            error = list(new.values())[self._budget - len(known)]
            raise DataError(
                f"{error.args[0]} That is more than max_skipped={self._budget} bad records in epoch {epoch}. "
                "Mend them, or raise max_skipped; stats()['skipped'] lists those skipped so far.",
                **_place(error),
            )
        known.update(new)
        self._epoch, self._in_epoch = epoch, known
        for index, error in new.items():
            self.listed.append({"epoch": epoch, "index": index, **_place(error), "problem": error.args[0]})
        return len(new)


def _place(error: DataError) -> dict[str, Any]:
    return {"path": error.path, "record": error.record, "offset": error.offset, "field": error.field}
