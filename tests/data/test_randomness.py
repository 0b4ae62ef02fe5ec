"""`seed_per_rank`: distinct draws for distinct batches, equal ones on peers, exact resume."""

import random

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Dataset

from tests.harness import assert_identical, launch, weights_of
from tests.integrations.test_fabric import launched
from tests.models import Language, Net, tokens


def draw(device):
    return (
        random.random(),
        np.random.rand(),
        torch.rand(()).item(),
        torch.rand((), device=device).item(),
    )


class Sampling(Language):
    def __init__(self):
        super().__init__()
        self.in_steps, self.between_steps = [], []

    def loss(self, batch):
        self.in_steps.append(draw(self.device))
        return super().loss(batch) * (1 + sum(self.in_steps[-1]))

    def predict_step(self, batch, batch_idx):
        self.loss(batch)

    def on_train_batch_start(self, *_):
        self.between_steps.append(draw(self.device))


def fit(run, model, strategy=None, **options):
    random.seed(0)
    np.random.seed(0)
    options |= {"strategy": strategy, "max_epochs": 2}
    run.fit(model, tokens(36), tokens(24), **options)
    return model


@pytest.mark.both_engines
@pytest.mark.also_simulated
def test_distinct_for_distinct_batches_and_exact_after_a_resume():
    def whole_run(run):
        saving = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
        model = fit(run, Sampling(), callbacks=[saving], enable_checkpointing=True)
        trained = weights_of(model), model.in_steps[-4:]
        for _ in range(2):
            run.last_trainer.predict(model, run.loader(tokens(12), shuffle=False))
        return model.in_steps, model.between_steps, trained

    def resumed(run):
        model = fit(run, Sampling(), ckpt_path="step=4.ckpt")
        return weights_of(model), model.in_steps[-4:]

    in_steps, between_steps, trained = zip(*launch("2x2", whole_run), strict=True)
    assert in_steps[0] == in_steps[1] and in_steps[2] == in_steps[3]
    for by_generator in zip(*in_steps[0], *in_steps[2], strict=True):
        assert len(set(by_generator)) == len(by_generator)
    assert all(own == between_steps[0] for own in between_steps)
    assert_identical(launch("2x2", resumed), list(trained))


def test_false_gives_all_ranks_the_same_numbers():
    first, second = launch(
        "2x1", lambda run: fit(run, Sampling(), {"seed_per_rank": False}).in_steps
    )
    assert first == second


@pytest.mark.parametrize("workers", [0, 1])
def test_datasets_and_transfer_hooks_draw_for_each_rank_too(workers):
    class Draws(Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return torch.tensor(draw("cpu")[:3])

    class Augmenting(Language):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            drawn.extend([*batch.flatten().tolist(), torch.rand(()).item()])
            return tokens(2).to(self.device)

    def scenario(run):
        seed_everything(1)
        run.trainer(max_epochs=2).fit(Augmenting(), DataLoader(Draws(), 3, num_workers=workers))
        return drawn

    drawn = []
    first, second = launch("2x1", scenario)
    assert len(set(first + second)) == 2 * 4 * (3 * 3 + 1)


def test_validation_that_seeds_itself_draws_the_same_each_time():
    class Seeded(Sampling):
        def on_validation_start(self):
            torch.manual_seed(7)

    def scenario(run):
        model = fit(run, Seeded(), num_sanity_val_steps=0)
        return model.in_steps[3:5], model.in_steps[8:]

    (first, again), (second, _) = launch("2x1", scenario)
    assert first == again != second and first[0] != first[1]


def test_fabric_separates_the_streams_with_the_first_batch():
    def scenario(run):
        seed_everything(1)
        return [draw(run.device) for _ in launched(run).setup_dataloaders(DataLoader(tokens(4)))]

    first, second = launch("2x1", scenario)
    assert len({value for drawn in first + second for value in drawn}) == 16


def test_fabric_separates_the_streams_at_a_call_and_saves_them():
    def scenario(run):
        fabric = launched(run)
        model = fabric.setup(Net())

        @torch.no_grad()
        def sample():
            model(tokens(2).to(run.device))
            return draw(run.device)

        draws = [sample(), sample()]
        fabric.seed_everything(1)
        draws.append(sample())
        fabric.save("last.ckpt", {"model": model})
        draws.append(sample())
        fabric.load("last.ckpt", {"model": model})
        assert sample() == draws[-1]
        return draws

    draws = launch("2x2", scenario)
    assert draws[0] == draws[1] and draws[2] == draws[3]
    for by_generator in zip(*draws[0], *draws[2], strict=True):
        assert len(set(by_generator)) == len(by_generator)


class Noise(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.rand(())


@pytest.mark.parametrize("workers", [0, 1])
def test_each_pass_over_a_dataset_draws_anew_until_a_new_seed(workers):
    class Echo(Language):
        def predict_step(self, batch, batch_idx):
            return batch.tolist()

    def scenario(run):
        loader, model, passes = DataLoader(Noise(), 2, num_workers=workers), Echo(), []
        for seed in (1, None, 1):
            seed and torch.manual_seed(seed)
            passes += run.trainer().predict(model, loader)
        wrapped = launched(run).setup_dataloaders(loader)
        return passes, [batch.tolist() for _ in range(2) for batch in wrapped]

    (first, second, third), by_fabric = launch("2x1", scenario)[0]
    assert first == third != second and by_fabric[0] != by_fabric[1]


def test_fabric_draws_alike_between_the_passes_of_a_loader():
    def scenario(run):
        fabric, folds, in_passes = launched(run), [], []
        seed_everything(1)
        model = fabric.setup(Net())
        for _ in range(2):
            folds.append(draw(run.device))
            for batch in fabric.setup_dataloaders(DataLoader(tokens(8), 2)):
                fabric.backward(model(batch).mean())
                in_passes += draw(run.device)
        return folds, in_passes

    (folds, own), (others_folds, others) = launch("2x1", scenario)
    assert folds == others_folds and folds[0] != folds[1]
    assert len(set(own + others)) == 2 * 2 * 2 * 4
