"""The ops that a dataset is a tree of. base.py says what each does."""

from workers.ops.arrays import Arrays
from workers.ops.base import Op
from workers.ops.cache import Cache
from workers.ops.concat import Concat
from workers.ops.decode import Decode
from workers.ops.fetch import Fetch
from workers.ops.files import Files
from workers.ops.filter import Filter
from workers.ops.flat_map import FlatMap
from workers.ops.indexable import Indexable
from workers.ops.map import Map
from workers.ops.mix import Mix, NamedMix
from workers.ops.pack import Pack
from workers.ops.partitions import PartitionedFiles
from workers.ops.sample import Sample
from workers.ops.select import Select
from workers.ops.split import Split
from workers.ops.stack import Stack
from workers.ops.stream import Stream
from workers.ops.subset import Subset
from workers.ops.whole_files import WholeFiles
from workers.ops.zip import Zip

# Pickles name the ops by these keys, which never change.
OPS: dict[str, type[Op]] = {
    "arrays": Arrays,
    "cache": Cache,
    "concat": Concat,
    "decode": Decode,
    "fetch": Fetch,
    "files": Files,
    "filter": Filter,
    "flat_map": FlatMap,
    "indexable": Indexable,
    "map": Map,
    "mix": Mix,
    "named_mix": NamedMix,
    "pack": Pack,
    "partitioned_files": PartitionedFiles,
    "sample": Sample,
    "select": Select,
    "split": Split,
    "stack": Stack,
    "stream": Stream,
    "subset": Subset,
    "whole_files": WholeFiles,
    "zip": Zip,
}
