"""Lightning's `WeightAveraging` holds only shards, and gives one device's numbers."""

import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, WeightAveraging
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from benchmarks.memory import PeakMemory
from lightning_sharded import ShardedCheckpointIO, load_full_checkpoint
from tests.families import BuiltLate, tiny, with_lora
from tests.harness import (
    ROOT,
    assert_close,
    assert_identical,
    assert_matches_reference,
    collectives,
    in_tiers,
    launch,
    reference,
    warnings_of,
    weights_of,
)
from tests.models import MLP, WIDTH, Language, Net, Regression, adamw, tokens, vectors

ENTRIES = ("state_dict", "current_model_state", "averaging_state")
ema = partial(EMAWeightAveraging, decay=0.6)


def average_of(callback):
    return callback._average_model.module


def held(module):
    return sum(p.to_local().numel() for p in module.parameters())


def entries_of(path):
    checkpoint = load_full_checkpoint(path)
    return {key: dict(checkpoint[key]) for key in ENTRIES}


def fit_and_save(run, model, callback, **options):
    """Validation swaps the weights in the middle of the epoch, and the end of training copies."""
    options = {"val_check_interval": 2} | options
    record = run.fit(model, tokens(), tokens(12), [callback], **options)
    run.last_trainer.save_checkpoint(path := f"{run.layout}.ckpt")
    return record, entries_of(path)


def keeps_the_norm(average, current, count):
    mixed = average + (current - average) / (count + 1)
    return mixed * current.norm() / mixed.norm().clamp_min(1e-6) + 0.01 * current.mean()


class EveryOtherStep(WeightAveraging):
    def setup(self, trainer, pl_module, stage):
        super().setup(trainer, pl_module, stage)
        self._average_model.requires_grad_(False)

    def should_update(self, step_idx=None, epoch_idx=None):
        return step_idx is None or step_idx % 2 == 0


CALLBACKS = {
    "ema": ema,
    "mean": partial(WeightAveraging, device="cpu", use_buffers=False),
    "lists": lambda: WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(0.6)),
    "subclass": lambda: EveryOtherStep(avg_fn=lambda a, b, n: torch.lerp(a, b, 1 / (n + 1))),
    "not elementwise": partial(WeightAveraging, avg_fn=keeps_the_norm),
}


@pytest.mark.both_engines
@pytest.mark.also_simulated
@pytest.mark.parametrize("layout", ["2x2", "2x1", "1x2", "1x1"])
def test_kinds_of_average(layout):
    def scenario(run):
        models = [Language() for _ in CALLBACKS]
        return [fit_and_save(run, models.pop(), make()) for make in CALLBACKS.values()]

    assert_matches_reference(layout, scenario)


def test_average_is_sharded_and_an_elementwise_update_sends_no_tensor():
    def fit(run, callback):
        calls, update = [], callback.on_train_batch_end

        def watched(trainer, module, *args):
            with collectives(module.device_mesh) as own:
                update(trainer, module, *args)
            calls.extend(own)

        callback.on_train_batch_end = watched
        run.fit(model := Language(), tokens(36), None, [callback])
        assert held(average_of(callback)) == held(model) < sum(map(torch.numel, model.parameters()))
        return bool(calls)

    for sends in launch("2x1", lambda run: {k: fit(run, make()) for k, make in CALLBACKS.items()}):
        assert sends == {kind: kind == "not elementwise" for kind in CALLBACKS}


@pytest.mark.parametrize("single_file", in_tiers([True, False], quick=1))
def test_checkpoint_resumes_on_another_layout_and_under_stock_lightning(single_file):
    def scenario(run, **options):
        plugins = [ShardedCheckpointIO(single_file=single_file)] if run.layout else []
        return fit_and_save(run, Language(adamw), ema(), plugins=plugins, **options)

    def resumed(path):
        return partial(scenario, ckpt_path=path, max_epochs=2)

    reference(scenario)
    launch("1x2", scenario)
    Path("None.ckpt").rename("stock.ckpt")
    expected = reference(resumed("stock.ckpt"))
    assert_close(launch("2x1", resumed("1x2.ckpt"))[0], expected)
    assert_close(launch("2x1", resumed("stock.ckpt"))[0], expected)
    if single_file:
        assert_close(reference(resumed("1x2.ckpt")), expected)
        tied = torch.load("1x2.ckpt")["state_dict"]
        assert tied["net.head.weight"].data_ptr() == tied["net.embed.weight"].data_ptr()


