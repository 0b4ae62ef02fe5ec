"""The units of one model may be sharded over different groups of ranks."""

import math
from dataclasses import replace

import pytest

from lightning_sharded.comm.layout import Role
from lightning_sharded.sharding.sharding_manager import ShardingManager
from tests.harness import assert_close, assert_matches_reference, launch, weights_of, whole
from tests.models import Language, sgd, tokens


@pytest.fixture(autouse=True)
def _mlps_have_no_replicas(monkeypatch):
    shard = ShardingManager.shard

    def with_own_groups(self, model, source):
        mlps = (p for name, p in model.named_parameters() if ".mlp." in name)
        shard(self, model, replace(source, rows_over=dict.fromkeys(mlps, Role.GRADIENT_AVERAGE)))

    monkeypatch.setattr(ShardingManager, "shard", with_own_groups)


@pytest.mark.both_engines
@pytest.mark.parametrize("layout", ["4x1", "2x2"])
def test_they_train_and_save_as_one_device_does(layout):
    def scenario(run):
        model = Language(optimizer=sgd)
        strategy = {"replicate_size": 2, "resident_bytes": 80_000}  # It keeps some gradients.
        record = run.fit(
            model, tokens(48), strategy=strategy, accumulate_grad_batches=2, gradient_clip_val=0.2
        )
        if run.layout:
            layer = model.net.layers[0]
            held = (layer.attn.q_proj.weight, layer.mlp.up_proj.weight)
            assert [p.device_mesh.size() for p in held] == [run.world_size // 2, run.world_size]
            assert len(held[1].to_local()) <= math.ceil(len(held[1]) / run.world_size)
            run.last_trainer.save_checkpoint("mixed.ckpt")
            if run.rank == 1:
                assert_close(whole(held[1]), record["weights"]["net.layers.0.mlp.up_proj.weight"])
            run.last_trainer.strategy.barrier()
        return record

    def load(run):
        model = Language(optimizer=sgd)
        run.trainer().fit(model, run.loader(tokens(48)), ckpt_path="mixed.ckpt")
        return weights_of(model)

    found = assert_matches_reference(layout, scenario)
    assert_close(launch("1x2", load)[0], found["weights"], tolerance=0)
