"""What `data/stream/upstream.py` assumes of `datasets`, LitData, torchdata and torch."""

import datasets
import litdata
import pytest
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_sharded.data.stream import upstream
from lightning_sharded.data.stream.upstream import Pipeline
from tests.data.streams import Plain, from_chunks, from_files, write_chunks, write_files
from tests.harness import reference


def rows():
    return datasets.Dataset.from_dict({"id": range(12)}).to_iterable_dataset(3)


@pytest.mark.parametrize(
    ("change", "spanning"),
    [
        (lambda d: d.shuffle(seed=0).map(dict).filter(bool).select_columns("id").batch(2), None),
        (lambda d: d.with_format("torch").map(dict, batched=True), None),
        (lambda d: datasets.concatenate_datasets([d, d]), None),
        (
            lambda d: datasets.interleave_datasets(
                [d, d], stopping_strategy="all_exhausted_without_replacement"
            ),
            None,
        ),
        (lambda d: datasets.interleave_datasets([d, d], [0.5, 0.5]), "first_exhausted"),
        (lambda d: d.skip(1), "skip()"),
        (lambda d: d.take(1), "take()"),
        (lambda d: d.repeat(2), "repeat()"),
        (lambda d: d.map(max, with_indices=True), "with_indices"),
        (lambda d: d.batch(2, drop_last_batch=True), "drops its last batch"),
    ],
)
def test_steps_are_known_by_their_classes(change, spanning):
    found = Pipeline.of(change(rows())).step_that_spans_shards()
    assert found is None if spanning is None else spanning in found


def test_shuffles_and_splits_are_found():
    shuffled = rows().shuffle(seed=3, max_buffer_input_shards=2)
    seeds = [Pipeline.of(d).shuffle_seed() for d in (rows(), shuffled, rows().shuffle(seed=4))]
    assert seeds[0] is None and seeds[1] != seeds[2]
    assert Pipeline.of(shuffled).shards_mixed() == 2
    assert Pipeline.of(shuffled.take(2)).selects_after_a_shuffle()
    assert not Pipeline.of(rows().take(2).shuffle()).selects_after_a_shuffle()
    assert upstream.node_split(rows()) is None
    assert upstream.node_split(split_dataset_by_node(rows(), 1, 3)) == (1, 3)


def test_a_shard_has_its_file_and_leaves_the_dataset_alone():
    def scenario(_):
        write_files("jsonl", [2, 3])
        dataset = from_files("jsonl")
        pipeline = Pipeline.of(dataset)
        assert "1.jsonl" in str(pipeline.arguments_by_shard()[1])
        return list(pipeline.shard(1).in_place_of(dataset, False)), len(list(dataset))

    assert reference(scenario) == ([{"id": 2}, {"id": 3}, {"id": 4}], 5)


def test_litdata_takes_our_ranks():
    def scenario(_):
        write_chunks(20)
        upstream.set_litdata_ranks(dataset := from_chunks(), 1, 2)
        upstream.set_litdata_ranks(litdata.CombinedStreamingDataset([other := from_chunks()]), 1, 2)
        return upstream.sizes_of_litdata_shares(dataset), next(iter(dataset)), len(other)

    assert reference(scenario) == ([10, 10], {"id": 10}, 10)


def test_a_loaded_state_is_found_and_forgotten():
    def scenario(_):
        write_chunks(20)
        loaders = StatefulDataLoader(Plain()), litdata.StreamingDataLoader(from_chunks())
        for holder in (*loaders, rows()):
            next(iter(holder))
            assert not upstream.loaded_state(holder)
            holder.load_state_dict(holder.state_dict())
            assert upstream.loaded_state(holder)
            upstream.forget_loaded_state(holder)
            assert not upstream.loaded_state(holder)

    reference(scenario)


def test_a_worker_can_pass_as_the_only_one():
    class Alone(IterableDataset):
        def __iter__(self):
            upstream.change_worker_info(id=0, num_workers=1)
            yield get_worker_info().id, get_worker_info().num_workers

    assert reference(lambda _: list(DataLoader(Alone(), None, num_workers=2))) == [[0, 1]] * 2
