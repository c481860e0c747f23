"""Turns a path or URL that was found in data into a file to read, if it stays where the user has allowed."""

import functools
import os
import posixpath
import re
from collections.abc import Sequence
from urllib.parse import quote, unquote

from workers.common.errors import DataError
from workers.io import folders
from workers.io.stores.base import Url
from workers.io.stores.open import url_of
from workers.io.stores.urls import Parts, split_url, without_credentials

_WEB = ("http", "https")


class Locator:
    """For one request, since it remembers where the links among folders lead."""

    def __init__(self, allowed: Sequence[str]) -> None:
        self._allowed = allowed
        self._real = functools.cache(os.path.realpath)

    def locate(self, value: str, root: str | None) -> str:
        """Raises a DataError, which has no place yet, before anything is opened."""
        if "\0" in value:
            raise DataError(f"is {value!r:.200}, which is no path. Correct it.")
        if value.lower().startswith("file://"):
            value = unquote(value[len("file://") :].removeprefix("localhost"))
        trusted = [*filter(None, [root]), *self._allowed]
        if parts := split_url(value):
            return _url(value, parts, root, trusted)
        if root is None and not os.path.isabs(value):
            raise DataError(f"is {value!r:.200}, a relative path. Say where it starts, with File's root=.")
        if isinstance(root, Url) and not os.path.isabs(value):
            return _in_store(value, root, trusted)
        return self._on_disk(value, root, trusted)

    def _on_disk(self, value: str, root: str | None, trusted: Sequence[str]) -> str:
        folder, name = os.path.split(os.path.join(root or "", value))
        path = os.path.join(self._real(folder), name)
        if name in ("", ".", "..") or os.path.islink(path):
            path = os.path.realpath(path)
        local = (self._real(each) for each in trusted if not isinstance(each, Url))
        if not any(os.path.join(path, "").startswith(os.path.join(each, "")) for each in local):
            raise _outside(value, path, root)
        return path


def _in_store(value: str, root: Url, trusted: Sequence[str]) -> str:
    scheme, _, start = _prefix(root).partition("://")
    # Quoted, so that a server can't take a name for a query or for escaped dots.
    text = f"{scheme}://" + posixpath.normpath(
        start + (quote(os.fsencode(value)) if scheme in _WEB else value)
    )
    if (holder := _holder(text, trusted)) is None or _has_parent_step(text):
        raise _outside(value, text, root)
    return _within(holder, text)


def _url(value: str, parts: Parts, root: str | None, trusted: Sequence[str]) -> str:
    text, shown = f"{parts.scheme}://{parts.path}", without_credentials(value)
    # A store's options can name another server.
    if parts.user or (parts.query and parts.scheme not in _WEB):
        raise DataError(f"is {shown!r:.200}, with a user or options. Give those in File's root= or allow=.")
    if _has_parent_step(parts.path):
        raise DataError(f"is {shown!r:.200}, a URL with '..' in it. Write it without that.")
    if (holder := _holder(text, trusted)) is None:
        raise _outside(shown, text, root)
    return url_of(value) if parts.query else _within(holder, text)


def _has_parent_step(path: str) -> bool:
    """As any server might read it."""
    return ".." in re.split(r"[/\\]", unquote(path))


def _prefix(folder: Url) -> str:
    """What the URLs within it begin with. That leaves out the mark of its query."""
    text = re.sub(r"#[0-9a-f]{8}$", "", folder)
    return text if text.endswith("/") else f"{text}/"


def _holder(text: str, trusted: Sequence[str]) -> Url | None:
    return next((each for each in trusted if isinstance(each, Url) and text.startswith(_prefix(each))), None)


def _within(holder: Url, text: str) -> str:
    """With the holder's credentials, unless that is a whole scheme."""
    return folders.below(holder, text.removeprefix(_prefix(holder))) if holder.key else url_of(text)


def _outside(value: str, target: str, root: str | None) -> DataError:
    leads = "" if target == value else f"leads to {target!r:.200} and "
    where = "in no folder that is allowed" if root is None else f"outside {str(root)!r}"
    return DataError(
        f"is {value!r:.200}, which {leads}is {where}. If you trust the data, give File "
        f"allow={posixpath.dirname(target)!r:.200}."
    )