def test_checkpoint_of_release_0_4_0_resumes():
    """Two ranks wrote it, each of which held the whole average."""
    folder = ROOT / "tests/checkpoints/averaged_by_0.4.0.ckpt"
    torch.save(load_full_checkpoint(folder), "stock.ckpt")

    def scenario(run):
        path, model = folder if run.layout else "stock.ckpt", Regression(nn.Linear(WIDTH, WIDTH))
        record = run.fit(model, vectors(), None, [ema()], path, max_epochs=2)
        run.last_trainer.save_checkpoint(saved := f"{run.layout}.ckpt")
        return record, entries_of(saved)

    assert assert_matches_reference("2x1", scenario)[1]["averaging_state"]["n_averaged"] == 8


class OnMeta(Language):
    def __init__(self):
        with torch.device("meta"):
            net = nn.Sequential(nn.Embedding(37, WIDTH), MLP(), nn.Linear(WIDTH, 37))
        super().__init__(net=net)


@pytest.mark.extended
def test_model_on_the_meta_device():
    def scenario(run):
        model, callback = OnMeta(), WeightAveraging()
        history = []
        model.on_train_batch_end = lambda *_: history.append(weights_of(model))
        found = run.fit(model, tokens(), None, [callback])["weights"]
        assert held(average_of(callback)) == held(model)
        assert_close(found, {k: torch.stack([h[k] for h in history]).mean(0) for k in found})

    launch("2x1", scenario)


@pytest.mark.extended
def test_pretrained_model_with_lora_from_configure_model():
    torch.manual_seed(0)
    tiny("llama").net.save_pretrained("base")

    def build():
        base = AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
        return with_lora(Language(net=base)).net

    def model():
        # At a higher rate, these random adapters blow up rounding errors, with no average too.
        return BuiltLate(build, optimizer=lambda own: torch.optim.SGD(own.parameters(), lr=0.002))

    def scenario(run):
        plugins = [ShardedCheckpointIO(save_frozen=False)] if run.layout else []
        first = fit_and_save(run, model(), ema(), plugins=plugins)
        options = {"ckpt_path": f"{run.layout}.ckpt", "max_epochs": 2}
        return first, fit_and_save(run, model(), ema(), **options)

    assert_matches_reference("2x2", scenario)


@pytest.mark.parametrize("layout", in_tiers(["2x1", "1x1", "1x2"], 1, 2))
def test_packed_weights_and_constant_integers_stay_as_they_are(layout):
    """On one device, stock Lightning changes both."""
    torch.manual_seed(0)
    tiny("llama").net.save_pretrained("base")

    def build(storage):
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=storage)
        base = AutoModelForCausalLM.from_pretrained("base", quantization_config=config)
        base.register_buffer("positions", torch.arange(512))
        return with_lora(Language(net=base)).net

    def fit(run, storage, callbacks):
        model = BuiltLate(partial(build, storage))
        weights = run.fit(model, tokens(36), None, callbacks)["weights"]
        names = [k for k in weights if k.endswith(("base_layer.weight", "positions"))]
        assert len(names) > 1
        return {name: weights[name].view(torch.uint8) for name in names}

    def scenario(run):
        for storage in ("uint8", "bfloat16"):
            assert_identical(fit(run, storage, [ema(decay=0.9)]), fit(run, storage, []))

    launch(layout, scenario)


@pytest.mark.extended
def test_average_starts_from_a_checkpoint_that_has_none():
    def scenario(run):
        def build():
            torch.manual_seed(0)
            model = Language()
            model.net.layers[0].requires_grad_(False)
            return model

        plugins = [ShardedCheckpointIO(save_frozen=False)] if run.layout else []
        run.fit(build(), tokens(24), plugins=plugins)
        run.last_trainer.save_checkpoint(path := f"plain {run.layout}.ckpt")
        return fit_and_save(
            run, build(), ema(update_starting_at_step=5), ckpt_path=path, max_epochs=2
        )

    assert_matches_reference("2x1", scenario)


