"""The options of a loader that an outside trainer may override, as JSON."""

from collections.abc import Iterable, Mapping
from typing import Any

from loader.batching import BATCHINGS
from loader.settings import Settings
from workers.common.errors import ConfigError, suggest

# The service is sent these. None of them can name a file, a URL or code.
SENT = (
    "batch_size",
    "shuffle",
    "seed",
    "last_batch",
    "shuffle_window",
    "lanes",
    "batching",
    "steps_per_epoch",
    "on_error",
    "workers",
    "prefetch",
    "timeout",
)
# The trainer applies these itself. The service holds defaults for them.
APPLIED = ("output", "max_skipped")

_ONLY_HELD = ("dataset", "collate", "cache", "disk_cache", "transport", "executor", "service")


def check_names(names: Iterable[str], allowed: Iterable[str]) -> None:
    for name in sorted(set(names) - set(allowed)):
        if name in _ONLY_HELD:
            raise ConfigError(
                f"{name} can't be overridden from outside the cluster. Leave it out, or give it to the "
                "loader that the service holds."
            )
        raise ConfigError(f"There is no option {name!r:.80}. {suggest(name[:80], allowed)}")


def options_as_json(settings: Settings, names: Iterable[str]) -> dict[str, Any]:
    options = {name: getattr(settings, name) for name in names}
    if batching := options.get("batching"):
        options["batching"] = {type(batching).__name__: vars(batching)}
    return options | {"timeout": float(settings.timeout)} if "timeout" in options else options


def options_from_json(options: Mapping[str, Any]) -> dict[str, Any]:
    """As `Loader` takes them."""
    if (given := options.get("batching")) is None:
        return dict(options)
    try:
        ((name, arguments),) = given.items()
        return {**options, "batching": BATCHINGS[name](**arguments)}
    except ConfigError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError):
        example = '{"Buckets": {"field": "tokens"}}'
        raise ConfigError(
            f"batching is {given!r:.80}. Give a class and its arguments, as in {example}."
        ) from None
