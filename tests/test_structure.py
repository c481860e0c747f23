"""Imports go one way. docs/architecture.md has the layers."""

import ast
import graphlib

from tests.helpers import ROOT

# Each of loader's packages may import those before it.
LAYERS = ["plans", "service", "pools", "sources", "feeding", "config", "cli"]

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("loader", "workers")
    for path in ROOT.glob(f"{package}/**/*.py")
}


def imports_in(node):
    """Those within functions too, but not those that only the type checker sees."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "a relative import"
        names = (f"{node.module}.{alias.name}" for alias in node.names)
        yield from (name if name in MODULES else node.module for name in names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_in(child)


IMPORTS = {name: set(imports_in(ast.parse(path.read_text()))) for name, path in MODULES.items()}


def importers_of(package):
    return {
        name
        for name, imported in IMPORTS.items()
        if any(f"{each}.".startswith(f"{package}.") for each in imported)
    }


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_workers_never_import_loader():
    assert {name.split(".")[0] for name in importers_of("loader")} == {"loader"}


def test_a_layer_imports_only_those_below_it():
    for place, layer in enumerate(LAYERS):
        below = tuple(f"loader.{each}." for each in LAYERS[:place])
        assert [name for name in importers_of(f"loader.{layer}") if name.startswith(below)] == []


def test_plans_know_nothing_of_the_rest_of_the_loader():
    imported = {each for name in IMPORTS if name.startswith("loader.plans.") for each in IMPORTS[name]}
    assert {each.split(".")[1] for each in imported if each.startswith("loader.")} == {"plans"}


def test_only_the_service_and_the_actor_know_ray():
    others = {name for name in importers_of("ray") if not name.startswith("loader.service.")}
    assert others == {"workers.actor"}


def test_only_the_torch_output_imports_torch():
    assert importers_of("torch") == {"loader.torch_output"}
    assert not importers_of("lightning") | importers_of("accelerate") | importers_of("jax")
