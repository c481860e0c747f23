"""Has cloudpickle copy the functions and classes of modules that another process can't import."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

# The script has the second name in a process that multiprocessing has spawned.
SCRIPT_NAMES = ("__main__", "__mp_main__")

_registering = threading.RLock()


@contextmanager
def by_value(modules: Iterable[ModuleType] = ()) -> Iterator[None]:
    """Those and the script. The registry is shared with the user's own code, so it is left as it was."""
    import cloudpickle

    script = [m for name in SCRIPT_NAMES if getattr(m := sys.modules.get(name), "__name__", None) == name]
    with _registering:
        registered = cloudpickle.list_registry_pickle_by_value()
        added = [m for m in (*modules, *script) if m and m.__name__ not in registered]
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)
