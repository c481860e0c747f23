"""The interface that every later release keeps."""

import ast
import inspect

import pytest

from tests import surface
from tests.helpers import ROOT


def test_names_signatures_flags_and_config_keys_are_as_released():
    """To add to them, write the file again as tests/surface.py says. Nothing in it may go or change."""
    assert list(surface.lines()) == (ROOT / "tests/fixtures/surface.txt").read_text().splitlines()


def test_so_are_those_that_need_a_framework():
    pytest.importorskip("transformers")
    pinned = (ROOT / "tests/fixtures/surface-frameworks.txt").read_text().splitlines()
    assert list(surface.python_lines(surface.with_frameworks())) == pinned


def test_all_that_is_public_has_a_docstring():
    everything = dict(surface.public())
    for name, owner in surface.public().items():
        for member, value in surface.members(owner).items() if inspect.isclass(owner) else ():
            if not member.startswith("_") and (inspect.isfunction(value) or isinstance(value, property)):
                everything[f"{name}.{member}"] = value
    assert [name for name, value in everything.items() if not value.__doc__] == []


def test_the_manual_names_all_that_is_public():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    flags = {line.split()[2].split("/")[0] for line in surface.command_lines() if " --" in line} - {"="}
    assert [name for name in [*surface.public(), *flags] if name not in manual] == []


def test_the_native_modules_stubs_match_it():
    import _shardloader_native as native

    stubs = compile((ROOT / "stubs/_shardloader_native.pyi").read_text(), "", "exec", ast.PyCF_ONLY_AST)
    declared = {node.name: node for node in stubs.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    assert declared.keys() == {name for name in vars(native) if not name.startswith("_")}
    for name, node in declared.items():
        methods = [each.name for each in node.body if isinstance(each, ast.FunctionDef)]
        assert all(hasattr(getattr(native, name), method) for method in methods), name
