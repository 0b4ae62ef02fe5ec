"""Each private name of nn.Module that we use means what we take it to mean."""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE
from torch.nn.utils import prune

from lightning_sharded.modules import upstream


def test_modules():
    layer, x = nn.Linear(1, 4), torch.ones(4)
    upstream.parameter_slots(layer)["bias"] = x
    assert layer.bias is x
    inner, in_place = nn.Tanh(), nn.Tanh()
    compiled = torch.compile(inner, backend=lambda *_: "own", dynamic=True)
    in_place.compile(backend=lambda *_: "own", dynamic=True)
    for module, working in ((compiled, inner), (in_place, in_place)):
        compiler = upstream.compiler_of(module)
        assert (compiler.backend(None, []), compiler.dynamic) == ("own", True)
        assert upstream.undo_compile(module) is working
        assert torch.equal(module(x), x.tanh())
    assert (
        upstream.compiler_of(layer) is upstream.compiler_of(torch.compiler.disable(inner)) is None
    )
    assert not upstream.customizes_loading(layer)
    layer.register_load_state_dict_pre_hook(lambda *_: None)
    assert upstream.customizes_loading(layer)


def test_module_hooks():
    layer, calls = nn.Linear(1, 1), []
    hooks = [lambda *_, kind=kind: calls.append(kind) for kind in ("post", "pre", "back", "all")]
    layer.register_forward_hook(hooks[0])
    layer.register_forward_pre_hook(hooks[1])
    layer.register_full_backward_hook(hooks[2])
    assert (upstream.call_hooks(layer), upstream.child_slots(layer)) == (hooks[:3], {})
    vars(layer).update(upstream.state_without_hooks(layer, lambda hook: hook is hooks[1]))
    upstream.skip_global_hooks(layer)
    with nn.modules.module.register_module_forward_hook(hooks[3]):
        assert upstream.global_call_hooks() == hooks[3:]
        layer(torch.ones(1)).backward()
    assert calls == ["pre"]


def test_names_in_modules_and_their_state():
    class Noting(nn.Linear):
        def get_extra_state(self):
            return 1

    wrapped = torch.compile(checkpoint_wrapper(Noting(1, 1)), backend="eager")
    (path,) = [name for name, module in wrapped.named_modules() if type(module) is Noting]
    assert len(path.split(".")) == 2 and set(path.split(".")) <= upstream.WRAPPERS
    assert upstream.FSDP_WRAPPER == FSDP_WRAPPED_MODULE
    state = nn.Sequential(Noting(1, 1)).state_dict()
    assert [upstream.is_extra_state(key) for key in state] == [False, False, True]
    assert list(upstream.saved_module_names(state)) == ["", "0"]
    for kind, name in zip(
        (nn.Linear, nn.MultiheadAttention), upstream.LAYER_INITIALIZERS, strict=True
    ):
        assert hasattr(kind, name)
    layer = nn.Tanh()
    layer.compile(backend="eager")
    assert all(map(upstream.is_call_machinery, vars(layer)))


def test_name_of_a_pruned_parameter():
    layer = prune.identity(nn.Embedding(1, 1), "weight")
    assert list(upstream.parameter_slots(layer)) == ["weight" + upstream.PRUNED_SUFFIX]


def test_cuda_graphs_are_taken_out_of_a_mode():
    layer = nn.Linear(2, 2)
    given = upstream.compiler_of(torch.compile(layer, mode="max-autotune"))
    config = given.without_cuda_graphs().backend.config
    assert given.backend.config["triton.cudagraphs"] and config["max_autotune"]
    assert not config["triton.cudagraphs"]
    replaying = upstream.compiler_of(torch.compile(layer, backend="cudagraphs"))
    assert replaying.without_cuda_graphs().backend is torch._dynamo.lookup_backend("aot_eager")
