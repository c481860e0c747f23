"""A name for how a source's values come about, under which something worked out from them can be cached."""

from typing import Any

from loader.datasets.base import Source, digest_of
from workers.ops.recipes import Mapped, Measured, Origin, Pictured, Selected, Zipped, origins_below


def has_unversioned_map(origin: Origin) -> bool:
    recipe = origin.schema.recipe
    is_one = isinstance(recipe, Mapped) and recipe.version is None
    return is_one or any(map(has_unversioned_map, origins_below(origin)))


def lineage(source: Source) -> str | None:
    """None if it takes a function that has no version."""
    if has_unversioned_map(source.origin()):
        return None
    leaves = {each.origin().key: each for each in source.family() if not each.inners and each.count()}

    def told(origin: Origin) -> Any:
        schema = origin.schema
        own: Any = None
        match recipe := schema.recipe:
            case None:
                payload = getattr(schema.payload, "format_name", schema.payload)
                own = origin.key in leaves and leaves[origin.key].edition(), payload
            case Mapped():
                own = recipe.version
            case Selected():
                own = recipe.picks_key
            case Measured():
                own = recipe.axis
            case Pictured():
                own = recipe.pictures
            case Zipped():
                own = [names for _, names in recipe.members]
        fields = [
            (
                s.name,
                s.source,
                str(s.dtype),
                s.shape,
                s.field.default,
                s.field.truncate,
                [r.limit for r in s.axis_rules],
            )
            for s in schema.fields
        ]
        return own, fields, [told(each) for each in origins_below(origin)]

    return digest_of(ascii(told(source.origin())))
