"""`NameManager`: names for things that were given none."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Self, TypeVar

from workers.common.errors import ConfigError, StateError

Result = TypeVar("Result")

# The scopes that this thread or task is in. They aren't kept in the managers, which threads may share.
_scopes: ContextVar[tuple["NameManager", ...]] = ContextVar("shardloader_name_scopes", default=())
_counting = threading.Lock()


class _Current:
    def __get__(self, instance: object, owner: type) -> "NameManager":
        return (_scopes.get() or (_DEFAULT,))[-1]


class NameManager:
    """Makes names from hints: `loader0`, `loader1`. Subclasses override `get`.

    `NameManager.current` names new loaders and their workers. It is the manager of the innermost `with`
    in this thread or asyncio task, and otherwise one that the whole process shares.

    counter: each hint's next number. It may be changed, and lasts from one scope to the next.
    """

    current = _Current()

    def __init__(self) -> None:
        self.counter: dict[str, int] = {}

    def get(self, name: str | None, hint: str) -> str:
        """`name` if it isn't None or empty, else the hint and its count. Given names may clash with those."""
        if not isinstance(name, str | None) or not isinstance(hint, str):
            raise ConfigError(f"The name is {name!r} and the hint {hint!r}. Give text, or None for the name.")
        if name:
            return name
        with _counting:
            count = self.counter.get(hint, 0)
            self.counter[hint] = count + 1
        return f"{hint}{count}"

    def with_scope(self, body: Callable[[], Result]) -> Result:
        """The result of `body`, called with this manager current."""
        with self:
            return body()

    def __enter__(self) -> Self:
        _scopes.set((*_scopes.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        scopes = _scopes.get()
        if not scopes or scopes[-1] is not self:
            raise StateError(
                "This manager's scope isn't the innermost here. Leave scopes where they were entered."
            )
        _scopes.set(scopes[:-1])


class Prefix(NameManager):
    """Puts `prefix` before every name, given ones too. Of nested prefixes, only the inner applies."""

    def __init__(self, prefix: str) -> None:
        if not isinstance(prefix, str):
            raise ConfigError(f"prefix is {prefix!r}. Give text.")
        super().__init__()
        self.prefix = prefix

    def get(self, name: str | None, hint: str) -> str:
        """The prefix, and then what `NameManager.get` gives."""
        return self.prefix + super().get(name, hint)


_DEFAULT = NameManager()
