"""What is particular to the ZeRO-3 engine. The other files run their tests on it too."""

import importlib.metadata
import json
import os
import subprocess
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, Trainer
from torch import nn
from torch.distributed.fsdp import fully_shard

from lightning_sharded import Sharded2DStrategy
from lightning_sharded.sharding.backends.zero3.upstream import SUPPORTED
from tests.harness import (
    ROOT,
    CollectiveLog,
    assert_close,
    assert_identical,
    assert_matches_reference,
    assert_refused,
    launch,
    reference,
    weights_of,
)
from tests.models import WIDTH, Language, Regression, adamw, grouped_with_schedule, tokens, vectors
from tests.saving import save_after

ZERO3 = {"engine": "zero3"}


def configured(zero=None, **rest):
    return ZERO3 | {"deepspeed_config": {"zero_optimization": {"stage": 3, **(zero or {})}, **rest}}


@pytest.mark.parametrize(
    "precision", ["32-true", pytest.param("bf16-mixed", marks=pytest.mark.slow)]
)
def test_checkpoints_move_between_engines_with_no_gather(precision):
    def leg(run, number):
        torch.manual_seed(number)
        start = f"{number - 1}.ckpt" if number else None
        model, strategy = (
            Language(grouped_with_schedule),
            {"engine": ("zero3", "fsdp2")[number % 2]},
        )
        options = {"ckpt_path": start, "strategy": strategy, "precision": precision}
        at_start = Callback()
        at_start.on_train_start = lambda *_: vars(at_start).update(weights=weights_of(model))
        record = save_after(run, model, 3 * number + 3, "x.ckpt", callbacks=[at_start], **options)
        log = CollectiveLog()
        log.start(model, log.training)
        run.last_trainer.save_checkpoint(f"{number}.ckpt")
        log.stack.close()
        assert log.training == [[]]
        return record, at_start.weights

    layouts = ("2x2", "3x1", "2x1")
    legs = [launch(layout, partial(leg, number=n))[0] for n, layout in enumerate(layouts)]
    for (saved, _), (_, loaded) in pairwise(legs):
        assert_identical(loaded, saved["weights"])  # the fp32 master weights, bit for bit
    if precision == "32-true":
        expected = reference(lambda run: save_after(run, Language(grouped_with_schedule), 9))
        assert_close([loss for each, _ in legs for loss in each["losses"]], expected["losses"])
        assert_close(legs[-1][0]["weights"], expected["weights"])


@pytest.mark.extended
def test_each_loop_of_each_model_has_its_own_registry():
    def scenario(run):
        models, seen = [Language(layers=4), Language(layers=3)], set()

        def coordinators(model):
            return model._sharded2d.manager.engine.coordinators

        def look(*_):
            for number, model in enumerate(models):
                if "_sharded2d" in vars(model):
                    seen.update((number, loop) for loop, (_, r) in coordinators(model).items() if r)

        for model in (*models, models[0]):
            model.net.layers[1].register_forward_hook(look)
            run.fit(model, tokens(24), tokens(24), strategy=ZERO3 | {"resident_bytes": 0})
        everything = [part for m in models for pair in coordinators(m).values() for part in pair]
        left = sum(len(registry) for m in models for _, registry in coordinators(m).values())
        return seen, len(set(map(id, everything))), left

    in_flight = {(number, loop) for number in (0, 1) for loop in ("fit", "validate")}
    assert launch("2x1", scenario)[0] == (in_flight, 2 * 5 * 2, 0)


@pytest.mark.extended
def test_deepspeed_leaves_the_process_as_it_was_and_compiles_nothing():
    import deepspeed
    from deepspeed.accelerator import real_accelerator
    from deepspeed.comm import comm
    from deepspeed.utils import groups

    def state():
        ours = comm.cdb, groups.mpu, real_accelerator.ds_accelerator, set(vars(deepspeed.ops))
        return F.linear, torch.empty, nn.Module.apply, os.environ["LOCAL_RANK"], ours

    def scenario(run):
        before, programs = state(), []
        sys.addaudithook(lambda event, args: event == "subprocess.Popen" and programs.append(args))
        model = Language()
        run.fit(model, tokens(24), strategy=ZERO3)
        assert (state(), programs) == (before, [])
        run.last_trainer.save_checkpoint(f"{run.layout}.ckpt")
        with torch.no_grad():
            return model(tokens(2).to(model.device)).cpu()

    assert_matches_reference("2x2", scenario)


def test_module_that_parallelizes_itself_is_refused():
    class ByHand(Regression):
        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def scenario(run):
        run.fit(ByHand(nn.Linear(WIDTH, WIDTH)), vectors(), strategy=ZERO3)

    assert_refused("2x1", scenario, "parallelizes itself", 'Use engine="fsdp2"')


