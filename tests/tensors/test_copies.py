"""Copies of weights that only some ranks make, or make in other ways, are still right."""

import collections
import copy
import io

import pytest
import torch
from torch import nn

from tests.harness import assert_close, assert_matches_reference, launch, whole
from tests.models import MLP, WIDTH, Regression, vectors


def weight_of(module):
    return module.net.gate_proj.weight


def test_equal_copies_that_ranks_change_by_other_operations():
    class Branches(Regression):
        def on_train_start(self):
            self.kept, self.first = weight_of(self).detach().clone(), whole(weight_of(self))

        def on_train_end(self):
            for tensor in (self.kept, self.first):
                tensor.mul_(2) if self.global_rank == 0 else tensor.add_(2)

    def scenario(run):
        run.fit(model := Branches(MLP()), vectors(24))
        assert_close(whole(model.kept), model.first)

    launch("2x1", scenario)


class ClonesGradients(Regression):
    def on_before_optimizer_step(self, optimizer):
        if self.global_rank == 0:
            self.logged = [parameter.grad.clone() for parameter in self.parameters()]
        for parameter in self.parameters():
            parameter.grad = parameter.grad.clone()


class RestoresWeights(Regression):
    def on_train_batch_end(self, *_):
        backups = [parameter.detach().clone() for parameter in self.parameters()]
        if self.global_rank == 0:
            self.best = [parameter.detach().clone() for parameter in self.parameters()]
        for parameter, backup in zip(self.parameters(), backups, strict=True):
            parameter.data = backup


class StartsAdagrad(Regression):
    def configure_optimizers(self):
        optimizer = torch.optim.Adagrad(self.parameters(), lr=0.1, eps=1e-3)
        if self.global_rank == 0:
            self.sums = [torch.full_like(parameter, 0) for parameter in self.parameters()]
        return optimizer


class ScalesItsOwnGradient(Regression):
    def on_before_optimizer_step(self, optimizer):
        weight = weight_of(self)
        weight.grad = total = torch.zeros_like(weight).add_(torch.ones(weight.shape))
        total.mul_(0.01)


@pytest.mark.slow_path("more copies of a weight")
def test_copies_that_become_gradients_weights_and_state():
    kinds = ClonesGradients, RestoresWeights, StartsAdagrad, ScalesItsOwnGradient
    assert_matches_reference("2x1", lambda run: [run.fit(k(MLP()), vectors(36)) for k in kinds])


def test_a_layer_copies_and_saves_its_own_weights():
    class Copies(nn.Linear):
        def forward(self, x):
            torch.save(self.state_dict(), file := io.BytesIO())
            states = torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(self.state_dict())
            weights = [copy.deepcopy(self.weight).detach(), *(each["weight"] for each in states)]
            return super().forward(x) + sum(weights).mean()

    assert_matches_reference(
        "2x1", lambda run: run.fit(Regression(Copies(WIDTH, WIDTH)), vectors())
    )


def test_batches_whose_classes_index_in_their_own_way():
    class Record(collections.namedtuple("Record", "x")):
        def __getitem__(self, key):
            return getattr(self, key if isinstance(key, str) else self._fields[key])

    class Fields(collections.abc.Mapping):
        def __init__(self, x):
            self.x = x

        def __getitem__(self, key):
            return getattr(self, key)

        def __iter__(self):
            return iter(vars(self))

        def __len__(self):
            return 1

        def to(self, *_, **__):
            return self

    class Unpacks(Regression):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch.x, batch_idx)

    def scenario(run):
        model = Unpacks(MLP())
        for kind in (Record, Fields):
            loader = run.loader(vectors(24), collate_fn=lambda rows, k=kind: k(torch.stack(rows)))
            run.trainer().fit(model, loader)
        return whole(weight_of(model))

    assert_matches_reference("2x1", scenario)
