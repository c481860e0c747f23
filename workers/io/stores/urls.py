"""Takes URLs apart, and keeps the credentials in them out of sight."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote, unquote

_SCHEME = r"[A-Za-z][A-Za-z0-9+.:-]+://"
# A secret key is often pasted with its slashes unescaped. After a colon, only a port rules one out.
_USER = r"[^/:@\s]*(?::(?![0-9]+/)[^@\s]*)?(?:@[^/@\s]*)*"
# A question mark is a wildcard unless an option follows it.
_QUERY = r"\?(?=[\w.%-]+=)"

_URL = re.compile(rf"({_SCHEME})(?:({_USER})@)?(.*?)(?:{_QUERY}(.*))?", re.DOTALL)
_SHORTEST_SECRET = 4


class Parts(NamedTuple):
    scheme: str
    user: str  # with any password
    path: str  # with the host or bucket
    query: str


def split_url(text: str) -> Parts | None:
    """None for a path."""
    match = _URL.fullmatch(text)
    return Parts(match[1][:-3].lower(), match[2] or "", match[3], match[4] or "") if match else None


def without_credentials(text: str, secrets: Iterable[str] = ()) -> str:
    """With `***` for these, and for the user and query of every URL."""
    forms = {form for secret in secrets for form in (secret, unquote(secret), quote(secret, safe=""))}
    for form in sorted(forms, key=len, reverse=True):
        if len(form) >= _SHORTEST_SECRET:
            text = text.replace(form, "***")
    text = re.sub(rf"({_SCHEME}){_USER}@", r"\1***@", text)
    return re.sub(rf"{_QUERY}[^\s'\"]*", "?***", text)
