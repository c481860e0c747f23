"""Imports go one way. docs/architecture.md has the map."""

import ast
import graphlib
import re

from tests.helpers import ROOT

# Every module is in one of these, and may import only its own and those before it.
LAYERS = """
    workers.legacy_names workers workers.native workers.common workers.pickling workers.columns
    workers.schema workers.io workers.protocol workers.orders workers.decoders workers.readers
    workers.formats workers.indexing workers.functions workers.codecs workers.ops workers.runtime
    loader.import_check loader.naming loader.descriptions loader.batching loader.ragged loader.interop
    loader.storage loader.batch loader.plans loader.state loader.metrics loader.cluster
    loader.settings loader.executors loader.datasets loader.writing loader.prefetch loader.streams
    loader.sessions
       loader.dataset loader.ndarray_iter loader.config loader.iterator loader.pytorch loader.huggingface
    loader.torchtitan loader.flight loader.services loader.serving loader loader.cli loader.__main__
""".split()  # noqa: SIM905

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("loader", "workers")
    for path in ROOT.glob(f"{package}/**/*.py")
}


def imports_in(node):
    """Those within functions too, and those that only the type checker sees."""
    for each in ast.walk(node):
        if isinstance(each, ast.Import):
            yield from (alias.name for alias in each.names)
        elif isinstance(each, ast.ImportFrom):
            assert each.level == 0, "a relative import"
            names = (f"{each.module}.{alias.name}" for alias in each.names)
            yield from (name if name in MODULES else each.module for name in names)


IMPORTS = {name: set(imports_in(ast.parse(path.read_text()))) for name, path in MODULES.items()}


def layer_of(module):
    return ".".join(module.split(".")[:2])


def importers_of(package):
    return {
        name
        for name, imported in IMPORTS.items()
        if any(f"{each}.".startswith(f"{package}.") for each in imported)
    }


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_every_module_is_in_a_layer():
    assert set(map(layer_of, MODULES)) == set(LAYERS)


def test_a_layer_imports_only_those_below_it():
    upward = [
        (name, each)
        for name, imported in IMPORTS.items()
        for each in imported & MODULES.keys()
        if LAYERS.index(layer_of(each)) > LAYERS.index(layer_of(name))
    ]
    assert upward == []


def test_only_the_cluster_package_and_the_actor_know_ray():
    others = {name for name in importers_of("ray") if not name.startswith("loader.cluster.")}
    assert others == {"workers.runtime.actor"}


def test_only_their_adapters_import_the_frameworks():
    def outside(modules, *adapters):
        return {name for name in modules if layer_of(name) not in adapters}

    assert outside(importers_of("torch"), "loader.pytorch", "loader.huggingface", "loader.torchtitan") == {
        "loader.interop.torch"
    }
    assert importers_of("torchtitan") == {"loader.torchtitan"}
    assert outside(importers_of("accelerate"), "loader.huggingface") == {"loader.interop.accelerate"}
    assert not outside(importers_of("transformers"), "loader.huggingface")
    assert not importers_of("lightning") | importers_of("jax")


def test_only_one_module_uses_rays_private_names():
    """By text, since a name may also be given as a string or a keyword."""
    private = re.compile(r"\bray(\.\w+)*(\.| import )_(?!_)|\b_temp_dir\b|__internal_|owner has died")
    users = {name for name, path in MODULES.items() if private.search(path.read_text())}
    assert users == {"loader.cluster.ray_private"}


def test_the_product_does_not_import_unittest():
    assert not importers_of("unittest")


def test_only_one_module_warns_so_that_names_are_escaped():
    users = {name for name, path in MODULES.items() if "warnings.warn(" in path.read_text()}
    assert users == {"workers.common.terminal"}
