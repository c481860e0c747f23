"""The secret that outside trainers show to a service."""

import hashlib
import os
import re

from workers.common.errors import ConfigError

VARIABLE = "SHARDLOADER_SERVICE_TOKEN"


def checked_token(given: object) -> str:
    """By default from the environment. No message shows it."""
    token = os.environ.get(VARIABLE, "") if given is None else given
    if not isinstance(token, str) or not token.strip():
        raise ConfigError(
            f"A service that listens, and its trainers, need a token. Set {VARIABLE} on both sides to the "
            "same secret, such as one from `openssl rand -hex 32`."
        )
    if not re.fullmatch(
        r"[!-~]{16,1024}", token := token.strip()
    ):  # a file's last line break is no part of it
        raise ConfigError(
            "The token must have 16 to 1,024 characters of ASCII, with no spaces. `openssl rand -hex 32` "
            "makes one."
        )
    return token


def digest_of_token(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
