"""Which answers are worth asking for again."""

from workers.common.errors import UnreadableError
from workers.protocol.messages import Result


def is_unreadable(answer: object) -> bool:
    """Whether an error, a result or a list of results says that the system failed to read a file."""
    if isinstance(answer, list):
        return any(map(is_unreadable, answer))
    return isinstance(answer.error if isinstance(answer, Result) else answer, UnreadableError)