@pytest.mark.extended
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_average_keeps_the_dtype_in_which_the_model_was_built(precision):
    class Late(Language):
        def configure_model(self):
            torch.manual_seed(0)
            self.net = Net() if isinstance(self.net, nn.Identity) else self.net

    def scenario(run):
        models = Language(), Late(net=nn.Identity())
        return [fit_and_save(run, model, ema(), precision=precision)[1] for model in models]

    for saved in assert_matches_reference("2x1", scenario, tolerance=2e-2):
        assert {value.dtype for value in saved["state_dict"].values()} == {torch.float32}


@pytest.mark.extended
@pytest.mark.parametrize("options", [{"replicate_size": 2}, {"cpu_offload": True}], ids=str)
def test_batchnorm_with_replicas_and_offload(options):
    def scenario(run):
        model = Regression(nn.Sequential(MLP(), nn.BatchNorm1d(WIDTH)))
        return run.fit(model, vectors(), None, [ema()], strategy=options)

    assert_matches_reference("4x1" if "replicate_size" in options else "2x1", scenario)


@pytest.mark.extended
def test_ranks_validate_with_the_same_statistics_under_local_batchnorm():
    class Validates(Regression):
        def validation_step(self, batch, batch_idx):
            self.seen = self.net[1].running_mean.clone()

    def scenario(run):
        model = Validates(nn.Sequential(MLP(), nn.BatchNorm1d(WIDTH)))
        run.fit(model, vectors(), vectors(12), [ema()], strategy={"local_batchnorm": True})
        return model.seen

    assert_identical(*launch("2x1", scenario))


def test_callback_is_usable_after_fit():
    def scenario(run):
        model, callback = BuiltLate(lambda: tiny("llama").net), WeightAveraging()
        other, attributes = Language(), set(vars(callback))
        said = warnings_of(lambda: fit_and_save(run, model, callback))
        if run.layout:
            assert not any("WeightAveraging" in text for text in said)
            assert set(vars(callback)) == attributes
        trainer, loader = run.last_trainer, run.loader(tokens(12), shuffle=False)
        found = trainer.validate(model, loader, ckpt_path=f"{run.layout}.ckpt", verbose=False)
        if run.layout:
            held(model)  # From here on, the shards may change without a trace.
        run.fit(model, tokens(12), None, [callback])
        assert not run.layout or held(average_of(callback)) == held(model)
        again = run.fit(other, tokens(24), None, [callback])
        assert_identical(
            weights_of(average_of(pickle.loads(pickle.dumps(callback)))), weights_of(other)
        )
        return found, again, whole_output(average_of(callback))

    def whole_output(module):
        with torch.no_grad():
            return module(tokens(2)).clone()

    assert_matches_reference("2x1", scenario)


@pytest.mark.parametrize("single_file", in_tiers([True, False], quick=0, in_ci=1))
def test_no_rank_holds_a_whole_copy_at_start_up_or_in_a_save_or_a_resume(single_file):
    width, layers = 1024, 24
    size = 4 * width**2 * layers

    class Wide(Regression):
        def configure_model(self):
            if self.net is None:
                self.net = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    def scenario(run, averages, **options):
        memory = PeakMemory("cpu")
        memory.reset()
        trainer = run.trainer(
            {"resident_bytes": 0},
            callbacks=[ema()] if averages else [],
            plugins=[ShardedCheckpointIO(single_file=single_file)],
            max_epochs=1 + len(options),
        )
        trainer.fit(Wide(None), run.loader(torch.randn(24, width)), **options)
        trainer.save_checkpoint("saved.ckpt")
        return memory.read()

    without, fresh = (max(launch("4x1", partial(scenario, averages=own))) for own in (False, True))
    resumed = max(launch("4x1", partial(scenario, averages=True, ckpt_path="saved.ckpt")))
    assert fresh < without + size / 2
    assert resumed < without + size
