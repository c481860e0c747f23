"""`Loader`: a trainer's iterator over a dataset."""

import copy
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from loader.batch import Batch, Output
from loader.batching import Batching
from loader.dataset import Dataset, tree_of
from loader.datasets.arguments import checked_function
from loader.descriptions import DataDesc
from loader.interop.ranks import Rank, rank_or_group
from loader.naming import NameManager
from loader.plans.planner import LastBatch
from loader.prefetch.collate import Delivery
from loader.sessions import session_for
from loader.sessions.base import Changes, Session
from loader.sessions.tree import TreeSession
from loader.settings import Collation, ExecutorName, OnError, Settings, TransportName
from loader.state.cursor import Cursor, Loop
from loader.state.sampler import Sampler
from workers.common.arguments import explains_misspelling, whole_number
from workers.common.errors import ConfigError
from workers.functions.code import packed
from workers.io.stores.retry import DEFAULT_TIMEOUT


class Loader:
    """Batches of a dataset for one trainer. Each `for` loop runs an epoch. A context manager; picklable.

    batch_size: rows per step for this trainer.
    shuffle, seed: a different permutation of all the records in each epoch, the same on all ranks.
    last_batch: what becomes of the records that don't fill a step. "pad" fills it with masked rows,
        "discard" leaves them out, and "roll_over" opens the next epoch with them.
    shuffle_window: over how many records the shuffle mixes. By default all, unless the files are remote or
        can't be read at random; then about 1 GiB of them. The workers hold about two windows.
    lanes: cuts each epoch into so many parts, each with its own window, so that a rank reads only its share
        of the shards. Give the number of ranks, or "auto" for that at first use, which is a stream's default.
    batching: `Buckets`, `TokenBudget`, `Packed` or `GroupBy`, to form batches by a field's length or value.
    steps_per_epoch: cuts a stream into epochs of so many steps. By default it has one, which never ends.
    collate: a function that makes a batch of a list of records, in the workers. The loop then yields what it
        returns, and `current` says which records those were.
    rank, world_size: by default found at first use, from Ray Train, torch.distributed, or RANK and
        WORLD_SIZE; else 0 of 1. Processes with the same rank get the same batches. rank="auto" also
        asks JAX, torch XLA, MPI, Slurm and SageMaker.
    group: a data-parallel process group of torch.distributed, to take the rank and world size from.
    workers: how many Ray actors or threads decode; by default one for each core at hand. 0 is inline.
    service: the name of a running service, whose workers to use: up to `workers` of them, or 32.
    job: a name that this job's ranks share; by default found from Ray Train, or MASTER_ADDR and
        MASTER_PORT. Jobs get equal shares of the workers, and a job's ranks are checked to agree.
    name: for stats, logs and `loader status`. It goes through `NameManager.current`, which makes one up.
    output: "numpy", "torch" or "arrow". None of them copies numbers.
    on_error: "raise" stops at a bad record. "skip" gives a zeroed, masked row in its place, so that ranks
        stay in step, and lists it in `stats()`. "replace" gives a good record in its place, and lists it too.
    max_skipped: the bad records that this rank may meet in one epoch: a number, a share, or None for any.
    prefetch: the memory for batches not yet delivered, in bytes or as "512MiB".
    cache: memory on each node for decoded images, so that later epochs skip decoding. As "8GiB".
    disk_cache: space on each node's disk for remote bytes, so that they are fetched once. As "500GiB".
    timeout: seconds to wait for the workers before raising a WorkerError.
    transport: "auto" uses shared memory where it can; "object_store" always goes through Ray's.
    executor: where records are decoded. "ray" uses worker processes, "threads" uses threads of this process,
        and "inline" uses the calling thread, with no prefetching. All give the same batches.

    Nothing starts before first use. One thread at a time may use a loader.
    """

    batch_sampler = None  # Lightning reads this from whatever has a `sampler`

    @explains_misspelling
    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        last_batch: LastBatch = "pad",
        shuffle_window: int | None = None,
        lanes: int | Literal["auto"] | None = None,
        batching: Batching | None = None,
        steps_per_epoch: int | None = None,
        rank: Rank = None,
        world_size: int | None = None,
        group: Any = None,
        workers: int | None = None,
        service: str | None = None,
        job: str | None = None,
        name: str | None = None,
        output: Output = "numpy",
        on_error: OnError = "raise",
        max_skipped: int | float | None = 100,
        prefetch: int | str | None = None,
        cache: int | str | None = None,
        disk_cache: int | str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        transport: TransportName = "auto",
        executor: ExecutorName = "ray",
        collate: Callable[..., Any] | Collation | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise ConfigError(
                f"dataset is a {type(dataset).__name__}. Give a Dataset, as in Dataset(files) or "
                "Dataset.from_indexable(dataset)."
            )
        if not isinstance(name, str | None):
            raise ConfigError(f"name is {name!r}. Give text, or leave it out.")
        rank, world_size = rank_or_group(rank, world_size, group)
        if not isinstance(collate, Collation | None):
            collate = Collation(packed(checked_function("collate", collate)))
        settings = Settings(
            batch_size,
            shuffle or tree_of(dataset).is_sampled,
            seed,
            last_batch,
            rank,
            world_size,
            workers,
            output,
            on_error,
            max_skipped,
            prefetch,
            timeout,
            transport,
            service,
            job,
            NameManager.current.get(name, "loader"),
            shuffle_window,
            cache,
            batching=batching,
            executor=executor,
            collate=collate,
            lanes=lanes,
            disk_cache=disk_cache,
            steps_per_epoch=steps_per_epoch,
        )
        self.__setstate__((dataset, settings, None))

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """From a YAML file with the constructors' keys. `overrides` replace the loader's options in it."""
        from loader.config.loaders import build

        return build(cls, path, overrides)

    def __getstate__(self) -> tuple[Dataset, Settings, Cursor]:
        return self._dataset, self._session.settings_at(self._cursor.position), copy.deepcopy(self._cursor)

    def __setstate__(self, state: tuple[Dataset, Settings, Cursor | None]) -> None:
        self._dataset, self._settings, cursor = state
        self._current: Batch | None = None
        self._session = self._new_session()
        self._cursor = cursor or self._session.new_cursor()
        rolls_over, goes_by_length = self._settings.last_batch == "roll_over", bool(self._settings.batching)
        self._sampler = Sampler(self._cursor, self._session.planner, rolls_over, goes_by_length)
        weakref.finalize(self, self._session.close)

    def __repr__(self) -> str:
        return f"<Loader of {self._dataset!r}, batch_size={self.batch_size}, epoch={self.epoch}>"

    @property
    def name(self) -> str:
        """As it appears in stats, logs and `loader status`."""
        return self._settings.name

    @property
    def dataset(self) -> Dataset:
        """The one that it was given."""
        return self._dataset

    @property
    def batch_size(self) -> int:
        """This trainer's rows in a step; with `TokenBudget`, the most."""
        return self._settings.batch_size

    @property
    def current(self) -> Batch | None:
        """With `collate`, the latest step's `index`, `mask`, `global_count` and so on, with no fields."""
        return self._current

    @property
    def shuffle_window(self) -> int:
        """The one in force, in records: at most all of a lane's."""
        return self._session.shuffle_window()

    @property
    def lanes(self) -> int:
        """How many are in force."""
        return self._session.lanes

    @property
    def default_bucket_key(self) -> Any:
        """With `Buckets`, the largest `bucket_key` that a batch can have."""
        return self._session.default_bucket_key()

    @property
    def epoch(self) -> int:
        """The epoch that is running or, between loops, comes next."""
        return self._cursor.position.epoch

    @property
    def remaining(self) -> int:
        """The steps of `epoch` that are still to come."""
        self._session.require_length()
        return self._session.planner().steps_left(self._cursor.position)

    @property
    def sampler(self) -> Sampler:
        """For frameworks, such as Lightning, that announce epochs by `loader.sampler.set_epoch`."""
        return self._sampler

    def __len__(self) -> int:
        """All the steps of `epoch`: the same on every rank, and fixed during a loop."""
        self._session.require_length()
        return self._sampler.steps_in_epoch()

    def describe(self) -> list[DataDesc]:
        """Each field's name, shape and type in a batch, without reading one. None is an axis that varies."""
        return self._session.describe()

    def total_steps(self, epochs: int) -> int:
        """The steps in the first `epochs` epochs if each runs to its end, wherever the loader stands."""
        self._session.require_length()
        return self._session.planner().total_steps(whole_number("epochs", epochs))

    def __iter__(self) -> Iterator[Any]:
        """One epoch. Nothing changes until the first batch is asked for."""
        return _Batches(self, endless=False)

    def forever(self) -> Iterator[Any]:
        """One loop that goes on through the epochs, for training by steps."""
        return _Batches(self, endless=True)

    def reset(self) -> None:
        """Go to the next epoch, unless at the start of one. A carry is kept unless steps are skipped."""
        self._cursor.reset(self._session.planner)

    def hard_reset(self) -> None:
        """As `reset`, and drop the records that were rolled over."""
        self._cursor.reset(self._session.planner, keep_carry=False)

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop run `epoch`, keeping a carry or restored position that belongs to it."""
        self._cursor.set_epoch(whole_number("epoch", epoch), self._session.planner)

    def skip(self, steps: int) -> None:
        """Move on by so many steps without delivering them, in a loop or before one. Call it on all ranks."""
        self._cursor.skip(whole_number("steps", steps), self._session.planner())

    def batch_at(self, step: int, epoch: int | None = None) -> Any:
        """This rank's batch of any step, without moving the loader.

        The step counts through all the epochs or, as `Batch.step` does, within the `epoch` that is given.
        """
        step, epoch = whole_number("step", step), None if epoch is None else whole_number("epoch", epoch)
        self._session.prepare()
        return self._handed(
            self._session.fetch(self._session.position_of(step, epoch, self._cursor.position))
        )

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered: plain JSON, taken without Ray.

        It is equal on all ranks, but for a stream's `marks`.
        """
        return self._session.save(self._cursor.position_to_save)

    def load_state_dict(
        self,
        state: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        allow_changes: bool = False,
        exclude: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
    ) -> None:
        """Make the next loop continue from a saved position, at any batch size, world size or workers.

        state: any rank's, or a list of the ranks', from which a stream resumes more quickly.
        allow_changes: lets a stream or a mix with names go on with other weights or sources.
        exclude: with that, paths or patterns of files to leave out from here on.
        """
        if exclude and not allow_changes:
            raise ConfigError("exclude changes the data. Give allow_changes=True as well.")
        is_list = isinstance(state, list | tuple) and all(isinstance(each, Mapping) for each in state)
        states: Any = state if is_list and state else [state]
        self._cursor.restore(*self._session.load(states, Changes(bool(allow_changes), exclude)))

    def split(self, n: int) -> list[Self]:
        """Loaders for ranks 0 to n - 1, each starting where this one stands, to hand to n trainers."""
        n = whole_number("n", n, least=1)
        if self._settings.rank not in (None, 0, "auto") or self._settings.world_size not in (None, 1):
            raise ConfigError(
                "This loader is already one of several. Split one made without rank, world_size and group."
            )
        loaders = [type(self).__new__(type(self)) for _ in range(n)]
        for rank, part in enumerate(loaders):
            dataset, settings, cursor = self.__getstate__()
            part.__setstate__((dataset, replace(settings, rank=rank, world_size=n), cursor))
        return loaders

    def stats(self) -> dict[str, Any]:
        """Counters since this loader was made or unpickled, and a `verdict` on what sets its pace."""
        return self._session.stats()

    def close(self) -> None:
        """Stop fetching and free the memory for it. Delivered batches stay valid, and so does the state."""
        self._session.close()

    def _new_session(self) -> Session:
        return session_for(tree_of(self._dataset), self._settings)

    def _handed(self, delivery: Delivery) -> Any:
        if not self._session.collates:
            return delivery.batch
        self._current = delivery.batch
        return delivery.collated

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Batches(Iterator[Any]):
    def __init__(self, loader: Loader, endless: bool) -> None:
        self._loader = loader  # which closes when nothing refers to it
        self._endless = endless
        self._loop: Loop | None = None

    def __next__(self) -> Any:
        cursor, session, loop = self._loader._cursor, self._loader._session, self._loop
        if loop is None:
            session.prepare()
            self._planner = session.planner()
            loop = self._loop = cursor.begin_loop(self._planner)
            self._epoch = cursor.position.epoch
        if loop.ended:
            raise StopIteration
        cursor.check_current(loop)
        if loop.delivered == 1:
            session.compare_ranks()
        if not self._endless and cursor.position.epoch != self._epoch:  # by `skip`
            loop.ended = True
            raise StopIteration
        while self._planner.steps_left(cursor.position) == 0:
            session.check_ranks(waits=True)
            if self._endless:
                session.require_steps(cursor.position.epoch)
            cursor.finish_epoch(self._planner)
            if not self._endless:
                loop.ended = True
                raise StopIteration
        delivery = session.take(cursor.position)
        cursor.deliver(loop, delivery.after)
        return self._loader._handed(delivery)

    def __del__(self) -> None:
        if self._loop is not None:
            self._loader._cursor.leave_loop(self._loop)


def session_of(loader: Loader) -> Session:
    """For the rest of this package."""
    return loader._session


def settings_of(loader: Loader) -> Settings:
    """For the rest of this package."""
    return loader._settings


def tree_session_of(loader: Loader) -> TreeSession:
    """As `session_of`, for a loader whose dataset is in this process."""
    assert isinstance(loader._session, TreeSession)
    return loader._session


def with_cursor(loader: Loader, cursor: Cursor) -> Loader:
    """For the rest of this package: an unused loader that moves this cursor in place of its own."""
    loader.__setstate__((loader._dataset, loader._settings, cursor))
    return loader
