"""With no option, each sample counts once and in the user's order, whatever loads it."""

import itertools
import random

import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    default_collate,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import SumMetric

from tests.harness import (
    assert_close,
    assert_identical,
    assert_matches_reference,
    assert_refused,
    launch,
    reference,
    warnings_of,
    weights_of,
)
from tests.integrations.test_fabric import launched
from tests.models import MLP, WIDTH, Regression, sgd, vectors


def numbered(samples):
    data = vectors(samples)
    data[:, 0] = torch.arange(samples) / 16
    return data


def numbers(batch):
    return (batch[:, 0] * 16).round().int().tolist()


class Stream(IterableDataset):
    def __init__(self, rows, shuffles=False):
        self.rows, self.shuffles = rows, shuffles

    def __iter__(self):
        rows = list(self.rows)
        return iter(random.sample(rows, len(rows)) if self.shuffles else rows)


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows)


class Recording(Regression):
    def __init__(self):
        super().__init__(MLP())
        self.trained, self.validated, self.total = [], [], SumMetric()

    def loss(self, batch):
        return super().training_step(batch, 0)

    def training_step(self, batch, batch_idx):
        self.trained.append((self.global_step, numbers(batch)))
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.validated += numbers(batch)
        self.log("val_rows", float(len(batch)), reduce_fx="sum")
        self.log("val_loss", self.loss(batch))
        self.total.update(batch[:, 0])

    def on_validation_epoch_end(self):
        self.log("val_total", self.total)


def by_step(run, model):
    """The samples of each optimizer step, over all data-parallel ranks."""
    everyones = [model.trained]
    if run.layout:
        everyones = [None] * run.dp
        group = model.device_mesh.get_group("data_parallel")
        torch.distributed.all_gather_object(everyones, model.trained, group)
    steps = {}
    for step, samples in (pair for trained in everyones for pair in trained):
        steps[step] = sorted(steps.get(step, []) + samples)
    return steps


def fitted(run, loader, **options):
    model, trainer = Recording(), run.trainer(**{"max_epochs": 2} | options)
    trainer.fit(model, loader)
    return by_step(run, model), weights_of(model)


def seeded():
    return torch.Generator().manual_seed(3)


def loaders(run, data):
    size = 6 // run.dp
    in_pairs = torch.arange(len(data)).flip(0).split(size)
    yield "plain", DataLoader(data, size)
    yield "drop_last", DataLoader(data, size, drop_last=True)
    yield "generator", DataLoader(data, size, shuffle=True, generator=seeded())
    yield (
        "with replacement",
        DataLoader(data, size, sampler=RandomSampler(data, True, 13, seeded())),
    )
    weighted = WeightedRandomSampler(torch.arange(1, 1 + len(data)), 13, generator=seeded())
    yield "weighted", DataLoader(data, size, sampler=weighted)
    yield (
        "distributed",
        DataLoader(data, size, sampler=DistributedSampler(data, run.dp, run.dp_rank)),
    )
    yield "batch sampler", DataLoader(data, batch_sampler=[part.tolist() for part in in_pairs])
    yield "stream", DataLoader(Stream(data), size)
    yield "sized stream", DataLoader(SizedStream(data), size)
    yield "stream, drop_last", DataLoader(SizedStream(data), size, drop_last=True)
    yield "divided stream", DataLoader(Stream(data[run.dp_rank :: run.dp]), size)
    yield "divided sized stream", DataLoader(SizedStream(data[run.dp_rank :: run.dp]), size)
    yield "iterable of batches", SizedStream(data.split(size))
    yield "stateful", StatefulDataLoader(data, size)


@pytest.mark.both_engines
@pytest.mark.every_layout
@pytest.mark.parametrize("layout", ["2x2", "3x1", "1x2"])
def test_training_batches_are_those_of_one_device(layout):
    def scenario(run):
        return {name: fitted(run, loader) for name, loader in loaders(run, numbered(13))}

    steps, _ = assert_matches_reference(layout, scenario)["plain"]
    assert list(steps.values()) == [list(range(6)), list(range(6, 12)), [12]] * 2


