"""Files written by the real tools, where they are at hand."""

import json

import pytest

from tests.helpers import ROOT

REFERENCE = ROOT.parent / "shared" / "reference"

needs_reference = pytest.mark.skipif(not REFERENCE.exists(), reason="the reference files are absent")


def reference_cases(is_wanted):
    """Parameters (path, expected) for each file whose expectations pass the test."""
    found = []
    for path in sorted(REFERENCE.rglob("*.expected.json")):
        if is_wanted(expected := json.loads(path.read_text())):
            name = str(path.relative_to(REFERENCE)).removesuffix(".expected.json")
            found.append(pytest.param(path.parent / expected["file"], expected, id=name))
    assert found or not REFERENCE.exists()
    return found or [pytest.param(None, None, marks=needs_reference)]
