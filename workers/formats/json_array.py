"""A JSON file that is one array, whose objects are the records."""

import re
from collections.abc import Iterator

from workers.common.errors import DataError
from workers.io.content import Content
from workers.native import kernels
from workers.protocol.catalog import Index
from workers.readers.text import BLANKS, Scan, TextContainer, index_of_scans

_State = kernels.JsonArrayState

_NO_OBJECT = "has something other than an object in its array. Make each item an object with named values."
_PROBLEMS = {
    _State.BEFORE: "doesn't begin with [, so it is no JSON array. Leave out format=.",
    _State.FIRST: _NO_OBJECT,
    _State.NEXT: _NO_OBJECT,
    _State.BETWEEN: "has no comma after an object of its array. Correct it, or write the file again.",
    _State.AFTER: "has more after the end of its array. Join the arrays, as `jq -s add` does.",
}


def _recognises(content: Content) -> bool:
    return re.match(BLANKS + rb"\[\s*(\{|\]\s*\Z)", content.head) is not None


class _JsonArray(TextContainer):
    def index(self, content: Content) -> Index:
        return index_of_scans(content, _scans(content))


def _scans(content: Content) -> Iterator[Scan]:
    scanner, size = kernels.JsonArrayScanner(), 0
    for piece in content.pieces():
        starts, lines, is_sound = scanner.scan(piece)
        if not is_sound:
            raise DataError(_PROBLEMS[scanner.state], path=content.path, line=scanner.line)
        yield starts, lines, (size := size + len(piece))
    if scanner.state is not _State.AFTER:
        problem = "ends within its JSON array, so it is cut off, or a quote or brace has no partner"
        raise DataError(f"{problem}. Copy or write it again.", path=content.path, line=scanner.line)


JSON_ARRAY = _JsonArray("json", kernels.Framing.ARRAY_ITEM, _recognises, lambda payloads: ["json"])
