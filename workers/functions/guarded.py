"""Runs a user's function in threads, and stops it before it uses a global generator.

The trainer draws from those generators at the same time, so they can't be seeded or watched for changes.
Each library's draws are intercepted in the function's own thread instead.
"""

import functools
import importlib
import random
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from workers.common.errors import ConfigError
from workers.functions.base import Instance, Instances, UserFunction, Watched
from workers.functions.code import Code
from workers.functions.seeded import torch_generator

_PYTHONS_GENERATOR: object = getattr(random.random, "__self__", None)
_ONLY_READING = ("getstate", "get_state", "initial_seed")
_TORCH_DRAWS = re.compile(
    r"rand(n|int|perm)?(_like)?|(bernoulli|normal|rrelu)_?|multinomial|poisson|binomial|gumbel_softmax"
    r"|(\w+_)?(uniform|normal|random|exponential|geometric|cauchy|orthogonal)_|_standard_gamma|_sample_dirichlet"
    r"|\w*dropout\w*"
)

_guard = threading.local()  # `is_on` while a function runs, and `draw` once it has tried one


class _Draw(BaseException):
    """Not an Exception, so that the function's own handlers let it pass."""


class GuardedFunction(UserFunction):
    """Each thread has its own copy of the function, as each Ray worker has, unless it can't be pickled."""

    def __init__(self, code: Code) -> None:
        super().__init__(code)
        self._local = threading.local()

    @contextmanager
    def running(self, epoch: int) -> Iterator[Instance]:
        instances = vars(self._local).setdefault("instances", Instances(self.code))
        try:
            with instances.in_use(epoch, _guarded_instance) as instance:
                yield instance
        except _Draw as draw:
            raise ConfigError(
                f"{self.code.name} uses the global generator of {draw}, which threads share with the "
                "trainer, so its results could not be repeated. Use executor='ray' or, in a map, draw from "
                "a second argument, as in lambda record, rng: {'x': rng.random()}."
            ) from None

    def watched(self, key: int, work: Callable[[], Any], is_reseeding: bool = False) -> Watched:
        return _guarded(work)

    def unwatched(self, work: Callable[[], Any]) -> Any:
        return _guarded(work).value


def _guarded_instance(code: Code) -> Instance:
    while (made := _guarded(lambda: Instance(code))).is_void:
        pass
    instance: Instance = made.value
    return instance


def guard_numpy() -> None:
    """In the trainer's thread. The generator and its state stay as they are, and only its lock changes."""
    _guard_bits(np.random.mtrand._rand._bit_generator)


@functools.lru_cache(1)
def _guard_bits(bits: Any) -> None:
    # NumPy's functions are invisible to a profiler, but each takes the lock that the generator came with.
    stand_in: Any = SimpleNamespace(capsule=bits.capsule, lock=_GuardedLock(bits.lock))
    state = np.random.get_state(legacy=False)
    np.random.mtrand.set_bit_generator(stand_in)
    np.random.mtrand._rand._bit_generator = bits
    np.random.set_state(state)


class _GuardedLock:
    def __init__(self, lock: Any) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        if getattr(_guard, "is_on", False):
            _refuse("NumPy")
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


def _guarded(work: Callable[[], Any]) -> Watched:
    torch, profiler, tracer = torch_generator(), sys.getprofile(), sys.gettrace()
    libraries = {id(_PYTHONS_GENERATOR): "the random module"} | ({id(torch): "torch"} if torch else {})

    def check_call(frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call":
            owner, name = called.__self__, called.__name__
        elif event == "call" and frame.f_globals is vars(random):  # `gauss` keeps some state in Python
            owner, name = frame.f_locals.get("self"), frame.f_code.co_name
        else:
            return
        if id(owner) in libraries and name not in _ONLY_READING:
            # Python drops a profiler that raises. This puts it back, in case the function goes on.
            sys.settrace(lambda *_: None)
            (frame if called else frame.f_back or frame).f_trace = lambda *_: sys.setprofile(check_call)
            _refuse(libraries[id(owner)])

    with _torch_guard()() if torch else nullcontext():
        _guard.is_on, _guard.draw = True, None
        sys.setprofile(check_call)
        try:
            returned = work()
        finally:
            sys.setprofile(profiler)
            _guard.is_on = False
            if _guard.draw:  # even if the function caught it
                sys.settrace(tracer)
                raise _guard.draw
    return Watched(returned, is_void=torch_generator() is not torch)


@functools.cache
def _torch_guard() -> Any:
    class Guard(importlib.import_module("torch.overrides").TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            options = kwargs or {}
            may_draw = options.get("generator") in (None, torch_generator()) and options.get("training", True)
            if may_draw and _TORCH_DRAWS.fullmatch(getattr(function, "__name__", "")):
                _refuse("torch")
            return function(*args, **options)

    return Guard


def _refuse(library: str) -> NoReturn:
    _guard.draw = _Draw(library)
    raise _guard.draw
