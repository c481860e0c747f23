"""Settings that scripts make in other libraries, and that a forked worker would have inherited."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

# Each one's default as text, by module and name. A name that begins with "get_" is a function, and has a
# "set_" to go with it.
_DEFAULTS = {
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"): "False",
    ("PIL.Image", "MAX_IMAGE_PIXELS"): "89478485",
    ("PIL.PngImagePlugin", "MAX_TEXT_CHUNK"): "1048576",
    ("torch", "get_default_dtype"): "torch.float32",
}

Settings: TypeAlias = dict[tuple[str, str], Any]


def library_settings() -> Settings:
    """Only those that were changed, since cache keys hold them and mustn't depend on what is imported."""
    found = {key: _get(sys.modules[key[0]], key[1]) for key in _DEFAULTS if key[0] in sys.modules}
    return {key: value for key, value in found.items() if str(value) != _DEFAULTS[key]}


@contextmanager
def applied(settings: Settings) -> Iterator[None]:
    """They are undone afterwards, since a worker may serve other jobs."""
    with ExitStack() as undo:
        for (module_name, name), value in settings.items():
            module = sys.modules.get(module_name) or importlib.import_module(module_name)
            if (before := _get(module, name)) != value:
                undo.callback(_set, module, name, before)
                _set(module, name, value)
        yield


def _get(module: Any, name: str) -> Any:
    return getattr(module, name)() if name.startswith("get_") else getattr(module, name)


def _set(module: Any, name: str, value: Any) -> None:
    if name.startswith("get_"):
        getattr(module, name.replace("get_", "set_"))(value)
    else:
        setattr(module, name, value)
