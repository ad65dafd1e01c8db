"""Imports run one way, and only `compiler/` knows private names of torch."""

import ast
import collections
import graphlib
import re
from pathlib import Path

import pytest

import guarded

ROOT = Path(guarded.__file__).parent
LAYERS = [
    "devices fault options patching ranks terminating",
    "compiler.private",
    "migration",
    "passes",
    "compiler",
    "records",
    "blame",
    "files",
    "runtime testing",
    "health state",
    "backends frontends",
    "optim",
    "measuring",
    "__init__",
    "integrations cli __main__",
]
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in ROOT.rglob("*.py")
}
# Of Python itself, of other libraries, and of our own objects.
NOT_TORCHS = {"_getframe", "_replace", "_fields", "_result", "_env", "_jt_dict", "_optimizer"}
NOT_TORCHS |= {"_logger_connector", "_prepare", "_results"}


def module_named(dotted):
    name = dotted.removeprefix("guarded").lstrip(".")
    return next((n for n in (name, f"{name}.__init__".lstrip(".")) if n in TREES), None)


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "guarded":
            for alias in node.names:
                yield module_named(f"{node.module}.{alias.name}") or module_named(node.module)
        elif isinstance(node, ast.Import):
            yield from (module_named(a.name) for a in node.names if a.name.startswith("guarded"))


def layer_of(module):
    levels = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
    return levels.get(module, levels[module.partition(".")[0]])


def test_imports_form_no_cycle():
    order = graphlib.TopologicalSorter({name: set(imports_of(t)) for name, t in TREES.items()})
    assert set(order.static_order()) == set(TREES)


def test_no_module_imports_from_a_later_layer():
    edges = [(name, other) for name, tree in TREES.items() for other in imports_of(tree)]
    assert [edge for edge in edges if layer_of(edge[1]) > layer_of(edge[0])] == []


def private_names(tree):
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    ours = {node.attr for node in attributes if getattr(node.value, "id", None) == "self"}
    ours |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    found = {node.attr for node in attributes if re.match("_[^_]", node.attr)} - ours - NOT_TORCHS
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = (f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names)
            found.update(name for name in names if re.search(r"torch.*\._", name))
    return found


@pytest.mark.parametrize("source", ["torch._C.x", "t._version", "from torch.utils import _pytree"])
def test_a_private_name_is_noticed(source):
    assert private_names(ast.parse(source))


def test_frames_are_read_in_one_file():
    reading = {"_getframe", "_current_frames", "f_back", "f_code", "f_locals"}
    attributes = {n: {getattr(node, "attr", "") for node in ast.walk(t)} for n, t in TREES.items()}
    assert [name for name, used in attributes.items() if used & reading] == ["compiler.frames"]


def test_the_files_that_the_guide_to_the_internals_names_exist():
    guide = (Path(__file__).parents[1] / "docs" / "internals.md").read_text("utf-8")
    named = {path for path in re.findall(r"`([\w/]+\.py)`", guide) if not path.startswith("tests/")}
    assert len(named) > 40
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_no_two_classes_have_one_name():
    classes = (node for tree in TREES.values() for node in tree.body if type(node) is ast.ClassDef)
    counts = collections.Counter(node.name for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []


def test_private_names_of_torch_stand_under_compiler_only():
    found = {n: private_names(t) for n, t in TREES.items() if not n.startswith("compiler.")}
    of_our_optimizer = {"_counts", "_set_counts", "_count_from", "_in_a_trainer"}
    of_our_optimizer |= {"_was_skipped", "_keep_present_state"}
    found["integrations.lightning"] -= of_our_optimizer
    found["integrations.transformers"] -= of_our_optimizer
    assert {name: names for name, names in found.items() if names} == {}
