"""The rules of docs/development/architecture.md that import-linter and ruff cannot hold."""

import ast
import re

from tests.harness import ROOT

PACKAGE = ROOT / "lightning_sharded"
PRIVATE = re.compile(r"_[A-Za-z]\w*")


def test_no_loose_module():
    on_top = {path.stem for path in PACKAGE.glob("*.py")}
    assert on_top == {"__init__", "fabric", "pytorch_lightning"}  # They only name what is public.


def test_each_room_has_a_folder_of_tests():
    rooms = {marker.parent.name for marker in PACKAGE.glob("*/__init__.py")} - {"demos"}
    assert rooms <= {test.parent.name for test in (ROOT / "tests").glob("*/test_*.py")}


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif ast.unparse(node.value) == "self":
                yield node.attr


def used_names(tree):
    formatted = (node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr))
    ends_of_names = {part for node in formatted for part in node.values}
    for node in set(ast.walk(tree)) - ends_of_names:
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_private_names_of_other_libraries_stand_in_an_upstream_file():
    sources = [path for path in PACKAGE.rglob("*.py") if path.name != "upstream.py"]
    sources.remove(PACKAGE / "compatibility/names.py")
    trees = {path: ast.parse(path.read_text()) for path in sources}
    own = {name for tree in trees.values() for name in defined_names(tree)}
    own |= {"_like", "_wrapping"}  # a suffix of public functions, and a name in a signature
    own |= {"_fields", "_getframe", "_replace"}  # Python documents these.
    strays = {
        (path.name, name)
        for path, tree in trees.items()
        for name in used_names(tree)
        if PRIVATE.fullmatch(name) and name not in own and not name.startswith("_sharded2d")
    }
    assert not strays
