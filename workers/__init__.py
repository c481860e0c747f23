"""All that touches record bytes, and what `loader` shares with it. Nothing here is public."""

from workers.legacy_names import moved_to, register

_ERRORS = (
    "LoaderError ConfigError StateError WorkerError DataError UnreadableError RangeError MissingFieldError"
)
_IMAGE_OPS = "CenterCrop Normalize RandomCrop RandomFlip RandomResizedCrop Resize"

# These may be pickled alone, and then nothing imports `loader`. loader/datasets/ has the others.
register(
    {
        "workers.errors": moved_to("workers.common.errors", _ERRORS + " NoSuchAttributeError"),
        "workers.fields": moved_to("workers.schema.field", "Field"),
        "workers.images": {},
        "workers.images.image": moved_to("workers.codecs.images.image", "Image"),
        "workers.images.ops": moved_to("workers.codecs.images.ops", _IMAGE_OPS),
        "workers.user_code": moved_to("workers.functions.code", "Code")
        | moved_to("workers.ops.filter", "Sieve"),
    }
)
