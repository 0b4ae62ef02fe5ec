"""Everyday idioms give one device's numbers: each of them, and random mixes of them."""

import pytest

from tests.harness import in_tiers
from tests.programs.data import Data
from tests.programs.idioms import IDIOMS
from tests.programs.optimizers import OPTIMIZERS
from tests.programs.program import Program

pytestmark = pytest.mark.both_engines

SHARES = [list(IDIOMS)[start::11] for start in range(11)]


@pytest.mark.parametrize("share", in_tiers(range(len(SHARES)), quick=3))
@pytest.mark.slow_path("needs them whole")
def test_each_idiom(engine, share):
    Program(share, SHARES[share], strategy={"engine": engine}).check()


@pytest.mark.one_engine_will_do
@pytest.mark.parametrize(
    "optimizer",
    in_tiers([name for name in OPTIMIZERS if name not in ("sgd", "adamw")], quick=1, in_ci=6),
)
def test_optimizer_with_clipping_and_a_resume_at_another_layout(engine, optimizer):
    options = {"gradient_clip_val": 0.3} if optimizer != "lbfgs" else {}
    layouts = ("2x1", "1x2") if len(optimizer) % 2 else ("1x2", "2x1")
    Program(0, [], optimizer, layouts, strategy={"engine": engine}, trainer=options).check()


@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("seed", in_tiers([0, 1, 3, 4, 5], quick=2))  # 2 diverges on one device
def test_random_program(engine, seed):
    program = Program.drawn(seed)
    program.strategy["engine"] = engine
    program.check()


@pytest.mark.extended
@pytest.mark.one_engine_will_do
def test_line_search_with_an_idle_rank(engine):
    data = Data(rows=37, source="sized stream", is_ragged=True)
    Program(5837, [], "lbfgs", ("2x1",), strategy={"engine": engine}, data=data).check()


@pytest.mark.extended
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize(
    ("idioms", "option"),
    [
        (["flat_vector", "swapped_data", "aliases_stored_by_a_layer"], "cpu_offload"),
        (["flat_vector", "plain_alias", "under_a_transform", "read: safetensors"], None),
        (
            ["functional_call", "noise_that_is_taken_back_before_backward"],
            "activation_checkpointing",
        ),
    ],
)
def test_aliases_and_options_with_one_data_parallel_rank(engine, idioms, option):
    strategy = {"engine": engine} | ({option: True} if option else {})
    Program(0, idioms, layouts=("1x2",), strategy=strategy).check()
