"""The reference has every public name, argument and flag."""

import ast
import importlib
import inspect
import re

import pytest

import lightning_sharded
from tests.harness import ROOT

API = (ROOT / "docs/reference/api.md").read_text()
COMMAND = (ROOT / "docs/reference/command.md").read_text()
EXPORTED = [
    f"{module}.{name}"
    for module in ("lightning_sharded", "lightning_sharded.fabric")
    for name in importlib.import_module(module).__all__
]
FLAGS_ARE_IN = {
    "plan.py": ["plan"],
    "check/command.py": ["check"],
    "checkpoints.py": ["inspect", "export"],
}


def source_of(file):
    return ast.parse((ROOT / "lightning_sharded" / file).read_text())


def documented_arguments(public):
    section = re.search(r"^Args:\n((?: .*\n?)+)", inspect.getdoc(public), re.MULTILINE)
    return set(re.findall(r"^    \**(\w+): \S", section[1] if section else "", re.MULTILINE))


def arguments(public):
    if isinstance(public, type) and issubclass(public, Warning):
        return set()
    return set(inspect.signature(public).parameters) - {"self"}


@pytest.mark.parametrize("path", EXPORTED)
def test_name_is_on_the_page_with_all_its_arguments(path):
    entry = re.search(rf"^::: {re.escape(path)}\n((?: .*\n)*)", API, re.MULTILINE)
    assert entry, f"Add '::: {path}' to docs/reference/api.md."
    module, _, name = path.rpartition(".")
    public = getattr(importlib.import_module(module), name)
    documented = documented_arguments(public)
    assert documented == arguments(public)

    members = re.search(r"members: \[(.*)\]", entry[1])
    for member in members[1].split(", ") if members else ():
        if callable(method := getattr(public, member)):
            assert documented_arguments(method) == arguments(method), member


def test_pytorch_lightning_has_the_same_names():
    """Read and not imported, since that would load the second Lightning into every later test."""
    (names,) = (n.value for n in source_of("pytorch_lightning.py").body if type(n) is ast.Assign)
    assert ast.literal_eval(names) == lightning_sharded.__all__


@pytest.mark.parametrize(("file", "commands"), FLAGS_ARE_IN.items())
def test_each_flag_has_help_and_a_row_under_its_command(file, commands):
    sections = [COMMAND.split(f"\n## `{name}`\n")[1].split("\n## ")[0] for name in commands]
    rows = set(re.findall(r"^\| `(--[\w-]+)", "".join(sections), re.MULTILINE))
    flags = set()
    for node in ast.walk(source_of(f"cli/{file}")):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".add_argument"):
            name = node.args[0].value
            assert "help" in (keyword.arg for keyword in node.keywords), name
            flags.add(name)
    assert rows == {name for name in flags if name.startswith("--")}


def test_no_other_file_defines_a_flag():
    folder = ROOT / "lightning_sharded/cli"
    files = {path for path in folder.rglob("*.py") if ".add_argument(" in path.read_text()}
    assert files == {folder / file for file in FLAGS_ARE_IN}
