"""Each release's pickles of outside loaders, and its protocol. fixtures/record_outside.py says how."""

import json
import pickle

import pytest

from tests.fixtures.record import HERE, copy_data, replaced, steps
from tests.fixtures.record_outside import ADDRESS_MARK, TOKEN, answers
from tests.remote import Remote

pytestmark = pytest.mark.ray


def within(kept, found):
    """What was found, less any keys that have been added since."""
    if isinstance(kept, dict) and isinstance(found, dict):
        return {key: within(kept[key], found[key]) for key in kept.keys() & found.keys()}
    return found


def test_pickled_loaders_go_on_and_plain_clients_get_the_same_answers(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_SERVICE_TOKEN", TOKEN)
    cases = sorted(HERE.glob("releases/*/outside/*.json"))
    assert cases
    with Remote() as process:
        process.do(
            "from tests.fixtures.record_outside import served; service = served(folder)",
            folder=copy_data(tmp_path / "data"),
        )
        address = process.get("service.url").split("/")[2]
        for case in cases:
            kept = json.loads(case.read_text())
            with pickle.loads(
                replaced(case.with_suffix(".pickle").read_bytes(), ADDRESS_MARK, address)
            ) as outside:
                assert steps(outside.forever()) == kept["after"]
            assert within(kept["answers"], answers(address, case.stem)) == kept["answers"]
