"""Whatever a hook inside a recomputed block does, the gradients are those of one device."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from tests.harness import assert_close, assert_refused, launch, reference, warnings_of
from tests.models import WIDTH, Regression
from tests.runtime.test_memory_limit import Passes

ROWS = torch.randn(24, 5, WIDTH, generator=torch.Generator().manual_seed(1))


@dataclass
class Hidden:
    values: torch.Tensor


class Branches(nn.Module):
    scale = 1.0

    def forward(self, x):
        return [(x * self.scale).tanh(), Hidden(x.cos())]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.branches = nn.LayerNorm(WIDTH), linear(), Branches()
        self.second, self.drop, self.last = linear(), nn.Dropout(0.1), linear()

    def forward(self, x):
        gate, hidden = self.branches(self.first(self.norm(x)))
        return x + self.last(self.drop(self.second(gate * hidden.values)).relu_())


def linear():
    return nn.Linear(WIDTH, WIDTH)


class CalledTwice(Regression):
    def __init__(self, add_hooks):
        super().__init__(nn.Sequential(Block(), Block()))
        add_hooks(self.net[0])

    def forward(self, x):
        return self.net(x.clone()) + self.net(x.flip(1))


def returns_an_expanded_mean(block):
    block.norm.register_forward_hook(lambda _, args, y: y.mean(1, keepdim=True).expand_as(y))


def returns_a_slice(block):
    block.norm.register_forward_hook(lambda _, args, y: torch.cat([y, y], 1)[:, 1:6])


def updates_an_attribute_after_its_use(block):
    def hook(module, args, output):
        module.scale = module.scale / 2 + output[0].std().item()

    block.branches.register_forward_hook(hook)


def sets_an_attribute_of_another_module(block):
    scales = iter([1.0, 3.0, 3.0, 1.0])
    block.branches.scale = 1.0
    block.norm.register_forward_hook(lambda *_: setattr(block.branches, "scale", next(scales)))


def writes_through_numpy(block):
    block.first.register_forward_hook(lambda _, args, y: y.detach().numpy()[..., :4].fill(0))


def finds_a_buffer_from_inference_mode(block):
    with torch.inference_mode():
        block.register_buffer("cache", torch.ones(3), persistent=False)
    block.first.register_forward_hook(lambda *_: None)


def reads_a_weight(block):
    block.first.register_forward_hook(lambda m, args, y: y / m.weight.data.abs().mul_(9).mean())


def swaps_a_weight(block):
    real = []

    def before(module, args):
        real.append(module.weight.data)
        module.weight.data = real[-1].sign() / 10

    block.first.register_forward_pre_hook(before)
    block.first.register_forward_hook(lambda module, *_: setattr(module.weight, "data", real.pop()))


def writes_to_a_weight(block):
    def hook(module, args, output):
        module.bias.data.sub_(output.detach().mean((0, 1)))

    block.first.register_forward_hook(hook)


def asks_for_a_gradient(block):
    nn.ModuleList([block.norm, block.first]).requires_grad_(False)
    block.first.register_forward_hook(lambda _, args, y: y.requires_grad_())


def edits_a_list(block):
    block.branches.register_forward_hook(lambda _, args, y: y.__setitem__(0, 3 * y[0]))


def writes_inside_a_dataclass(block):
    def hook(_, args, output):
        output[1].values.mul_(3)

    block.branches.register_forward_hook(hook)


def writes_to_the_blocks_input(block):
    block.norm.register_forward_pre_hook(lambda _, args: args[0].mul_(0.5))


def turns_gradients_off(block):
    off = torch.no_grad()
    block.first.register_forward_pre_hook(lambda *_: off.__enter__())
    block.first.register_forward_hook(lambda *_: off.__exit__(None, None, None))


def adds_a_hook(block):
    handles = []

    def once(_, args, output):
        handles.pop().remove()
        return output + 1

    block.first.register_forward_hook(
        lambda *_: handles.append(block.second.register_forward_hook(once))
    )


REPEATED = [
    returns_an_expanded_mean,
    returns_a_slice,
    updates_an_attribute_after_its_use,
    sets_an_attribute_of_another_module,
    writes_through_numpy,
    finds_a_buffer_from_inference_mode,
    reads_a_weight,
]
KEPT = [
    swaps_a_weight,
    writes_to_a_weight,
    asks_for_a_gradient,
    edits_a_list,
    writes_inside_a_dataclass,
    writes_to_the_blocks_input,
    turns_gradients_off,
    adds_a_hook,
]


@pytest.mark.parametrize("setting", [True, "auto"])
def test_a_block_runs_again_only_if_its_hooks_can_be_repeated(setting):
    def scenario(run):
        records, outcomes, passes = {}, {}, Passes(Block)

        def fit(add_hooks):
            torch.manual_seed(0)
            model, strategy = CalledTwice(add_hooks), {"activation_checkpointing": setting}
            records[add_hooks.__name__] = run.fit(model, ROWS, None, [passes], strategy=strategy)

        for add_hooks in (*REPEATED, *KEPT):
            messages = warnings_of(lambda add_hooks=add_hooks: fit(add_hooks))
            has_warned = any("keeps the activations" in message for message in messages)
            outcomes[add_hooks.__name__] = passes.again[-2], has_warned
        return records, outcomes

    records, outcomes = launch("1x1", scenario, accelerator="cpu")[0]
    assert_close(records, reference(scenario, accelerator="cpu")[0])
    expected = dict.fromkeys(REPEATED, (4, False)) | dict.fromkeys(KEPT, (2, True))
    assert outcomes == {add_hooks.__name__: each for add_hooks, each in expected.items()}


def test_a_write_to_what_a_hook_has_saved_is_refused_as_on_one_device():
    def uses_what_relu_overwrites(block):
        squares = []
        block.drop.register_forward_hook(lambda _, args, y: squares.append(y.square()))
        block.last.register_forward_hook(lambda _, args, y: y + squares.pop())

    def scenario(run):
        model = CalledTwice(uses_what_relu_overwrites)
        run.fit(model, ROWS, strategy={"activation_checkpointing": True})

    for layout in (None, "1x1"):
        assert_refused(layout, scenario, "modified by an inplace operation")


@pytest.mark.parametrize("setting", [True, "auto"])
def test_a_block_runs_again_in_the_mode_of_its_first_pass(setting):
    class Consistent(Regression):
        def forward(self, x):
            noisy, clean = self.net(x), self.net.eval()(x)
            self.net.train()
            return noisy + clean

    def scenario(run):
        model = Consistent(nn.Sequential(Block(), Block()))
        return run.fit(model, ROWS, strategy={"activation_checkpointing": setting})

    assert_close(launch("1x1", scenario)[0], reference(scenario))
