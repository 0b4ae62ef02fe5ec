"""mark_shared, under the strategy and in plain torch.distributed."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_sharded import mark_shared, unmark_shared
from tests.harness import (
    assert_close,
    assert_identical,
    assert_matches_reference,
    assert_refused,
    launch,
)
from tests.models import WIDTH, Regression, vectors

pytestmark = pytest.mark.both_engines


class Halves(nn.Module):
    """Each tensor-parallel rank sends back the gradient of its own columns: a partial one."""

    def __init__(self, run):
        super().__init__()
        self.partial, self.frozen = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.first_only = nn.Parameter(torch.ones(WIDTH))
        self.redundant = nn.Linear(WIDTH, WIDTH)
        self.frozen.requires_grad_(False)
        self.own = torch.arange(WIDTH) % run.tp == run.rank % run.tp
        self.is_first = run.rank % run.tp == 0
        for _ in range(2):
            mark_shared(self, reduce="sum", recurse=False)
            mark_shared(self.partial, reduce="sum")
            mark_shared(self.frozen, reduce="sum")
            mark_shared(self.redundant.weight, reduce="mean")
        mark_shared(self.redundant.bias, reduce="sum")
        unmark_shared(self.redundant.bias)
        unmark_shared(self.redundant.bias)

    def forward(self, x):
        y = self.partial(self.frozen(x))
        y = torch.where(self.own.to(x.device), y, y.detach())
        return self.redundant(y + (self.first_only if self.is_first else self.first_only.detach()))


@pytest.mark.parametrize("layout", ["1x2", "2x2", "1x3"])
@pytest.mark.also_simulated
def test_marks_hold_under_accumulation_clipping_and_a_resume(layout):
    def scenario(run):
        options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.05}
        first = run.fit(Regression(Halves(run)), vectors(), **options)
        run.last_trainer.save_checkpoint(path := f"{run.layout}.ckpt")
        return first, run.fit(
            Regression(Halves(run)), vectors(), ckpt_path=path, max_epochs=2, **options
        )

    assert_matches_reference(layout, scenario)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.one_engine_will_do
def test_plain_torch_distributed(dtype):
    def scenario(run):
        dist.init_process_group("gloo")
        torch.manual_seed(run.rank)
        summed, averaged, rare, unused, free = (
            nn.Parameter(torch.randn(3).to(dtype)) for _ in range(5)
        )
        for parameter in (summed, summed, rare, unused, free):
            mark_shared(parameter, reduce="sum", group=dist.group.WORLD)
        mark_shared(averaged, reduce="mean", group=dist.group.WORLD)
        unmark_shared(free)
        # In bfloat16, 256 + 1 + 1 + 2 would come to 258 or 256.
        factor, totals = [256, 1, 1, 2][run.rank], []
        for _ in range(2):
            loss = factor * (summed + averaged + free).sum()
            (loss + rare.sum() if run.rank == 2 else loss).backward()
            totals.append([p.grad[0].item() for p in (summed, averaged, rare)])
        assert (unused.grad, free.grad[0]) == (None, 2 * factor)
        return summed.detach(), totals

    results = launch("4x1", scenario, accelerator="cpu")
    assert_close(results[0][1], [[260.0, 65.0, 1.0], [520.0, 130.0, 2.0]], 0)
    for other in results[1:]:
        assert_identical(other, results[0])


@pytest.mark.one_engine_will_do
def test_mark_that_comes_too_late_is_an_error():
    class Late(Regression):
        def on_train_start(self):
            mark_shared(self.net, reduce="sum")

    assert_refused("1x2", lambda run: run.fit(Late(nn.Linear(WIDTH, WIDTH)), vectors()), "__init__")


@pytest.mark.one_engine_will_do
def test_reduce_has_no_default():
    with pytest.raises(TypeError, match="reduce"):
        mark_shared(nn.Linear(1, 1))
    with pytest.raises(ValueError, match='Use "sum"'):
        mark_shared(nn.Linear(1, 1), reduce="max")
