"""Loops in any order, routes that change, and several models."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn, optim

from tests.families import tiny
from tests.harness import assert_matches_reference, weights_of, whole
from tests.models import MLP, WIDTH, Language, Net, adamw, cross_entropy, sgd, tokens, vectors

pytestmark = [pytest.mark.both_engines, pytest.mark.parametrize("layout", ["2x1", "2x2"])]


def test_validation_inside_an_accumulation_window(layout):
    def scenario(run):
        return run.fit(
            Language(), tokens(72), tokens(24), accumulate_grad_batches=3, val_check_interval=2
        )

    assert len(assert_matches_reference(layout, scenario)["validation"]) == 4


@pytest.mark.parametrize("style", ["one trainer", "several", "inference mode"])
@pytest.mark.also_simulated
def test_every_loop_in_turn_on_one_model(layout, style):
    class Inferring(Language):
        def forward(self, ids):
            forced = style == "inference mode" and not self.training
            with torch.inference_mode() if forced else contextlib.nullcontext():
                return super().forward(ids)

    def scenario(run):
        model, shared = Inferring(adamw), run.trainer()
        held_out = run.loader(tokens(24, seed=3), shuffle=False)

        def trainer():
            return shared if style == "one trainer" else run.trainer()

        results = [trainer().validate(model, held_out, verbose=False)]
        trainer().fit(model, run.loader(tokens()), held_out)
        results.append(trainer().test(model, held_out, verbose=False))
        shared.fit_loop.max_epochs = 2
        trainer().fit(model, run.loader(tokens()), held_out)
        last = trainer()
        batches = last.predict(model, torch.utils.data.DataLoader(tokens(7), 2))
        results.append(last.strategy.gather_predictions(batches) if run.layout else batches)
        return results, weights_of(model)

    assert_matches_reference(layout, scenario)


def test_layers_skipped_reordered_and_repeated(layout):
    routes = [[0, 1, 2], [2, 0], [1, 1, 0, 1], [], [0, 1, 2]]

    class Changing(Language):
        def training_step(self, batch, batch_idx):
            return self.loss(batch, route=routes[batch_idx])

    def scenario(run):
        return [run.fit(Changing(make, layers=3), tokens(60)) for make in (sgd, adamw)]

    grads = assert_matches_reference(layout, scenario)[1]["grads"]
    assert ["net.layers.1.attn.q_norm.weight" in step for step in grads] == [1, 0, 1, 0, 1]


def test_student_with_frozen_teacher_and_two_forwards(layout):
    class Preference(Language):
        def __init__(self):
            super().__init__()
            self.teacher = Net(layers=3).requires_grad_(False).eval()

        def training_step(self, batch, batch_idx):
            def margin(sequence):
                own, taught = self(sequence[:, :-1]), self.teacher(sequence[:, :-1])
                gaps = (own.log_softmax(-1) - taught.log_softmax(-1)).gather(
                    -1, sequence[:, 1:, None]
                )
                return gaps.mean((1, 2))

            return -F.logsigmoid(margin(batch) - margin(batch.flip(1))).mean()

    assert_matches_reference(layout, lambda run: run.fit(Preference(), tokens(), tokens(12)))


def test_actor_critic_and_reference_with_rollouts(layout):
    class Reinforce(LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.actor, self.critic = Net(), Net(layers=1)
            self.reference = copy.deepcopy(self.actor).requires_grad_(False)

        def training_step(self, batch, batch_idx):
            for optimizer, learner in zip(self.optimizers(), ("actor", "critic"), strict=True):
                with torch.no_grad():
                    rollout = self.actor.generate(batch[:, :4], 3)
                    baseline = cross_entropy(self.reference(rollout[:, :-1]), rollout)
                value = self.critic(rollout).mean()
                loss = cross_entropy(self.actor(rollout[:, :-1]), rollout) + value - baseline
                optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()
                assert self.get_submodule(learner).embed.weight.grad is not None

        def on_fit_end(self):
            self.sample = self.actor.generate(tokens(2).to(self.actor.positions.device), 4).cpu()

        def configure_optimizers(self):
            return optim.SGD(self.actor.parameters(), 0.05), adamw(self.critic)

    def scenario(run):
        model = Reinforce()
        return run.fit(model, tokens()), model.sample

    assert_matches_reference(layout, scenario)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.also_simulated
def test_gan_with_toggled_optimizers(layout, precision):
    class GAN(LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator = nn.Sequential(MLP(), MLP())
            self.critic = nn.Sequential(MLP(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 1))

        def training_step(self, batch, batch_idx):
            for_generator, for_critic = self.optimizers()
            with self.toggled_optimizer(for_critic):
                fake = self.generator(batch.flip(-1))
                loss = F.softplus(self.critic(fake)).mean() + F.softplus(-self.critic(batch)).mean()
                self.update(for_critic, loss)
            with self.toggled_optimizer(for_generator):
                fake = self.generator(batch.flip(-1))
                self.update(for_generator, F.softplus(-self.critic(fake)).mean())

        def update(self, optimizer, loss):
            self.manual_backward(loss)
            optimizer.step()
            optimizer.zero_grad()

        def configure_optimizers(self):
            return sgd(self.generator), sgd(self.critic)

    def scenario(run):
        return run.fit(GAN(), vectors(), precision=precision)

    found = assert_matches_reference(layout, scenario, 1e-5 if precision == "32-true" else 3e-2)
    assert [len(step) for step in found["grads"]] == [9, 10] * 4


def test_average_of_the_weights_stays_sharded(layout):
    class Averaged(Language):
        """The recipe in docs/guide/your-code.md."""

        def __init__(self):
            super().__init__(lambda model: sgd(model.net))
            self.average = copy.deepcopy(self.net).requires_grad_(False)

        @torch.no_grad()
        def on_train_batch_end(self, *_):
            for average, current in zip(
                self.average.parameters(), self.net.parameters(), strict=True
            ):
                average.lerp_(current, 0.3)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", cross_entropy(self.average(batch[:, :-1]), batch), sync_dist=True)

    def scenario(run):
        model = Averaged()
        record = run.fit(model, tokens(), tokens(24), val_check_interval=2)
        if run.layout:
            weight = model.average.layers[0].attn.q_proj.weight
            assert weight.to_local().numel() * run.world_size == weight.numel()
        return record

    assert_matches_reference(layout, scenario)


@pytest.mark.extended
def test_lightnings_weight_averaging(layout):
    def scenario(run):
        path, options = f"{run.layout}.ckpt", {"val_check_interval": 2}
        first = run.fit(
            Language(), tokens(), tokens(24), [EMAWeightAveraging(decay=0.6)], **options
        )
        run.last_trainer.save_checkpoint(path)
        callbacks = [EMAWeightAveraging(decay=0.6)]
        return first, run.fit(
            Language(), tokens(), tokens(24), callbacks, path, max_epochs=2, **options
        )

    assert_matches_reference(layout, scenario)


@pytest.mark.also_simulated
def test_hugging_face_generate_with_a_cache(layout):
    def scenario(run):
        model, samples = tiny("llama"), []

        def generate(*_):
            prompt = tokens(2).to(model.net.device).clamp(3, 19)
            samples.append(whole(model.net.generate(prompt, max_new_tokens=4, do_sample=False)))

        model.on_train_batch_end = model.on_fit_end = generate
        return run.fit(model, tokens(24)), samples

    assert len(assert_matches_reference(layout, scenario)[1]) == 3