WITHOUT_DEEPSPEED = """
import importlib.metadata, sys
sys.modules["deepspeed"] = None
version = importlib.metadata.version
importlib.metadata.version = lambda name: version(name.replace("deepspeed", "not-installed"))
import lightning_sharded
from lightning.pytorch import Trainer
Trainer(strategy="sharded2d", accelerator="cpu")
print("all else works")
Trainer(strategy="sharded2d_zero3", accelerator="cpu")
"""


@pytest.mark.extended
def test_without_deepspeed():
    done = subprocess.run([sys.executable, "-c", WITHOUT_DEEPSPEED], capture_output=True, text=True)
    assert "all else works" in done.stdout
    assert f'needs DeepSpeed. Run: pip install "deepspeed{SUPPORTED}"' in done.stderr
    assert f'"deepspeed{SUPPORTED}"' in (ROOT / "pyproject.toml").read_text()


def test_another_version(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.17.1")
    with pytest.raises(ImportError, match=r"0\.17\.1 is installed. Run pip install"):
        Sharded2DStrategy(engine="ZeRO-3")


def test_name_of_the_strategy():
    assert (
        Trainer(strategy="sharded2d_zero3", accelerator="cpu").strategy.settings.engine == "zero3"
    )


@pytest.mark.both_engines
def test_cpu_offload_on_one_rank():
    def scenario(run):
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.2}
        return run.fit(Language(adamw), tokens(), strategy={"cpu_offload": True}, **options)

    assert_matches_reference("1x1", scenario)


def test_config_file_as_people_have_it():
    zero = {
        "stage": 3,
        "offload_optimizer": {"device": "CPU", "pin_memory": True},
        "overlap_comm": True,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": 0,
        "stage3_param_persistence_threshold": 3e2,
        "stage3_allgather_sequential": True,
    }
    rest = {"gradient_clipping": 0.2, "train_batch_size": 12, "bf16": {"enabled": "auto"}}
    text = json.dumps({"zero_optimization": zero, **rest}, indent=2)
    Path("ds config.json").write_text(text + "\n\n", encoding="utf-8-sig", newline="\r\n")

    def scenario(run):
        model = Language(adamw)
        strategy = ZERO3 | {"deepspeed_config": "ds config.json"}
        options = {"strategy": strategy, "gradient_clip_val": 0.2}
        record = run.fit(model, tokens(), **options)
        if run.layout:
            attention = model.net.layers[0].attn
            held = [
                p.to_local().numel() for p in (attention.k_proj.weight, attention.q_proj.weight)
            ]
            assert held == [288, 576 // 2]
            assert run.last_trainer.strategy.inflight_stats()["fit"].prefetched == 0
        return record

    assert_matches_reference("2x1", scenario)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (configured({"stage": 2}), r'"zero_optimization.stage": 2.*stage 3'),
        (configured({"stage3_prefetch_size": 1}), 'Did you mean "stage3_prefetch_bucket_size"'),
        (configured({"stage3_prefetch_bucket_size": "big"}), "not a number of elements"),
        (configured({"zero_quantized_weights": True}), "changes the result"),
        (configured({"zero_hpz_partition_size": 8}), "replicate_size"),
        (configured({"offload_param": {"device": "nvme"}}), 'are "cpu" and "none"'),
        (
            configured({"offload_param": {"device": "none"}}) | {"cpu_offload": True},
            "offload_param.*cpu_offload=True",
        ),
        (configured(optimizer={"type": "Adam"}), '"optimizer".*configure_optimizers'),
        (configured() | {"engine": "fsdp2"}, 'is for engine="zero3"'),
        (ZERO3 | {"deepspeed_config": {"stage": 3}}, 'no "zero_optimization"'),
        (ZERO3 | {"deepspeed_config": "nowhere.json"}, "cannot be read.*nowhere.json"),
        (ZERO3 | {"deepspeed_config": __file__}, "is not JSON.*line 1"),
    ],
)
def test_bad_config_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        Sharded2DStrategy(**options)


@pytest.mark.extended
def test_conflict_with_the_trainer_names_both():
    conflicts = [
        ({"gradient_clipping": 1.0}, '"gradient_clipping": 1.0', "gradient_clip_val=None"),
        ({"gradient_accumulation_steps": 4}, 'steps": 4', "accumulate_grad_batches=1"),
        ({"bf16": {"enabled": True}}, '"bf16.enabled": true', 'precision="32-true"'),
        ({"tensor_parallel": {"autotp_size": 2}}, 'size": 2', "tensor_parallel_size=1"),
        ({"train_micro_batch_size_per_gpu": 5}, 'gpu": 5', "batch_size=6"),
        ({"train_batch_size": 6}, '"train_batch_size": 6', "batch_size=6 x 2"),
    ]

    def scenario(run):
        for keys, theirs, ours in conflicts:
            with pytest.raises(ValueError, match=f"{theirs}.*{ours}"):
                run.fit(Language(), tokens(), strategy=configured(**keys))

    launch("2x1", scenario)