@pytest.mark.every_layout
@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("layout", ["3x1", "2x2"])
def test_evaluation_counts_each_sample_once(layout):
    def validated(run, loader, **options):
        torch.manual_seed(0)
        return run.trainer(**options).validate(Recording(), loader, verbose=False)

    def scenario(run):
        results = {
            (name, samples): validated(run, loader)
            for samples in (1, 13)
            for name, loader in loaders(run, numbered(samples))
            if samples > 1 or not ("drop_last" in name or "with" in name or "weighted" in name)
        }
        mixed = [DataLoader(numbered(samples), 6 // run.dp) for samples in (1, 14)]
        limited = validated(run, DataLoader(numbered(13), 6 // run.dp), limit_val_batches=2)
        return results, validated(run, mixed), limited

    assert_matches_reference(layout, scenario)


def test_fabric():
    def scenario(run):
        fabric, results = launched(run), {}
        for name, loader in loaders(run, numbered(13)):
            if not isinstance(loader, DataLoader):
                continue
            net, total, loader = MLP(), SumMetric(), fabric.setup_dataloaders(loader)
            net.total = total
            net, optimizer = fabric.setup(net, sgd(net))
            sizes, seen = [], []
            for batch in (batch for _ in range(2) for batch in loader):
                fabric.backward((net(batch) - batch).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                total.update(batch[:, 0])
                sizes.append(int(fabric.all_reduce(len(batch), reduce_op="sum")))
            for batch in loader:
                with torch.no_grad():
                    fabric.all_reduce(net(batch).mean())
                seen += numbers(fabric.all_gather(batch).reshape(-1, WIDTH))
            results[name] = weights_of(net), sizes, total.compute(), sorted(seen)
        return results

    assert_matches_reference("2x1", scenario)


def test_fabric_evaluation_gives_all_ranks_a_batch_where_it_can_or_must():
    def scenario(run):
        fabric = launched(run)
        net, found = fabric.setup(MLP()), []
        for size, syncs in ((3, False), (1, True), (1, False)):
            loader, seen = fabric.setup_dataloaders(DataLoader(numbered(13), size)), []
            with torch.no_grad():
                for batch in loader:
                    net(batch)
                    seen.append(numbers(fabric.all_gather(batch).flatten(0, 1) if syncs else batch))
            found.append(seen)
        return found

    first, second = launch("2x1", scenario)
    assert first[0] == [[0, 2, 4], [6, 8, 10], [12]] and second[0] == [[1, 3, 5], [7, 9], [11]]
    assert first[1] == second[1] == [[n, n + 1] for n in range(0, 12, 2)] + [[12]]
    assert sorted(first[2] + second[2]) == [[n] for n in range(13)]


def test_fabric_epoch_after_a_look_at_one_batch_on_rank_zero():
    def scenario(run):
        loader = launched(run).setup_dataloaders(DataLoader(numbered(12), 2, shuffle=True))
        if run.rank == 0:
            next(iter(loader))
        return [numbers(torch.cat(list(loader))) for _ in range(2)]

    first, second = launch("2x1", scenario)
    assert first[0] != first[1]
    assert sorted(first[0] + second[0]) == sorted(first[1] + second[1]) == list(range(12))


def test_subclasses_of_loaders_and_batch_samplers():
    class Endless(DataLoader):
        """It starts its workers once, as YOLO's and timm's do."""

        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.length = len(self.batch_sampler)
            vars(self)["batch_sampler"] = itertools.cycle(self.batch_sampler)
            self.running = super().__iter__()

        def __len__(self):
            return self.length

        def __iter__(self):
            return itertools.islice(self.running, self.length)

    class Rotating(list):
        def set_epoch(self, epoch):
            self[:] = [(n + epoch) % 12 for n in range(12)]

    class Own(BatchSampler):
        pass

    class Growing(Recording):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.batch_sampler.batch_size *= 2

    def grown(run, batches):
        model = Growing()
        run.trainer(max_epochs=2).fit(model, DataLoader(numbered(12), batch_sampler=batches))
        return by_step(run, model)

    def scenario(run):
        data, size = numbered(12), 6 // run.dp
        share = DistributedSampler(data, run.dp, run.dp_rank)
        endless = [fitted(run, Endless(data, size, sampler=each)) for each in (None, share)]
        kinds = Own, BatchSampler
        return endless, [grown(run, kind(Rotating(range(12)), size, False)) for kind in kinds]

    assert_matches_reference("2x1", scenario)


def test_stream_that_divides_itself_by_its_own_draws():
    class Drawing(IterableDataset):
        def __init__(self, run):
            self.rank, self.ranks = run.dp_rank, run.dp

        def __iter__(self):
            random.seed(7)
            rows = list(numbered(12))
            drawn = (rows.pop(random.randrange(len(rows))) for _ in range(12))
            yield from itertools.islice(drawn, self.rank, None, self.ranks)

    assert_matches_reference("2x1", lambda run: fitted(run, DataLoader(Drawing(run), 4 // run.dp)))


@pytest.mark.parametrize("place", ["layer", "dict", "list"])
def test_idle_rank_runs_a_step_that_later_code_depends_on(place):
    class Annealing(Recording):
        def __init__(self):
            super().__init__()
            self.net.steps, self.settings, self.latest = 0, {"scale": 1.0}, []

        def training_step(self, batch, batch_idx):
            if place == "layer":
                self.net.steps += 1
            elif place == "dict":
                self.settings["scale"] *= 0.8
            else:
                self.latest.append(batch_idx)
            return self.loss(batch) * self.settings["scale"] / (1 + self.net.steps)

        def on_train_batch_end(self, *_):
            if place == "list":
                self.latest.pop()

    def scenario(run):
        model = Annealing()
        run.trainer(max_epochs=2).fit(model, DataLoader(numbered(13), 6 // run.dp))
        return weights_of(model)

    assert_matches_reference("2x1", scenario)


def test_resume_of_a_stream_that_draws_while_a_rank_is_idle():
    class Stateful(Stream):
        position = 0

        def __iter__(self):
            while self.position < len(self.rows):
                self.position += 1
                yield self.rows[self.position - 1] + random.random() / 99
            self.position = 0

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    def loader(run):
        return StatefulDataLoader(Stateful(numbered(16).split([4, 12])[run.dp_rank]), 2)

    def fit(run, ckpt_path=None):
        model, saver = (
            Recording(),
            ModelCheckpoint(".", "{step}", every_n_train_steps=4, save_top_k=-1),
        )
        trainer = run.trainer(max_epochs=2, callbacks=[saver], enable_checkpointing=True)
        trainer.fit(model, loader(run), ckpt_path=ckpt_path)
        return weights_of(model)

    def by_fabric(run, resumes=False):
        fabric, net, own = launched(run), MLP(), loader(run)
        (net, optimizer), wrapped = fabric.setup(net, sgd(net)), fabric.setup_dataloaders(own)
        state = {"net": net, "optimizer": optimizer, "loader": own, "step": 0}
        if resumes:
            fabric.load("fabric.ckpt", state)
        for batch in wrapped:
            fabric.backward((nn.functional.dropout(net(batch)) - batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
            if state["step"] == 4:
                fabric.save("fabric.ckpt", state)
        return weights_of(net), state["step"]

    expected = launch("2x1", fit)
    assert_identical(launch("2x1", lambda run: fit(run, "step=4.ckpt")), expected)
    expected = launch("2x1", by_fabric)
    assert_identical(launch("2x1", lambda run: by_fabric(run, resumes=True)), expected)


def test_stream_that_shuffles_itself_also_in_workers_and_with_a_seed_for_each_rank():
    def scenario(run):
        seed_everything(run.rank, workers=True)
        data = numbered(14)
        streams = [DataLoader(Stream(data, True), 2, num_workers=n) for n in (0, 1)]
        found = [fitted(run, each)[0] for each in (*streams, DataLoader(data, 2, shuffle=True))]
        whole = fitted(run, DataLoader(Stream(data), 7), use_distributed_sampler=False)[0]
        return [[sample for step in steps.values() for sample in step] for steps in found], whole

    orders, whole = launch("2x1", scenario)[0]
    for order in orders:
        assert sorted(order[:14]) == sorted(order[14:]) == list(range(14))
        assert order[:14] != order[14:]
    assert whole[0] == sorted([*range(7)] * 2)


class MomentumInStep(Recording):
    """Its step does what all ranks must do, so an idle rank runs it on a repeat."""

    def __init__(self, how):
        super().__init__()
        self.how, self.count = how, 0
        self.teacher = nn.Linear(WIDTH, 42).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        if self.how == "write":
            self.teacher.weight.lerp_(self.net.up_proj.weight.detach(), 0.5)
        elif self.how == "count":
            self.count += 1
        self.total.update(batch[:, 0])
        self.log("rows", float(len(batch)), on_step=False, on_epoch=True, reduce_fx="sum")
        return self.loss(batch) * (1 + self.count / 9)


@pytest.mark.both_engines
@pytest.mark.also_simulated
@pytest.mark.parametrize("layout", ["2x2", "3x1"])
def test_ranks_with_unequal_numbers_of_batches_finish(layout):
    def own_batches(run, lengths):
        shares = [
            numbered(40)[12 * rank :][:length].split(2) for rank, length in enumerate(lengths)
        ]
        shares = [share if length else () for share, length in zip(shares, lengths, strict=True)]
        if run.layout:
            return shares[run.dp_rank]
        return [torch.cat([share[i] for share in shares if i < len(share)]) for i in range(6)]

    def scenario(run):
        results, ranks = [], int(layout[0])
        for how, lengths, kind in [
            ("nothing", (3, 11, 6), SizedStream),
            ("write", (12, 5, 1), Stream),
            ("count", (0, 11, 4), Stream),
        ]:
            model = MomentumInStep(how)
            loader = DataLoader(kind(own_batches(run, lengths[:ranks])), batch_size=None)
            trainer = run.trainer(max_epochs=2, accumulate_grad_batches=4)
            trainer.fit(model, loader)
            logged = trainer.callback_metrics["rows"].cpu(), model.total.compute().cpu()
            results.append((weights_of(model), logged, trainer.global_step))
        return results

    assert_matches_reference(layout, scenario)


def test_sampler_that_divides_by_itself_is_refused_and_an_unseeded_one_takes_one_order():
    def with_sampler(make):
        return lambda run: fitted(run, DataLoader(numbered(12), 3, sampler=make(run)))[0]

    divided = with_sampler(lambda run: range(run.rank, 12, 2))
    assert_refused("2x1", divided, "gives each rank other samples", "use_distributed_sampler=False")
    unseeded = with_sampler(lambda run: random.Random(run.rank).sample(range(12), 12))
    steps = launch("2x1", unseeded)[0]
    assert sorted(steps[0] + steps[1]) == list(range(12))


def test_the_users_own_loader_is_the_one_that_runs():
    class Changing(Recording):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.loader.collate_fn = lambda rows: 2 * default_collate(rows)

        def on_train_batch_end(self, *_):
            if hasattr(self.loader, "state_dict"):
                self.positions.append(self.loader.state_dict()["_num_yielded"])

    def scenario(run):
        results = []
        for kind in (DataLoader, StatefulDataLoader):
            model, trainer = Changing(), run.trainer(max_epochs=2)
            model.loader, model.positions = kind(numbered(12), 6 // run.dp), []
            trainer.fit(model, model.loader)
            assert isinstance(trainer.train_dataloader, DataLoader)
            assert trainer.train_dataloader.dataset is model.loader.dataset
            assert sum(map(len, model.loader)) == 12
            results.append((weights_of(model), model.positions))
        return results

    assert assert_matches_reference("2x1", scenario)[1][1] == [1, 2, 1, 2]


def test_fabric_resumes_a_stateful_loader_in_its_second_epoch():
    def steps(run, fabric, stop=None, resumes=False):
        loader = StatefulDataLoader(numbered(18), 3, shuffle=True, generator=seeded())
        wrapped, seen = fabric.setup_dataloaders(loader), []
        state = {"own": loader, "epoch": 0}
        if resumes:
            fabric.load("loader.ckpt", state)
        for epoch in range(state["epoch"], 3):
            for batch in wrapped:
                seen.append(numbers(batch))
                if len(seen) == stop:
                    fabric.save("loader.ckpt", {"own": wrapped, "epoch": epoch})
                    return seen
        return seen

    def scenario(run):
        fabric = launched(run)
        whole = steps(run, fabric)
        found = steps(run, fabric, stop=4) + steps(run, fabric, resumes=True)
        assert found[:6] == whole[:6] and len(found) == 9
        return found[6:]

    first, second = launch("2x1", scenario)
    assert sorted(sum(first + second, [])) == list(range(18))  # noqa: RUF017


class Joined(Recording):
    def training_step(self, batch, batch_idx):
        return super().training_step(torch.cat(batch) if isinstance(batch, list) else batch, 0)


@pytest.mark.parametrize("kind", ["combined", "generator", "batch sampler"])
def test_resume_in_mid_epoch(kind):
    def loader(run):
        size, data = 6 // run.dp, numbered(30)
        if kind == "generator":
            return DataLoader(data, size, shuffle=True, generator=seeded())
        if kind == "batch sampler":
            return DataLoader(data, batch_sampler=torch.arange(30).view(-1, size).tolist())
        parts = [StatefulDataLoader(data, size), DataLoader(data[:12], size, shuffle=True)]
        return CombinedLoader(parts, "max_size_cycle")

    def fit(run, ckpt_path=None):
        model, saver = Joined(), ModelCheckpoint(".", "{step}", every_n_train_steps=8)
        trainer = run.trainer(max_epochs=3, callbacks=[saver], enable_checkpointing=True)
        messages = warnings_of(lambda: trainer.fit(model, loader(run), ckpt_path=ckpt_path))
        assert not [m for m in messages if "not resumable" in m or "carried over" in m]
        return {s: seen for s, seen in by_step(run, model).items() if s >= 8}, weights_of(model)

    expected = launch("2x1", fit)[0]
    assert_identical(launch("2x1", lambda run: fit(run, "step=8.ckpt"))[0], expected)
    if kind != "batch sampler":
        assert_close(launch("3x1", lambda run: fit(run, "step=8.ckpt"))[0], expected)


def test_predictions_of_a_stream_come_once():
    def scenario(run):
        model, results = Recording(), []
        for samples in (11, 2):
            trainer = run.trainer()
            own = trainer.predict(model, DataLoader(Stream(numbered(samples)), 2))
            results.append(trainer.strategy.gather_predictions(own) if run.layout else own)
        return results

    assert_close(launch("3x1", scenario)[0], reference(scenario))
