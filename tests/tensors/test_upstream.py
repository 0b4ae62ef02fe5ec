"""Each private name of torch's tensors that we use means what we take it to mean."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from lightning_sharded.comm import upstream as comm
from lightning_sharded.parallel.tensor.activations import upstream as activations
from lightning_sharded.tensors import upstream
from lightning_sharded.tensors.whole import upstream as proxies
from tests.harness import assert_matches_reference
from tests.models import Language, tokens


def test_autograd():
    events, source, x = [], torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)

    def on_gradient(grad):
        events.append(upstream.current_backward() != -1)
        upstream.call_when_backward_ends(lambda: events.append(x.grad.item()))
        return grad * 3

    handle = source.register_hook(on_gradient)
    upstream.share_gradient_hooks(source, x)
    x.sum().backward()
    handle.remove()
    x.sum().backward()
    assert (events, x.grad.item(), upstream.current_backward()) == ([True, 3.0], 4.0, -1)


def test_autograd_runs_the_newest_node_first():
    x, order = torch.ones(1, requires_grad=True), []
    branches = [x.exp().sin() for _ in range(3)]
    for number, branch in enumerate(branches):
        branch.grad_fn.next_functions[0][0].register_hook(lambda *_, n=number: order.append(-n))
        branch.register_hook(lambda _, n=number: order.append(n))
    (branches[1] + branches[2] + branches[0]).backward()
    assert order == [2, -2, 1, -1, 0, 0]


def test_saved_tensors_hooks():
    assert not upstream.has_saved_tensors_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert upstream.has_saved_tensors_hooks()


def test_tensors():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            raise AssertionError

        __torch_dispatch__ = __torch_function__

    with upstream.as_plain_tensors():
        assert upstream.tensor_without_storage(Loud, (2, 3), torch.half).shape == (2, 3)
    x = torch.full((4,), 2.0)
    view = x[1:]
    view.mul_(2)
    assert (upstream.is_view(x), upstream.is_view(view), upstream.version_of(x)) == (False, True, 1)
    assert upstream.base_of(view) is x is upstream.base_of(x)


def test_gradient_hooks():
    source, target, seen = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1)), []
    assert upstream.gradient_hooks(source) == upstream.accumulation_hooks(source) == {}
    source.register_hook(torch.neg)
    handle = source.register_post_accumulate_grad_hook(print)
    assert list(upstream.gradient_hooks(source).values()) == [torch.neg]
    upstream.accumulation_hooks(source)[handle.id] = seen.append
    upstream.share_gradient_hooks(source, target)
    target.sum().backward()
    assert (seen, target.grad) == ([target], -1)


def test_autograd_functions_and_the_compilers_tensors():
    class Notes(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * upstream.is_in_function_forward()

    assert activations.unchecked_apply(Notes)(torch.ones(1, requires_grad=True)).grad_fn is not None
    assert (Notes.apply(torch.ones(1)), upstream.is_in_function_forward()) == (1, False)
    with upstream.as_plain_tensors(), torch.autograd.forward_ad.dual_level():
        assert (upstream.is_users_call(), upstream.is_transforming()) == (False, True)
    assert (upstream.is_users_call(), upstream.is_transforming()) == (True, False)
    with torch._subclasses.FakeTensorMode():
        assert comm.is_traced(torch.ones(1))


def test_storages_and_schemas():
    x = torch.ones(2, requires_grad=True)
    assert proxies.storage_users(x) == 1
    view, storage = x[0], x.untyped_storage()
    assert proxies.storage_users(x) == 3
    assert proxies.shares_storage(x, view) and storage is view.untyped_storage()
    add = torch.ops.aten.add.out
    assert proxies.name_of(add) == "aten::add"
    assert proxies.written_arguments(add, ("a", "b"), {"out": "c"}) == ["c"]


def test_names_that_our_classes_override_or_answer_to():
    attributes = (upstream.VERSION_ATTRIBUTE, upstream.GRADIENT_ATTRIBUTE)
    assert all(hasattr(torch.Tensor, name) for name in attributes)
    assert all(hasattr(torch, n) or hasattr(torch.Tensor, n) for n in upstream.ASKED_BY_AUTOGRAD)
    assert {"_local_tensor", "_spec"} <= set(DTensor.__slots__)
    for name in ("_local_shard_size_and_offset", "_to_replicate_tensor"):
        assert hasattr(Shard, name) and hasattr(upstream.StridedShard, name)
    assert proxies.foreach_base(torch.ops.aten._foreach_add.__name__) == "add"
    assert proxies.is_fused_optimizer(torch.ops.aten._fused_adamw.__name__)


def test_parameters_get_their_own_dispatch_and_not_that_of_dtensor():
    def scenario(run):
        model = Language()
        run.fit(model, tokens(12))
        weight, alias = model.net.layers[0].mlp.up_proj.weight, torch.empty(0)
        before = weight.norm(dim=0)
        alias.data = weight
        assert type(before) is type(weight.norm(dim=0)) is torch.Tensor
        return before.detach(), weight.norm(dim=0).detach(), alias.norm(dim=0)

    assert_matches_reference("2x1", scenario)
