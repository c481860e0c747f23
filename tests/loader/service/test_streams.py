"""A stream on a service's workers, which are killed and added as it is read."""

import itertools
import os
import signal
import sys

import pytest
import yaml

from loader import Loader
from tests.helpers import digest, start
from tests.loader.service.conftest import Service, write_config
from tests.loader.streams import corpus
from tests.loader.streams.test_streams import mixed
from tests.stores import Front, files_in

pytestmark = pytest.mark.ray

TAKE = "[digest(next(batches)) for _ in range(40)]"


def taken(batches):
    return list(map(digest, itertools.islice(batches, 40)))


def test_a_service_holds_a_stream_and_losing_workers_changes_no_byte(tmp_path, cleanup):
    held = yaml.safe_load(corpus.write_config(tmp_path).read_text())
    config = write_config(
        tmp_path, name=(name := f"streams-{os.getpid()}"), workers=2, loaders={"train": held}
    )
    server = start(
        [sys.executable, "-m", "loader", "serve", config], SHARDLOADER_CACHE_DIR=tmp_path / "cache"
    )
    try:
        assert any(line == "train: a stream; tokens\n" for line in server.stdout), server.stderr.read()
        assert any("Ctrl-C stops it" in line for line in server.stdout)
        service = Service(name, {})
        cleanup(service.admin)
        trainer = cleanup(service.remote())
        trainer.do("from tests.helpers import digest; batches = iter(connect(name, 'train'))", name=name)
        assert trainer.get(TAKE) == taken(Loader.from_config(tmp_path / "train.yaml", workers=0))

        data = mixed(tmp_path / "more", f"http://{cleanup(Front(files_in(tmp_path / 'more'))).address}")
        options = {"batch_size": 8, "shuffle": True, "lanes": 4}
        expected = iter(Loader(data, workers=0, **options))
        trainer.do(
            "batches = iter(Loader(data, service=name, **options))", data=data, name=name, options=options
        )
        for count in (2, 3):
            assert trainer.get(TAKE) == taken(expected)
            service.scale(count)
            os.kill(service.pids(count)[0], signal.SIGKILL)
            assert trainer.get(TAKE) == taken(expected)
    finally:
        server.kill()
        server.communicate()
