"""Lets the datasets and loaders that earlier releases pickled find their classes, which have since moved."""

from workers import legacy_names
from workers.legacy_names import moved_to

_SOURCES = {
    "arrays array_source": moved_to("loader.datasets.arrays", "ArraySource"),
    "blends blend_sources": moved_to("loader.datasets.blends", "BlendSource MixSource _Rejoined"),
    "concat concat_source": moved_to("loader.datasets.concat", "ConcatSource"),
    "files file_source source": moved_to("loader.datasets.files", "FileSource"),
    "layouts layouts": moved_to("workers.orders.subset_layout", "SubsetLayout"),
    "mapped": moved_to("loader.datasets.mapped", "MappedSource"),
    "pictures": moved_to("loader.datasets.pictures", "PictureSource"),
    "subsets subset_source": moved_to("loader.datasets.subsets", "SubsetSource Listed Share Passing"),
    "zipped zip_source": moved_to("loader.datasets.zipped", "ZipSource"),
}
_PLANS = moved_to("loader.plans.planner", "Position Sorting")


def register() -> None:
    for names, classes in _SOURCES.items():
        latest, *earlier = names.split()
        legacy_names.register(
            {f"loader.sources.{latest}": classes} | {f"loader.{n}": classes for n in earlier}
        )
    legacy_names.register(
        {
            "loader.cursor": moved_to("loader.state.cursor", "Cursor Loop Standing"),
            "loader.derived_sources": _SOURCES["mapped"] | _SOURCES["pictures"],
            "loader.plan": _PLANS,
            "loader.plans.base": _PLANS,
            "loader.sources": {},
            "workers.arrays": {
                "ArrayTable": "workers.readers.arrays:ArrayTable",
                "Held": "workers.readers.arrays:StoredArray",
            },
            "workers.images.sources": moved_to("workers.codecs.images.probe", "Form"),
            "workers.limits": moved_to("workers.common.limits", "Limits"),
            "workers.messages": moved_to("workers.protocol.catalog", "Catalog FileSummary Opening")
            | moved_to(
                "workers.schema.schema",
                "FieldSpec JsonTypes Members MessageType Schema Selection SequenceNames",
            ),
            "workers.padding": moved_to("workers.schema.padding", "AxisRule"),
            "workers.recipes": moved_to(
                "workers.ops.recipes", "Joined Mapped Origin Picks Picture Pictured Selected Zipped"
            ),
            "workers.shards": moved_to("workers.orders.layout", "Layout"),
            "workers.stores": {},
            "workers.stores.choosing": moved_to("workers.io.stores.open", "_itself _make_gcs _make_s3"),
            "loader.tensor_proto": moved_to("loader.writing.tensor_proto", "TensorProto"),
            "workers.stores.base": moved_to("workers.io.stores.base", "Url"),
            "workers.stores.filesystems": moved_to("workers.io.stores.filesystems", "ArrowStore FsspecStore"),
            "workers.stores.http": moved_to("workers.io.stores.http", "HttpStore"),
        }
    )
