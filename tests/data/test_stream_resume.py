"""A stream resumes on any layout, with each sample once."""

import itertools
import math
import random
import shutil
from collections import Counter
from functools import partial

import datasets
import litdata
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, default_collate, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_sharded.comm import progress
from lightning_sharded.data.stream import part
from tests.data.streams import (
    ROWS,
    Counting,
    Plain,
    Sized,
    Stateful,
    across,
    by_fabric,
    by_trainer,
    from_chunks,
    from_files,
    ids_in,
    vectors_of,
    write_chunks,
    write_files,
)
from tests.data.test_each_sample_once import Stream
from tests.harness import assert_identical, assert_refused, launch, reference, warnings_of
from tests.integrations.test_fabric import launched
from tests.models import MLP, sgd

ALL = list(range(ROWS))
RESIZED = ["2x2", "3x1", "1x2"]


def extended(*values, **options):
    return pytest.param(*values, marks=pytest.mark.extended, **options)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def noisy(rows):
    random.random()
    return default_collate(rows)


def shuffled(kind="parquet"):
    return from_files(kind).shuffle(seed=1, buffer_size=12)


def skipped():
    """`datasets` itself sleeps for seconds after it has mixed Parquet files."""
    return from_files("jsonl").shuffle(seed=1, buffer_size=12, max_buffer_input_shards=1).skip(10)


def split_by_node(run):
    return split_dataset_by_node(shuffled("jsonl"), run.dp_rank, run.dp)


def mapped():
    twice = shuffled().map(lambda rows: {"id": rows["id"] * 2}, batched=True, batch_size=5)
    once = twice.map(
        lambda rows: {"id": list(dict.fromkeys(rows["id"]))}, batched=True, batch_size=10
    )
    return once.filter(lambda row: row["id"] >= 0).with_format("torch")


def generated(shards):
    for shard in shards:
        yield from ({"id": each} for each in range(shard, ROWS, 4))


def table():
    return datasets.Dataset.from_dict({"id": ALL}).to_iterable_dataset(10)


class WithLength(DataLoader):
    def __len__(self):
        return math.ceil(ROWS / self.batch_size)


def concatenated():
    halves = [datasets.Dataset.from_dict({"id": ALL[at : at + 50]}) for at in (0, 50)]
    return datasets.concatenate_datasets([each.to_iterable_dataset(2) for each in halves])


