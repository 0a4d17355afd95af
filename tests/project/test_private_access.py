"""Tests access private names of ttlimit only through tests/support/internals.py."""

import ast
import re

from tests.support.helpers import ROOT

PUBLIC_MODULE = re.compile(
    r"ttlimit(\.(clients|testing|web(\.(django|drf|fastapi|flask|ninja))?))?"
)
PATCH_TARGET = re.compile(r"ttlimit(\.\w+){2,}")


def iterate_nodes(paths):
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            yield path, node


def list_private_attributes():
    """Return the underscore attributes that ttlimit accesses on `self`."""
    return {
        node.attr
        for _, node in iterate_nodes((ROOT / "ttlimit").rglob("*.py"))
        if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr) and is_on_self(node)
    }


def is_on_self(attribute_node):
    return isinstance(attribute_node.value, ast.Name) and attribute_node.value.id == "self"


def is_private_module(name):
    return name.split(".")[0] == "ttlimit" and not PUBLIC_MODULE.fullmatch(name)


def is_private_access(node, private_attributes):
    match node:
        case ast.Import(names=aliases):
            return any(is_private_module(alias.name) for alias in aliases)
        case ast.ImportFrom(module=str(module)):
            return is_private_module(module)
        case ast.Attribute(attr=name):
            is_named_tuple_method = name in ("_replace", "_asdict")
            return name in private_attributes and not (is_on_self(node) or is_named_tuple_method)
        case ast.Call(func=ast.Attribute(attr="setattr"), args=[ast.Constant(str(target)), *_]):
            return bool(PATCH_TARGET.fullmatch(target))
    return False


def test_private_names_are_accessed_only_in_internals_module():
    paths = set(ROOT.glob("tests/**/*.py")) - {ROOT / "tests/support/internals.py"}
    private_attributes = list_private_attributes()
    violations = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path, node in iterate_nodes(sorted(paths))
        if is_private_access(node, private_attributes)
    ]
    assert violations == []
