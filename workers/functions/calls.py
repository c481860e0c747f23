"""Calls a user's function on a request's rows, so that each row gets the draws that it would get alone.

Seeding the global generators costs more than most functions do. So a group of rows is run with only those
reseeded that the function is known to use. If another has moved by the end, the group is run again.
"""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from workers.common.errors import DataError, RowError, UnreadableError
from workers.common.terminal import warn
from workers.common.threads import in_threads
from workers.functions.base import Instance, UserFunction, Watched, user_traceback
from workers.functions.running import Running

_MOST_ROWS_AT_ONCE = 1024

# Gives the arguments for some rows. Those of an earlier attempt won't do, since the function may change them.
Arguments: TypeAlias = Callable[[range], Any]
Done: TypeAlias = tuple[list[Any], RowError | None]  # the results up to the first error


class _PassingError(RowError):
    """An error of the machine rather than of the record."""


class Calls:
    """`keys` seed the rows' draws. `call` is always given an argument and its key, or its rows' keys.

    The results come some rows at a time, up to the first bad one. `error` is then that row's.
    """

    def __init__(
        self, function: UserFunction, name: str, keys: list[int], locate: Callable[[RowError], DataError]
    ) -> None:
        self.error: DataError | None = None
        self._function = function
        self._name = name
        self._keys = keys
        self._locate = locate
        self._running = Running(self._describe)
        self._row: int | None = None  # the first of the call that is running
        self._others = 0

    @contextmanager
    def running(self, epoch: int) -> Iterator[Instance]:
        try:
            with self._running, self._function.running(epoch) as instance:
                yield instance
        except RowError as bad_row:
            error = self._locate(bad_row)
            self.error = UnreadableError(str(error)) if isinstance(bad_row, _PassingError) else error
            if cause := bad_row.__cause__:  # with its frames, which is where a debugger should stop
                self.error.__cause__, self.error.__traceback__ = cause, cause.__traceback__

    def each(
        self, arguments: Arguments, call: Callable[[Any, int], Any], threads: int = 1
    ) -> Iterator[list[Any]]:
        """A call for each row, in so many threads. `arguments` gives a list."""
        if threads > 1:
            return self._overlapped(arguments, call, threads)
        return self._each(arguments, call, range(len(self._keys)))

    def together(self, arguments: Arguments, call: Callable[[Any, list[int]], Any]) -> Iterator[Any]:
        """A call for many rows, unless the function draws."""
        rows = range(len(self._keys))
        for start in rows[::_MOST_ROWS_AT_ONCE]:
            yield from self._halving(arguments, call, rows[start : start + _MOST_ROWS_AT_ONCE])

    def once_each(self, arguments: list[Any], call: Callable[[Any, int], Any], may_draw: bool) -> None:
        """With every generator reseeded, for arguments that can't be had again. It keeps no results."""

        def seeded(argument: Any, key: int) -> None:
            self._function.seed(key)
            call(argument, key)

        work = functools.partial(
            self._in_turn, seeded if may_draw else call, range(len(arguments)), arguments
        )
        if error := self._function.unwatched(work)[1]:
            raise error

    def _each(
        self, arguments: Arguments, call: Callable[[Any, int], Any], rows: range
    ) -> Iterator[list[Any]]:
        function = self._function
        while rows:
            # The first groups are small, since those are the likeliest to be run again.
            group = rows[: min(max(function.rows_done, 1), _MOST_ROWS_AT_ONCE)]
            watched = self._watched(group, arguments, functools.partial(self._in_turn, call, group), True)
            function.drawn |= watched.drawn
            if len(group) == 1 or not watched.drawn:
                function.rows_done, rows = function.rows_done + len(group), rows[len(group) :]
                yield from _up_to_error(watched.value)

    def _overlapped(
        self, arguments: Arguments, call: Callable[[Any, int], Any], threads: int
    ) -> Iterator[list[Any]]:
        """The threads share the generators, so rows that draw are run again in turn."""
        function, rows = self._function, range(len(self._keys))
        if rows and not function.has_drawn_lately:
            watched = self._watched(rows, arguments, functools.partial(self._in_threads, call, threads, rows))
            if not watched.drawn:
                yield from _up_to_error(watched.value)
                return
            warn(
                f"{self._name} drew from a global generator, so its calls were made again one at a time, "
                "whatever concurrency= says. Draw from a second argument instead, as in fn(record, rng).",
                stacklevel=2,
            )
        function.has_drawn_lately = False
        for row in rows:
            watched = self._alone(row, arguments, call)
            function.has_drawn_lately |= bool(watched.drawn)
            yield from _up_to_error(watched.value)

    def _halving(self, arguments: Arguments, call: Callable[..., Any], rows: range) -> Iterator[Any]:
        """Rows are halved until a failure is one row's."""

        def singly(group: range) -> list[Any]:
            return [arguments(range(row, row + 1)) for row in group]

        def attempt(argument: Any) -> list[Any]:
            self._row, self._others, self._running.called_at = rows.start, len(rows) - 1, time.monotonic()
            try:
                return [call(argument, self._keys[rows.start : rows.stop])]
            except Exception:
                return []

        if len(rows) == 1 or self._function.drawn:
            for done in self._each(singly, lambda argument, key: call(argument, [key]), rows):
                yield from done
            return
        watched = self._watched(rows, arguments, attempt)
        self._function.drawn, self._others = self._function.drawn | watched.drawn, 0
        if watched.value and not watched.drawn:
            yield from watched.value
        else:
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                yield from self._halving(arguments, call, half)

    def _alone(self, row: int, arguments: Arguments, call: Callable[[Any, int], Any]) -> Watched:
        rows = range(row, row + 1)
        return self._watched(rows, arguments, functools.partial(self._in_turn, call, rows))

    def _watched(
        self, rows: range, arguments: Arguments, work: Callable[[Any], Any], is_reseeding: bool = False
    ) -> Watched:
        while True:
            attempt = functools.partial(work, arguments(rows))
            if not (watched := self._function.watched(self._keys[rows.start], attempt, is_reseeding)).is_void:
                return watched

    def _in_turn(self, call: Callable[[Any, int], Any], rows: range, arguments: list[Any]) -> Done:
        done, running, now, reseed = [], self._running, time.monotonic, self._function.reseed
        try:
            for row, argument, key in zip(rows, arguments, self._keys[rows.start : rows.stop], strict=True):
                self._row, running.called_at = row, now()
                reseed(key)
                done.append(call(argument, key))
        except Exception as error:
            return done, self._row_error(rows[len(done)], error)
        return done, None

    def _in_threads(
        self, call: Callable[[Any, int], Any], threads: int, rows: range, arguments: list[Any]
    ) -> Done:
        began: dict[int, float] = {}
        errors: dict[int, RowError] = {}

        def note_oldest() -> None:
            if oldest := next(iter(began.copy().items()), None):
                self._row, self._running.called_at = oldest

        def attempt(row: int) -> Any:
            if errors and row > min(errors.copy()):
                return None
            began[row] = time.monotonic()
            note_oldest()
            try:
                return self._function.unwatched(lambda: call(arguments[row], self._keys[row]))
            except Exception as error:
                errors[row] = self._row_error(row, error)
            finally:
                del began[row]
                note_oldest()

        results, first_bad = in_threads(attempt, rows, threads), min(errors, default=len(rows))
        return results[:first_bad], errors.get(first_bad)

    def _row_error(self, row: int, error: Exception) -> RowError:
        if isinstance(error, RowError):  # about what the function returned
            return RowError(row, error.problem, error.field)
        may_pass = isinstance(error, ConnectionError | TimeoutError | MemoryError)
        problem = f"{self._name} raised {type(error).__name__}.\n{user_traceback(error)}"
        bad_row = (_PassingError if may_pass else RowError)(row, problem)
        bad_row.__cause__ = error
        return bad_row

    def _describe(self) -> str:
        if self._row is None:
            return f"{self._name} is still being set up"
        others = f" and {self._others:,} more" if self._others else ""
        place = str(self._locate(RowError(self._row, ""))).removesuffix(": ")
        return f"{self._name} is still working on {place}{others}"


def _up_to_error(done: Done) -> Iterator[list[Any]]:
    yield done[0]
    if done[1]:
        raise done[1]
