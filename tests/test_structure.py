"""What `make lint` does not see of the package's shape."""

import ast
import collections
import graphlib
from pathlib import Path

import latentstore as ls

ROOT = Path(ls.__file__).parents[1]
NODES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): list(
        ast.walk(ast.parse(path.read_bytes()))
    )
    for path in (ROOT / "latentstore").rglob("*.py")
}


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (name if (name := f"{node.module}.{a.name}") in NODES else node.module for a in node.names)


def test_no_imports_form_a_cycle_even_inside_functions():
    graph = {module: set(imported(nodes)) for module, nodes in NODES.items() if module != "latentstore"}
    for module in ("latentstore.store.store", "latentstore.store.clip"):  # Their conveniences, such as `clip.show`.
        graph[module] = {name for name in graph[module] if not name.startswith("latentstore.explore.")}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= graph.keys()


def test_no_two_classes_share_a_name():
    names = collections.Counter(
        node.name.lstrip("_") for nodes in NODES.values() for node in nodes if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_other_packages_leave_the_private_members_of_stores_and_clips_alone():
    members = {*vars(ls.Store), *vars(ls.Clip), "_catalog", "_reader", "_cache"}
    private = {name for name in members if name.startswith("_") and not name.startswith("__")}
    uses = [
        f"{module}: {ast.unparse(node)}"
        for module, nodes in NODES.items()
        if not module.startswith("latentstore.store.")
        for node in nodes
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self"
    ]
    assert uses == [], "take them from latentstore.store.internals"