LOADERS = {
    "plain": lambda run, n: DataLoader(Plain(), n, num_workers=2, collate_fn=noisy),
    "no workers": lambda run, n: DataLoader(Sized(), n, collate_fn=noisy),
    "other workers": lambda run, n: DataLoader(Plain(), n, num_workers=run.dp - 1),
    "stateful": lambda run, n: StatefulDataLoader(Stateful(), n, num_workers=2),
    "stateless": lambda run, n: StatefulDataLoader(Plain(), n),
    "parquet": lambda run, n: DataLoader(shuffled(), n, num_workers=2),
    "split by node": lambda run, n: StatefulDataLoader(split_by_node(run), n),
    "mapped": lambda run, n: DataLoader(mapped(), n),
    "unseeded": lambda run, n: DataLoader(from_files("parquet").shuffle(buffer_size=9), n),
    "generated": lambda run, n: DataLoader(
        datasets.IterableDataset.from_generator(
            generated, gen_kwargs={"shards": [0, 1, 2, 3]}
        ).shuffle(seed=0, buffer_size=8),
        n,
    ),
    "unnamed": lambda run, n: DataLoader(table().shuffle(buffer_size=4), n),
    "with a length": lambda run, n: WithLength(from_files("jsonl"), n),
    "concatenated": lambda run, n: DataLoader(concatenated().shuffle(seed=2, buffer_size=8), n),
    "litdata": lambda run, n: litdata.StreamingDataLoader(
        from_chunks(shuffle=True), batch_size=n, num_workers=2
    ),
    "litdata in order": lambda run, n: DataLoader(from_chunks(), n),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files("parquet")
    write_files("jsonl")
    write_chunks()


def loader_of(kind, samples=6):
    return lambda run: LOADERS[kind](run, samples // run.dp)


@pytest.mark.parametrize(
    ("train", "kind"),
    [
        (by_trainer, "plain"),
        (by_trainer, "parquet"),
        (by_fabric, "litdata"),
        *(extended(by_trainer, kind) for kind in LOADERS if kind not in ("plain", "parquet")),
        *(extended(by_fabric, kind) for kind in ("plain", "stateful", "split by node")),
    ],
)
@pytest.mark.slow_path("a loader that has a length")
def test_each_sample_once_across_three_sizes(train, kind):
    seen = across(RESIZED, train, loader_of(kind), epochs=2)
    assert sorted(ids_in(seen, 0)) == sorted(ids_in(seen, 1)) == ALL
    assert [step for _, step, _ in seen] == list(range(1, len(seen) + 1))


@pytest.mark.parametrize(
    ("train", "kind"),
    [
        (by_fabric, "parquet"),
        extended(by_trainer, "plain"),
        extended(by_trainer, "stateful"),
        extended(by_trainer, "litdata"),
        *(
            slow(train, kind)
            for train in (by_trainer, by_fabric)
            for kind in LOADERS
            if kind not in ("unseeded", "unnamed")
        ),
    ],
)
@pytest.mark.slow_path("a loader that has a length")
def test_resume_on_the_same_layout_is_bit_exact(train, kind):
    def scenario(run, stop=None, resumes=False):
        return train(run, loader_of(kind)(run), stop, resumes, epochs=2)

    whole, weights = launch("2x1", scenario)[0]
    before, _ = launch("2x1", lambda run: scenario(run, stop=23))[0]
    after, found = launch("2x1", lambda run: scenario(run, resumes=True))[0]
    assert before + after == whole and before[-1][0] == 1
    assert_identical(found, weights)


def test_no_rank_reads_all_and_each_global_batch_is_full_until_the_end():
    def scenario(run):
        read = []
        rows = shuffled().map(lambda row: read.append(row["id"]) or row)
        return by_trainer(run, DataLoader(rows, 1))[0], read

    results = launch("3x1", scenario)
    assert sorted(each for _, read in results for each in read) == ALL
    assert all(read for _, read in results)
    assert [len(ids) for *_, ids in results[0][0]] == [3] * 33 + [1]


@pytest.mark.parametrize("kind", ["stateful", "parquet", "skipped", "litdata"])
def test_resume_reads_little_again(kind, monkeypatch):
    monkeypatch.setattr(part, "_SHARE_OF_TIME_FOR_BOOKMARKS", 1.0)
    write_files("parquet", [2000], "large")
    shutil.rmtree("chunks")
    write_chunks(2000)
    read = []

    def noted(row):
        read.append(row["id"])
        return row

    class Noting(Stateful):
        def __iter__(self):
            return map(noted, super().__iter__())

    def scenario(run, stop, resumes):
        rows = from_files("parquet", "large").map(noted)
        dataset = {
            "stateful": lambda: Noting(range(2000)),
            "parquet": lambda: rows.shuffle(seed=0, buffer_size=50).map(lambda row: row),
            "skipped": lambda: rows.skip(3).shuffle(seed=0, buffer_size=50),
            "litdata": lambda: from_chunks(shuffle=True, transform=noted),
        }[kind]()
        return by_trainer(run, DataLoader(dataset, 100), stop, resumes)[0], len(read)

    before, _ = launch("1x1", lambda run: scenario(run, 15, False))[0]
    after, count = launch("1x1", lambda run: scenario(run, None, True))[0]
    assert sorted(ids_in(before + after)) == list(range(3 if kind == "skipped" else 0, 2000))
    assert count < 800


def test_replay_shows_its_progress(monkeypatch, capfd):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    batches = Stream([{"id": ids} for ids in torch.arange(ROWS).split(4)])
    assert ids_in(across(["2x1", "1x1"], by_trainer, lambda run: batches, stops=[3])) == ALL
    assert "Returning to sample 6 of the stream" in capfd.readouterr().err


class Forgetting(Counting):
    def on_load_checkpoint(self, checkpoint):
        del checkpoint["sharded2d"]["streams"]


@pytest.mark.parametrize("train", [by_trainer, extended(by_fabric)])
def test_stream_that_the_user_divides_resumes_at_its_own_size_alone(train):
    def make(run):
        return DataLoader(Plain([ALL[:4], ALL[4:], []][run.dp_rank] if run.dp > 1 else ALL), 2)

    assert sorted(ids_in(across(["2x1", "2x1"], train, make, stops=[5]))) == ALL
    fix = "Finish the epoch at data_parallel_size=2"
    assert_refused("1x2", lambda run: train(run, make(run), resumes=True), fix)
    if train is by_trainer:
        seen, _ = launch("1x1", lambda run: train(run, make(run), None, True, model=Forgetting()))[
            0
        ]
        assert sorted(ids_in(seen)) == ALL


@pytest.mark.parametrize("kind", [Plain, extended(Stateful)])
def test_stream_that_turns_out_to_divide_itself_is_refused(kind):
    def scenario(run, **options):
        return by_trainer(run, DataLoader(kind(ALL[run.dp_rank :: run.dp]), 2), **options)

    launch("1x1", lambda run: scenario(run, stop=5))
    assert_refused("2x1", lambda run: scenario(run, resumes=True), "data_parallel_size")


def test_stream_that_cannot_be_replayed_is_refused():
    def scenario(run, seed, **options):
        return by_trainer(
            run, DataLoader(Plain(random.Random(seed).sample(ALL, ROWS)), 3), **options
        )

    launch("2x1", lambda run: scenario(run, 1, stop=5))
    assert_refused("2x1", lambda run: scenario(run, 2, resumes=True), "gives other samples")


@pytest.mark.extended
def test_state_that_is_one_sample_behind_or_not_whole(monkeypatch):
    monkeypatch.setattr(part, "_SHARE_OF_TIME_FOR_BOOKMARKS", math.inf)

    class Behind(Stateful):
        def __iter__(self):
            while self.position < ROWS:
                yield {"id": self.position}
                self.position += 1

    class Wrapping(Plain):
        """Its state lacks the shuffle buffer."""

        def __init__(self):
            self.rows = from_files("jsonl").shuffle(1, buffer_size=12, max_buffer_input_shards=1)
            self.state_dict, self.load_state_dict = self.rows.state_dict, self.rows.load_state_dict

        def __iter__(self):
            return iter(self.rows)

    class Augmenting(Stateful):
        def __iter__(self):
            return (row | {"noise": random.Random().random()} for row in super().__iter__())

    assert ids_in(across(["2x1", "1x1"], by_trainer, lambda _: DataLoader(Behind(), 3), [4])) == ALL
    assert ids_in(across(["1x1"] * 2, by_trainer, lambda _: DataLoader(Wrapping(), 3), [9])) == [
        row["id"] for row in Wrapping()
    ]
    noisy_rows = across(["1x1"] * 2, by_trainer, lambda _: DataLoader(Augmenting(), 3), [4])
    assert ids_in(noisy_rows) == ALL


@pytest.mark.extended
def test_files_that_are_moved_added_or_replaced():
    def resumed(run, folder, kind="parquet"):
        seen, loader = [], DataLoader(from_files(kind, folder).shuffle(seed=1, buffer_size=12), 3)
        return seen, warnings_of(lambda: seen.extend(by_trainer(run, loader, resumes=True)[0]))

    before, _ = launch("2x1", lambda run: by_trainer(run, DataLoader(shuffled(), 3), 9))[0]
    write_files("parquet", (31, 7, 0, 22, 40, 11), "moved")
    after, _ = launch("2x1", lambda run: resumed(run, "moved"))[0]
    assert sorted(ids_in(before + after)) == list(range(111))
    after, messages = launch("2x1", lambda run: resumed(run, "files", "jsonl"))[0]
    assert sorted(ids_in(after)) == ALL and any("has other data" in each for each in messages)


@pytest.mark.extended
@pytest.mark.slow_path("Each rank reads all of this stream")
def test_steps_that_span_shards_give_the_rows_of_one_device():
    def streams():
        rows, other = from_files("jsonl"), from_files("jsonl").filter(lambda row: row["id"] % 3)
        yield skipped()
        yield rows.skip(10).take(50)
        yield rows.map(lambda _, index: {"id": 2 * index}, with_indices=True)
        yield rows.repeat(2)
        yield datasets.interleave_datasets([rows, other])

    def scenario(run):
        return [ids_in(by_trainer(run, DataLoader(each, 6 // run.dp))[0]) for each in streams()]

    assert launch("2x1", scenario)[0] == reference(scenario)
    seen = across(RESIZED, by_trainer, lambda run: DataLoader(skipped(), 6 // run.dp))
    assert ids_in(seen) == [row["id"] for row in skipped()]


@pytest.mark.extended
def test_hugging_face_stream_that_the_user_divides_is_not_divided_again():
    def scenario(run):
        rows = shuffled("jsonl")
        own = rows.shard(2, run.dp_rank), rows.filter(lambda row: row["id"] % 2 == run.dp_rank)
        return [sorted(ids_in(by_trainer(run, DataLoader(each, 3))[0])) for each in own]

    assert launch("2x1", scenario)[0] == [ALL, ALL]


@pytest.mark.extended
def test_epoch_that_the_user_sets_shuffles_anew_and_outlasts_a_resume():
    class Rotating(Plain):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch, self.ids = epoch, ALL[7 * epoch :] + ALL[: 7 * epoch]

    class SettingEpochs(Counting):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)

    def train(run, *arguments):
        return by_trainer(run, *arguments, epochs=2, model=SettingEpochs())

    for make in (Rotating, shuffled):
        seen = across(["2x1", "1x1"], train, lambda _, make=make: DataLoader(make(), 5), [13])
        assert sorted(ids_in(seen, 1)) == ALL and ids_in(seen, 0)[:30] != ids_in(seen, 1)[:30]


@pytest.mark.extended
@pytest.mark.parametrize("workers", [0, 1])
def test_own_state_goes_on_into_the_next_epoch(workers):
    class Counted(Plain):
        epoch = position = 0

        def __iter__(self):
            while self.position < 10:
                self.position += 1
                yield {"id": 10 * self.epoch + self.position - 1}
            self.epoch, self.position = self.epoch + 1, 0

        def state_dict(self):
            return {"epoch": self.epoch, "position": self.position}

        def load_state_dict(self, state):
            vars(self).update(state)

    def make(_):
        return StatefulDataLoader(Counted(), 2, num_workers=workers, persistent_workers=workers > 0)

    seen = across(["1x1"] * 3, by_trainer, make, stops=[5, 12], epochs=4)
    assert [each for *_, ids in seen for each in ids] == list(range(40))


@pytest.mark.extended
def test_streams_beside_other_loaders():
    class Joined(Counting):
        def on_before_batch_transfer(self, batch, _):
            return {"id": torch.cat([each["id"] for each in batch])}

    def make(run):
        numbered = [{"id": each} for each in range(200, 300)]
        streams = StatefulDataLoader(Stateful(range(100, 200)), 5), DataLoader(concatenated(), 5)
        return CombinedLoader([*streams, StatefulDataLoader(numbered, 5)], "min_size")

    def train(run, *arguments):
        return by_trainer(run, *arguments, model=Joined())

    ids = ids_in(across(["2x1"] * 3, train, make))
    assert sorted(ids) == list(range(300))


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["stateful", "parquet", "litdata"])
def test_fabric_may_load_before_it_sets_the_loader_up(kind):
    seen = across(["2x1", "3x1"], by_fabric, loader_of(kind), stops=[4], loads_first=True)
    assert sorted(ids_in(seen)) == ALL


@pytest.mark.extended
def test_state_that_the_user_takes_from_the_loader_or_the_dataset():
    def scenario(run):
        fabric, results = launched(run), []
        for holder in (lambda loader: loader, lambda loader: loader.dataset):
            for loads_first in (False, True):
                first, second = (StatefulDataLoader(shuffled(), 5) for _ in range(2))
                batches = iter(fabric.setup_dataloaders(first))
                ids = [next(batches)["id"] for _ in range(3)]
                state = holder(first).state_dict()
                loads_first and holder(second).load_state_dict(state)
                resumed = fabric.setup_dataloaders(second)
                assert resumed.dataset is second.dataset
                loads_first or holder(second).load_state_dict(state)
                next(iter(resumed))  # A look at one batch loses nothing.
                with torch.no_grad():
                    results.append(torch.cat([*ids, *(batch["id"] for batch in resumed)]).tolist())
        return results

    for own, others in zip(*launch("2x1", scenario), strict=True):
        assert sorted(own + others) == ALL


@pytest.mark.extended
def test_fabric_says_if_a_save_leaves_the_position_out():
    def scenario(run):
        fabric, net, loader = launched(run), MLP(), DataLoader(Plain(), 2)
        net, optimizer = fabric.setup(net, sgd(net))
        fabric.backward(
            net(vectors_of(next(batches := iter(fabric.setup_dataloaders(loader))))).sum()
        )
        state = {"net": net, "optimizer": optimizer}
        states = {"net": net}, state, state | {"loader": loader}
        said = [warnings_of(partial(fabric.save, "a.ckpt", each)) for each in states]
        return next(batches) and [any("lacks the position" in m for m in each) for each in said]

    assert launch("2x1", scenario)[0] == [False, True, False]


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["no workers", "parquet", "litdata"])
def test_global_batch_size_outlasts_each_resume(kind):
    def make(run):
        return LOADERS[kind](run, 1 if run.dp == 3 else 2)

    seen = across(RESIZED, by_trainer, make, stops=[2, 5], strategy={"global_batch_size": 12})
    steps = Counter(step for _, step, ids in seen for _ in ids)
    assert sorted(ids_in(seen)) == ALL and [steps[step] for step in range(1, 7)] == [12] * 6


@pytest.mark.extended
def test_workers_find_the_users_dataset():
    def take_share(worker):
        dataset = get_worker_info().dataset
        assert type(dataset) is Plain
        dataset.ids = ALL[::-1]

    def make(_):
        return DataLoader(Plain([]), 3, num_workers=2, worker_init_fn=take_share)

    assert sorted(ids_in(across(["2x1", "1x1"], by_trainer, make, [3]))) == ALL


@pytest.mark.extended
def test_litdata_is_evaluated_once_by_data_parallel_rank():
    class Validating(Counting):
        def validation_step(self, batch, batch_idx):
            self.seen += batch["id"].tolist()

    def scenario(run):
        model, loader = Validating(), litdata.StreamingDataLoader(from_chunks(), batch_size=3)
        run.trainer().validate(model, loader, verbose=False)
        return model.seen

    first, peer, second, _ = launch("2x2", scenario)
    assert first == peer and sorted(first + second) == ALL


@pytest.mark.extended
def test_litdata_mixture_resumes_at_its_own_size_alone():
    write_chunks(40, "first")
    write_chunks(60, "second", first=40)

    def make(run):
        halves = [litdata.StreamingDataset(folder) for folder in ("first", "second")]
        mixture = litdata.CombinedStreamingDataset(halves, iterate_over_all=True)
        return litdata.StreamingDataLoader(mixture, batch_size=5)

    ids = ids_in(across(["2x2", "2x2"], by_trainer, make, [3]))
    assert sorted(ids) == ALL
    fix = "Finish the epoch at data_parallel_size=2"
    assert_refused("1x1", lambda run: by_trainer(run, make(run), resumes=True), fix)


@pytest.mark.extended
def test_loader_with_a_state_of_its_own():
    class Batches:
        def __init__(self, ids):
            self.rows = Stateful(torch.tensor(ids).split(2))
            self.state_dict, self.load_state_dict = self.rows.state_dict, self.rows.load_state_dict

        def __iter__(self):
            return iter(self.rows)

    assert ids_in(across(RESIZED, by_trainer, lambda _: Batches(ALL))) == ALL


@pytest.mark.extended
def test_sized_stream_whose_workers_end_on_short_batches_is_finished_and_validated():
    class Validating(Counting):
        validated = 0

        def val_dataloader(self):
            return DataLoader([{"id": 0}])

        def validation_step(self, batch, batch_idx):
            self.validated += not self.trainer.sanity_checking

    def scenario(run, stop=None):
        model, loader = Validating(), DataLoader(Sized(range(96)), 6 // run.dp, num_workers=2)
        return by_trainer(run, loader, stop, not stop, model=model)[0], model.validated

    before, _ = launch("2x1", partial(scenario, stop=5))[0]
    after, validated = launch("1x1", scenario)[0]
    assert sorted(ids_in(before + after)) == list(range(96)) and validated == 1


@pytest.mark.extended
def test_steps_that_draw_give_the_same_rows_after_a_resume():
    def make(run):
        return DataLoader(table().filter(lambda _: random.random() < 0.6).shuffle(1), 4 // run.dp)

    whole = ids_in(launch("2x1", lambda run: by_trainer(run, make(run))[0])[0])
    assert ids_in(across(["2x1"] * 2, by_trainer, make, [6])) == whole and 40 < len(whole) < 80


@pytest.mark.extended
def test_data_module_that_keeps_its_loaders_state():
    class Keeping(LightningDataModule):
        def __init__(self):
            super().__init__()
            self.loader = StatefulDataLoader(Stateful(), 5)

        def train_dataloader(self):
            return self.loader

        def state_dict(self):
            return {"loader": self.loader.state_dict()}

        def load_state_dict(self, state):
            self.loader.load_state_dict(state["loader"])

    def saving_after_fit(run):
        (trainer := run.trainer(max_steps=4)).fit(Counting(), Keeping())
        trainer.save_checkpoint("latest.ckpt")

    launch("1x1", saving_after_fit)
    second, _ = launch("2x1", lambda run: by_trainer(run, Keeping(), 6, True))[0]
    third, _ = launch("1x1", lambda run: by_trainer(run, Keeping(), None, True))[0]
    assert ids_in(second + third) == ALL[20:]


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["no workers", "litdata"])
def test_fabric_loop_may_look_at_the_stream_alone_or_in_its_pass(kind):
    def scenario(run, resumes):
        fabric, net, ids = launched(run), MLP(), []
        net, loader = fabric.setup(net), fabric.setup_dataloaders(LOADERS[kind](run, 5))
        if resumes:
            fabric.load("a.ckpt", {"loader": loader})
        elif run.rank == 0:
            list(itertools.islice(loader, 2))
        fabric.barrier()
        for index, batch in enumerate(loader):
            fabric.backward(net(vectors_of(batch)).mean())
            ids += fabric.all_gather(batch["id"]).flatten().tolist()
            if index in (1, 5) and not resumes:
                next(iter(loader))
            if index == 5 and not resumes:
                fabric.save("a.ckpt", {"loader": loader})
                break
        return ids

    runs = [
        launch(layout, partial(scenario, resumes=layout == "1x1"))[0] for layout in ("2x1", "1x1")
    ]
    assert sorted(runs[0] + runs[1]) == ALL


@pytest.mark.extended
def test_endless_stream_goes_on_after_a_limited_epoch():
    def scenario(run, epochs, ckpt_path=None):
        model, trainer = Counting(), run.trainer(max_epochs=epochs, limit_train_batches=3)
        trainer.fit(model, StatefulDataLoader(Stateful(range(999)), 4), ckpt_path=ckpt_path)
        trainer.save_checkpoint(f"{epochs}.ckpt")
        return [ids for *_, ids in model.seen]

    whole, first = (launch("1x1", partial(scenario, epochs=epochs))[0] for epochs in (2, 1))
    assert first + launch("1x1", lambda run: scenario(run, 2, "1.ckpt"))[0] == whole


@pytest.mark.extended
def test_persistent_workers_collate_with_new_draws_in_each_epoch():
    def drawn(rows):
        return {"id": torch.randint(10**6, (len(rows),))}

    loader = DataLoader(Plain(), 50, num_workers=1, persistent_workers=True, collate_fn=drawn)
    seen, _ = launch("1x1", lambda run: by_trainer(run, loader, epochs=2))[0]
    assert len(ids_in(seen, 1)) == ROWS and ids_in(seen, 0) != ids_in(seen, 1)


@pytest.mark.extended
def test_save_inside_an_epochs_first_window_with_reloaded_loaders():
    class Saving(Counting):
        def train_dataloader(self):
            return DataLoader(from_files("jsonl"), 5)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (self.current_epoch, batch_idx) == (1, 0) and not self.trainer.ckpt_path:
                self.trainer.save_checkpoint("a.ckpt")

    def scenario(run, ckpt_path=None):
        options = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}
        run.trainer({"global_batch_size": 20}, **options).fit(
            model := Saving(), ckpt_path=ckpt_path
        )
        return [each for epoch, *_, ids in model.seen if epoch for each in ids]

    assert (
        launch("1x1", scenario)[0] == launch("1x1", partial(scenario, ckpt_path="a.ckpt"))[0] == ALL
    )
