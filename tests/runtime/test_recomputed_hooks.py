"""A block with hooks inside is recomputed, and each hook has one device's effects."""

from functools import partial

import pytest
import torch
import transformers

from tests.harness import assert_close, in_tiers, launch, reference
from tests.models import Language, tokens
from tests.parallel.test_padding import causal, rows
from tests.programs.program import Program
from tests.runtime.test_memory_limit import Passes


class Hooked(Language):
    """Its hooks are there only during forward."""

    def __init__(self):
        super().__init__()
        self.calls, self.gradients = [], []
        self.net.layers[1].mlp_norm.register_buffer("level", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        first, second = self.net.layers
        penalties = []

        def capture(_, args, output):
            self.calls.append(output.shape[-1])
            penalties.append(output.tanh().square().mean())
            output.register_hook(lambda grad: self.gradients.append(grad.shape[-1]))

        def steer(_, args, output):
            return output.sigmoid() * len(self.calls)

        def write(_, args, output):
            output.mul_(0.5)

        def write_unseen(_, args, output):
            output.data.clamp_(min=-0.2)

        def count(module, args):
            module.level += 1
            module.eps = 0.1 * len(self.calls)

        def once(_, args, kwargs):
            handles[0].remove()
            return (args[0].sin(),), kwargs

        handles = [
            first.attn.register_forward_pre_hook(once, with_kwargs=True),
            first.mlp.up_proj.register_forward_hook(capture),
            first.mlp_norm.register_forward_hook(steer),
            second.attn_norm.register_forward_hook(write),
            second.mlp.gate_proj.register_forward_hook(write_unseen),
            second.mlp_norm.register_forward_pre_hook(count),
            second.mlp.register_full_backward_hook(lambda *_: self.gradients.append(0)),
            torch.nn.modules.module.register_module_forward_hook(
                lambda module, *_: self.calls.append(0) if module is first.attn_norm else None
            ),
        ]
        loss = self.loss(batch) + sum(penalties)
        for handle in handles:
            handle.remove()
        second.mlp_norm.eps = 1e-5
        return loss


@pytest.mark.also_simulated
@pytest.mark.both_engines
@pytest.mark.slow_path("")  # Hooks make a split block gather.
@pytest.mark.parametrize("layout", ["2x2", "1x1"])
@pytest.mark.parametrize(
    "options",
    in_tiers([{}, {"sequence_parallel": True}, {"activation_checkpointing": "auto"}], 1),
    ids=str,
)
def test_each_hook_runs_once_and_its_changes_hold(layout, options):
    def scenario(run):
        model, passes = Hooked(), Passes()
        strategy = {"activation_checkpointing": True} | options
        record = run.fit(model, tokens(24), callbacks=[passes], strategy=strategy)
        return (record, model.calls, model.gradients), passes.again

    found, again = launch(layout, scenario)[0]
    assert_close(found, reference(scenario)[0])
    assert again[0] == 2


@pytest.mark.extended
@pytest.mark.parametrize("recomputes", [False, True])
def test_one_rank_runs_the_hook_of_a_later_compiled_block(recomputes):
    def scenario(run):
        model = Language()
        model.net.layers[1].mlp_norm.register_forward_hook(lambda _, args, output: output.tanh())
        torch.compile = partial(torch.compile, backend="aot_eager")
        strategy = {"compile": True, "activation_checkpointing": recomputes}
        return run.fit(model, tokens(24), strategy=strategy)

    assert_close(launch("1x1", scenario)[0], reference(scenario))


def test_router_logits_leave_recomputation_on():
    def scenario(run):
        options = {"num_local_experts": 4, "output_router_logits": True}
        model = causal("mixtral", router_aux_loss_coef=0.1, **options)
        passes = Passes(transformers.models.mixtral.modeling_mixtral.MixtralDecoderLayer)
        strategy = {"activation_checkpointing": True}
        return run.fit(model, rows(24), callbacks=[passes], strategy=strategy), passes.again

    found, again = launch("1x2", scenario)[0]
    assert_close(found, reference(scenario)[0])
    assert again == [2, 2]


@pytest.mark.parametrize("setting", [True, "auto"])
def test_one_rank_recomputes_with_the_data_that_forward_had(setting):
    idioms = ["noise_that_is_taken_back_before_backward", "forward_hook"]
    Program(1313, idioms, layouts=("1x1",), strategy={"activation_checkpointing": setting}).check()
