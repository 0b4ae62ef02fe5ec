"""Each private name that the memory budget uses means what we take it to mean."""

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from lightning_sharded.modules.upstream import forward_hook_tables, hook_tables
from lightning_sharded.runtime.memory import upstream
from lightning_sharded.runtime.memory.elementwise import OPERATIONS, recipe_for
from lightning_sharded.runtime.memory.meter import Meter


def test_each_operation_is_computed_again_from_its_node():
    x = torch.randn(3, 4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], lambda box: box[0]):
        results = x * x.sin(), F.silu(x), F.gelu(x, approximate="tanh"), F.silu(x).bfloat16()
    assert {result.grad_fn.name() for result in results} > set(OPERATIONS)
    for result in results:
        again = recipe_for(result.grad_fn, lambda box: lambda: box[0])()
        assert again.dtype == result.dtype and torch.equal(again, result)


def test_the_meter_goes_under_other_modes_and_counts_new_storages():
    meter, other = Meter(torch.device("cpu")), Meter(torch.device("cpu"))
    with other:
        upstream.switch_outermost_mode(meter, True)
        assert _get_current_dispatch_mode_stack() == [meter, other]
    kept = torch.ones(100).view(10, 10).sum(0)
    upstream.switch_outermost_mode(meter, False)
    levels, remaining = meter.finish(since=0)
    assert (max(levels), remaining) == (440, kept.nbytes)
    assert not _get_current_dispatch_mode_stack()


def test_hook_tables_are_those_that_a_call_reads():
    layer = torch.nn.Identity()
    handle = layer.register_forward_hook(lambda *_: 1, with_kwargs=True)
    assert sum(handle.id in table for table in hook_tables([layer])) == 2
    (table,) = filter(None, forward_hook_tables([layer]))
    table[handle.id] = lambda *_: 2
    assert layer(0) == 2
