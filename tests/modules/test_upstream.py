"""Each private name of nn.Module that we use means what we take it to mean."""

import torch
from torch import nn

from lightning_sharded.modules import upstream


def test_modules():
    layer, x = nn.Linear(1, 4), torch.ones(4)
    upstream.parameter_slots(layer)["bias"] = x
    assert layer.bias is x
    compiled = torch.compile(nn.Tanh(), backend=lambda *_: 1 / 0)
    assert (upstream.undo_compile(compiled), upstream.undo_compile(layer)) == (True, False)
    assert torch.equal(compiled(x), x.tanh())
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
