"""Shape-only tensors, and the private names of torch that they need."""

import torch
import torch.distributed as dist

from lightning_sharded.advisor.absent_ranks import absent_axis
from lightning_sharded.advisor.shape_only import ShapeOnlyMode
from lightning_sharded.advisor.upstream import count_results, writes_in_place


def test_operators_tell_their_results_and_writes():
    aten = torch.ops.aten
    assert [count_results(op) for op in (aten.relu.default, aten.topk.default)] == [1, 2]
    assert writes_in_place(aten.relu_.default) and not writes_in_place(aten.relu.default)


def test_bytes_are_counted_once_for_as_long_as_they_live():
    with ShapeOnlyMode() as mode:
        large = torch.randn(2**17, 2**17)
        view = large.relu_().T
        product = view @ large[:, :8]
        assert type(product) is torch.Tensor and product.shape == (2**17, 8)
        del large, view
        assert (mode.live, mode.peak) == (2**22, 2**36 + 2**22)
        assert torch.arange(1000).sum() == 499500 and not mode.has_read_values
        assert product.sum().item() == 0 and mode.has_read_values


def test_collectives_are_counted_as_in_a_ring():
    group = absent_axis(4).group
    with ShapeOnlyMode() as mode:
        part = torch.empty(2**20)
        dist.all_reduce(part, group=group)
        assert mode.sent.pop(group) == 1.5 * part.nbytes
        dist.all_gather([torch.empty_like(part) for _ in range(4)], part, group=group)
        assert mode.sent.pop(group) == 3 * part.nbytes
        dist.reduce_scatter(part, [part] * 4, group=group, async_op=True).wait()
        assert mode.sent.pop(group) == 3 * part.nbytes
