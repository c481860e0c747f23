"""`NDArrayIter`: MXNet's iterator over arrays, on a loader's session."""

import weakref
from collections.abc import Mapping
from typing import Any, Self

from loader.batch import Batch
from loader.dataset import Dataset, tree_of
from loader.descriptions import DataBatch, DataDesc
from loader.interop.arrays import as_numpy
from loader.interop.ranks import Rank
from loader.naming import NameManager
from loader.plans.planner import LastBatch, Position
from loader.sessions.tree import TreeSession
from loader.settings import Settings
from workers.columns.column import Array
from workers.common.arguments import check_choice, explains_misspelling, is_integer
from workers.common.errors import ConfigError, StateError
from workers.schema.field import Shape


class NDArrayIter:
    """Batches of arrays in memory, as MXNet 1.9.1's class gives them. docs/classic.md lists the differences.

    data, label: an array, or a list or dict of them, all with as many rows. Their types are kept, and
        they are not copied, so leave them unchanged.
    last_batch_handle: "pad", "discard" or "roll_over".
    seed: of the shuffle, which differs in each epoch.
    rank, world_size: give either to take one trainer's share; the other is then found as `Loader` finds it.
    workers: Ray actors to gather the rows, from one copy of the arrays in shared memory. By default none.

    At the end of an epoch it stays exhausted until `reset` or `hard_reset`.
    """

    default_bucket_key = None

    @explains_misspelling
    def __init__(
        self,
        data: Any,
        label: Any = None,
        batch_size: int = 1,
        shuffle: bool = False,
        last_batch_handle: LastBatch = "pad",
        data_name: str = "data",
        label_name: str = "softmax_label",
        *,
        seed: int = 0,
        rank: Rank = None,
        world_size: int | None = None,
        workers: int | None = 0,
    ) -> None:
        check_choice("last_batch_handle", last_batch_handle, LastBatch)
        self.data, self.label = _named("data", data, data_name), _named("label", label, label_name)
        if not self.data:
            raise ConfigError("data is empty. Give an array, or a list or dict of arrays.")
        self._settings = Settings(
            batch_size,
            shuffle=bool(shuffle) if is_integer(shuffle) else shuffle,
            seed=seed,
            last_batch=last_batch_handle,
            rank=rank,
            world_size=1 if rank is None and world_size is None else world_size,
            workers=workers,
            name=NameManager.current.get(None, "loader"),
        )
        self._position = Position(0)
        self._has_reported_end = False
        self._batch: Batch | None = None
        self._start_session()

    def _start_session(self) -> None:
        roles = {"data": self.data, "label": self.label}
        arrays = {f"{role} {name}": array for role, named in roles.items() for name, array in named}
        self._session = TreeSession(tree_of(Dataset.from_arrays(arrays)), self._settings)
        weakref.finalize(self, self._session.close)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_session()

    @property
    def batch_size(self) -> int:
        """This trainer's rows in a step."""
        return self._settings.batch_size

    @property
    def shuffle(self) -> bool:
        """Whether each epoch has an order of its own."""
        return self._settings.shuffle

    @property
    def last_batch_handle(self) -> LastBatch:
        """What becomes of the rows that don't fill a step."""
        return self._settings.last_batch

    @property
    def num_data(self) -> int:
        """The rows in the arrays."""
        return len(self.data[0][1])

    @property
    def data_list(self) -> list[Array]:
        """The data's arrays, then the labels'."""
        return [array for _, array in self.data + self.label]

    @property
    def num_source(self) -> int:
        """How many arrays there are, of data and labels together."""
        return len(self.data_list)

    @property
    def init_data(self) -> list[tuple[DataDesc, Array]]:
        """Each whole array, with its description."""
        return _described(self.data)

    @property
    def init_label(self) -> list[tuple[DataDesc, Array]]:
        """As `init_data`, for the labels."""
        return _described(self.label)

    @property
    def provide_data(self) -> list[DataDesc]:
        """A description of each array in a batch's `data`."""
        return [desc for desc, _ in _described(self.data, self.batch_size)]

    @property
    def provide_label(self) -> list[DataDesc]:
        """A description of each array in a batch's `label`."""
        return [desc for desc, _ in _described(self.label, self.batch_size)]

    @property
    def data_shapes(self) -> dict[str, Shape]:
        """The shapes of `provide_data` by name, in order."""
        return {desc.name: desc.shape for desc in self.provide_data}

    @property
    def label_shapes(self) -> dict[str, Shape]:
        """The shapes of `provide_label` by name, in order."""
        return {desc.name: desc.shape for desc in self.provide_label}

    def has_next(self) -> bool:
        """Whether the epoch has another batch. It moves nothing, however often it is asked."""
        self._has_reported_end = self._session.planner().steps_left(self._position) == 0
        return not self._has_reported_end

    def iter_next(self) -> bool:
        """Move to the next batch, for `getdata` and the like. False if there is none."""
        self._batch = None
        if not self.has_next():
            return False
        if not self._position.consumed:
            self._session.prepare()
        delivery = self._session.take(self._position)
        self._batch, self._position = delivery.batch, delivery.after
        return True

    def next(self) -> DataBatch:
        """The next batch. At the end of the epoch it raises StopIteration."""
        if not self.iter_next():
            raise StopIteration
        return DataBatch(self.getdata(), self.getlabel(), self.getpad(), self.getindex())

    def __next__(self) -> DataBatch:
        return self.next()

    def __iter__(self) -> Self:
        return self

    def getdata(self) -> list[Array]:
        """The current batch's arrays, each (batch_size, ...). They are the caller's own, and stay valid."""
        return [self._current()[f"data {name}"] for name, _ in self.data]

    def getlabel(self) -> list[Array]:
        """As `getdata`, for the labels."""
        batch = self._current()
        return [batch[f"label {name}"] for name, _ in self.label]

    def getpad(self) -> int:
        """The filler rows that end the batch, plus the carried rows that open it."""
        return self._current().pad + self._current().carried

    def getindex(self) -> Array:
        """Each row's number in the arrays."""
        index: Array = self._current().index
        return index

    def reset(self) -> None:
        """Go to the next epoch, unless at the start of one. Rows roll over only if the end was reported."""
        if self._has_reported_end:
            self._position = self._session.planner().next_epoch(self._position)
        elif self._position.consumed:
            self._position = Position(self._position.epoch + 1)
        self._batch, self._has_reported_end = None, False

    def hard_reset(self) -> None:
        """As `reset`, and drop the rows that were rolled over."""
        self.reset()
        self._position = Position(self._position.epoch)

    def close(self) -> None:
        """Stop fetching ahead. Batches stay valid."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _current(self) -> Batch:
        if self._batch is None:
            raise StateError("There is no current batch. Call iter_next() first, and check that it is true.")
        return self._batch


def _named(role: str, arrays: Any, default_name: str) -> list[tuple[str, Array]]:
    """Named and sorted as MXNet does, since its users take a batch's arrays by position."""
    if not isinstance(arrays, Mapping):
        listed = [] if arrays is None else arrays if isinstance(arrays, list | tuple) else [arrays]
        names = [f"_{i}_{default_name}" if len(listed) > 1 else default_name for i in range(len(listed))]
        arrays = dict(zip(names, listed, strict=True))
    named = []
    for name in sorted(arrays, key=str):
        try:
            array = as_numpy(arrays[name])
        except ValueError as error:
            raise ConfigError(f"{role} {name!r} can't be made an array. {error}") from None
        if array.ndim == 0:
            raise ConfigError(
                f"{role} {name!r} is a {type(arrays[name]).__name__}, not a dense array with rows. Give "
                "numpy.array(rows), or .toarray() of a sparse one. A list is taken for a list of arrays."
            )
        named.append((name, array))
    return named


def _described(arrays: list[tuple[str, Array]], rows: int | None = None) -> list[tuple[DataDesc, Array]]:
    return [
        (DataDesc(name, (rows or len(array), *array.shape[1:]), array.dtype.newbyteorder("=")), array)
        for name, array in arrays
    ]
