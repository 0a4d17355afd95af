"""The packages are layers: imports target the same or a lower layer, and form no cycle."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from tests.support.helpers import ROOT

LAYERS = ["core", "runtime", "algorithms", "storage", "limiter", "guava"]
FRONT_END_INDEX = len(LAYERS)


def iterate_modules():
    """Yield each module's name and its relative imports, as `(source module, name)` pairs."""
    for path in (ROOT / "ttlimit").rglob("*.py"):
        *package, name = path.relative_to(ROOT).with_suffix("").parts
        imports = [
            (resolve_name("." * node.level + (node.module or ""), ".".join(package)), alias.name)
            for node in ast.walk(ast.parse(path.read_text("utf-8")))
            if isinstance(node, ast.ImportFrom) and node.level
            for alias in node.names
        ]
        yield ".".join([*package, name]), imports


def get_layer_index(module):
    package = [*module.split("."), ""][1]
    return LAYERS.index(package) if package in LAYERS else FRONT_END_INDEX


def test_imports_target_same_or_lower_layer():
    upward = [
        (module, source)
        for module, imports in iterate_modules()
        for source, _ in imports
        if get_layer_index(source) > get_layer_index(module)
    ]
    assert upward == []


def test_imports_are_acyclic():
    graph = {module: {source for source, _ in imports} for module, imports in iterate_modules()}
    assert len(list(TopologicalSorter(graph).static_order())) >= len(graph) > 30


def test_no_private_name_is_imported():
    names = [name for _, imports in iterate_modules() for _, name in imports]
    assert names and [name for name in names if name.startswith("_")] == []


def test_front_ends_use_only_limiters_and_permits():
    """The command's listing reads stores directly, since it has no limiter."""
    allowed_names = {
        *(
            "Limiter",
            "Timeout",
            "get_quota",
            "OnDecision",
            "OnStoreError",
            "StoreSpec",
            "CompositePermit",
        ),
        *("PendingUpdate", "apply_updates", "submit_updates", "end_block"),
    }
    used_names = {
        name
        for module, imports in iterate_modules()
        if module.split(".")[1] in ("web", "clients", "cli") and module != "ttlimit.cli.listing"
        for source, name in imports
        if LAYERS.index("algorithms") <= get_layer_index(source) < FRONT_END_INDEX
    }
    assert "CompositePermit" in used_names and used_names <= allowed_names


def test_wait_queue_module_calls_no_storage():
    source = (ROOT / "ttlimit/limiter/wait_queue.py").read_text("utf-8")
    attributes = {
        node.attr for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)
    }
    assert "wake" in attributes and not attributes & {"execute", "submit"}
