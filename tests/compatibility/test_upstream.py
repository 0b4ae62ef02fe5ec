"""The start-up check knows each private name that we use, and finds one that is gone."""

import ast
import importlib.metadata
import subprocess
import sys

import pytest
import torch
from torch import nn

from lightning_sharded.compatibility import names
from lightning_sharded.compatibility.check import require_private_names
from lightning_sharded.runtime.checks.behaviour import require_known_behaviour
from lightning_sharded.tensors.whole import upstream as proxies
from tests.harness import launch
from tests.models import MLP, Regression, vectors
from tests.project.test_structure import PACKAGE, PRIVATE, defined_names, used_names

# Names in the user's model or in a saved file, which count only where they are found.
OPTIONAL = {
    *(
        "_checkpoint_wrapped_module",
        "_forward_module",
        "_fsdp_wrapped_module",
        "_orig_mod",
        "_orig",
    ),
    *("_extra_state", "_reset_parameters", "_schedulers", "_get_layout", "_StorageInfo"),
    *("_keys_to_ignore_on_save", "_weight_conversions", "_auto_class"),  # transformers
    *("_is_hf_initialized", "_materialize_copy", "_get_dtype_plan"),  # also transformers
    *("_experts_implementation", "_is_expert_parallel"),  # also transformers
    *("_keep_in_fp32_modules", "_name_or_path"),  # diffusers
    *("_instantiator", "_class_path"),  # LightningCLI
    "_new_buffer",  # torchao
    "_initial_iter_for_state_dict",  # torchdata
    *("_ex_iterable", "_distributed", "_epoch", "_starting_state_dict"),  # datasets
    *("_init_state_dict", "_datasets"),  # datasets, and LitData
}
# Parts of names, Python's own, and those of our subclasses.
NOT_UPSTREAM = {"_foreach_", "_hooks", "_optimizer_", "_getframe", "_replace", "_shard"}
check_again = require_private_names.__wrapped__


def test_list_has_each_private_name_of_the_upstream_files():
    listed = " ".join(
        f"{k} {v}" for table in names.PRIVATE_NAMES.values() for k, v in table.items()
    )
    known = set(listed.replace(".", " ").replace(":", " ").split()) | OPTIONAL | NOT_UPSTREAM
    for path in PACKAGE.rglob("upstream.py"):
        tree = ast.parse(path.read_text())
        used = set(filter(PRIVATE.fullmatch, used_names(tree))) - set(defined_names(tree))
        assert used <= known, path


@pytest.mark.parametrize("library", names.PRIVATE_NAMES)
def test_missing_name_or_module_is_refused_with_the_fix(library, monkeypatch):
    check_again(library)
    table = names.PRIVATE_NAMES[library]
    path = next(path for path in reversed(table) if ":" not in path)
    monkeypatch.setitem(table, path, table[path] + " _renamed")
    monkeypatch.setitem(table, f"{library}.moved", "thing")
    message = rf"{path}._renamed, {library}.moved.thing, which .* pip install .{library}=="
    with pytest.raises(ImportError, match=message):
        check_again(library)


def test_newer_release_is_accepted_with_a_warning(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "3.0.0.dev1+cu140")
    with pytest.warns(UserWarning, match="lightning-sharded check"):
        check_again("torch")


@pytest.mark.extended
def test_import_names_what_is_gone():
    code = "import torch._functorch.pyfunctorch as m; m.__loader__ = None; "
    code += "del m.temporarily_clear_interpreter_stack; import lightning_sharded"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "relies on torch._functorch.pyfunctorch.temporarily_clear" in result.stderr


@pytest.mark.parametrize(
    ("owner", "name", "changed", "behaviour"),
    [
        (proxies, "_PROXY_KEYS", None, "asking the dispatcher"),
        (torch._C, "_storage_Use_Count", lambda _: 2, "counting its tensors"),
        (nn.Parameter, "__new__", lambda _, data: data, "calling `x.detach"),
    ],
)
def test_changed_behaviour_is_refused_with_the_fix(owner, name, changed, behaviour):
    def scenario(run):
        run.fit(Regression(MLP()), vectors(12))
        setattr(owner, name, changed)
        with pytest.raises(ImportError, match=f"{behaviour}.* pip install .torch=="):
            require_known_behaviour.__wrapped__()

    launch("2x1", scenario)
