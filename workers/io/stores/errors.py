"""What a store raises to tell `with_retries` more than that an attempt failed."""

from collections.abc import Mapping

from workers.common.errors import UnreadableError

_STATUS_ERRORS = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError, 410: FileNotFoundError}


class LastingError(OSError):
    """Asking again wouldn't help."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem)
        self.remedy = remedy


class DeniedError(LastingError, PermissionError):
    """With a closer remedy than the store's usual advice."""


class BusyError(OSError):
    """The store asks for fewer requests, and for none in the next `seconds`."""

    def __init__(self, problem: str, seconds: float = 0.0) -> None:
        super().__init__(problem)
        self.seconds = seconds


class ThrottledError(UnreadableError):
    """A store was busy for all the time allowed, so an executor need not try again."""


def replaced() -> LastingError:
    return LastingError("it was replaced while it was read", "Leave files unchanged while they are read.")


def error_of(status: int, headers: Mapping[str, str], problem: str) -> OSError:
    """For an HTTP reply that is a failure. The names of `headers` are in lower case, or of any case."""
    seconds = _retry_after(headers.get("retry-after"))
    if status in (429, 503) or (seconds is not None and status not in (404, 410)):
        return BusyError(problem, seconds or 0.0)
    return _STATUS_ERRORS.get(status, OSError)(problem)


def _retry_after(text: str | None) -> float | None:
    from urllib3 import Retry, exceptions

    try:
        return Retry().parse_retry_after(text) if text else None
    except (exceptions.InvalidHeader, ValueError, OverflowError):
        return None
