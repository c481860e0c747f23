"""A real trainer process that a test drives line by line, since one process can join only one Ray."""

import itertools
import subprocess
import sys
import time
from multiprocessing.connection import Connection, Pipe

from tests.helpers import digest, environment
from tests.internals import dispatcher_of

PREAMBLE = """
import itertools, os, time
from loader import *
from tests.helpers import MIXED_FIELDS, digest, digests, eventually
from tests.remote import take, use_all
"""


class Remote:
    """`do` runs statements there, and `get` an expression. An exception is raised here."""

    def __init__(self, prefix=(), **variables):
        self._pipe, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, "-m", "tests.remote", str(theirs.fileno())],
                env=environment(**variables),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self.process.pid

    def do(self, code, **names):
        self._pipe.send(("exec", code, names))
        self.result()

    def get(self, code, **names):
        self.begin(code, **names)
        return self.result()

    def begin(self, code, **names):
        self._pipe.send(("eval", code, names))

    def result(self):
        assert self._pipe.poll(120), "the process did not answer"
        error, value = self._pipe.recv()
        if error:
            raise error
        return value

    def end(self):
        self.process.kill()
        self.process.wait()
        self._pipe.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.end()


def take(batches, count):
    return [digest(batch) for batch in itertools.islice(batches, count)]


def use_all(loader, batches, count):
    """Take batches until that many workers, and no others, are in use. Gives the batches' digests."""
    seen = take(batches, 1)
    handles = dispatcher_of(loader).handles
    while not len(handles.ready(needs_trees=True)) == len(handles.workers) == count:
        seen += take(batches, 1)
        time.sleep(0.01)
    return seen


def main():
    pipe, scope = Connection(int(sys.argv[1])), {}
    exec(PREAMBLE, scope)
    while True:
        mode, code, names = pipe.recv()
        scope.update(names)
        try:
            pipe.send((None, eval(compile(code, "<test>", mode), scope)))
        except Exception as error:
            pipe.send((error, None))


if __name__ == "__main__":
    main()
