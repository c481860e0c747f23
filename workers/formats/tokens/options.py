"""What `Dataset.tokens` was told, as the text that an `Opening` carries."""

import json
from typing import Any, NamedTuple

import numpy as np

from workers.common.arguments import whole_number
from workers.common.errors import ConfigError

_PREFIX = "tokens "
_LONGEST = 2**31 - 1


class TokenOptions(NamedTuple):
    length: int | None = None
    stride: int | None = None
    dtype: str | None = None
    eos: int | None = None

    @property
    def text(self) -> str:
        return _PREFIX + json.dumps(self)


def is_for_tokens(text: str) -> bool:
    return text.startswith(_PREFIX)


def parsed(text: str) -> TokenOptions:
    return TokenOptions(*json.loads(text.removeprefix(_PREFIX))) if text else TokenOptions()


def checked(length: Any, stride: Any, dtype: Any, eos: Any) -> TokenOptions:
    if length is None and (stride is not None or eos is not None):
        raise ConfigError(f"{'eos' if stride is None else 'stride'} is for windows. Give length= as well.")
    if length is not None and (length := whole_number("length", length, least=1)) > _LONGEST:
        raise ConfigError(f"length is {length:,}. Give at most {_LONGEST:,}.")
    return TokenOptions(
        length,
        length if stride is None else whole_number("stride", stride, least=1),
        None if dtype is None else _type_name(dtype),
        None if eos is None else whole_number("eos", eos),
    )


def _type_name(given: Any) -> str:
    try:
        dtype = np.dtype(given)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "biu" or not dtype.isnative:
        raise ConfigError(
            f"dtype is {given!r}. Give that of the stored tokens, such as 'uint16' or 'uint32'."
        )
    return str(dtype.name)
