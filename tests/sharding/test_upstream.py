"""Each private name of FSDP2 and DeepSpeed that we use means what we take it to mean."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from lightning_sharded.sharding.backends.fsdp2 import upstream as fsdp
from lightning_sharded.sharding.backends.zero3.upstream import DeepSpeed
from lightning_sharded.sharding.units.engine import PlaceholderModule
from lightning_sharded.tensors import upstream
from tests.harness import collectives_on, launch


def test_fsdp2_driven_by_hand():
    def scenario(run):
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2,))
        root, holder = PlaceholderModule(), PlaceholderModule([torch.ones(2, 2)])
        root.holder = fully_shard(holder, mesh=mesh)
        (sharded_param,) = holder.parameters()
        fsdp.initialize(fully_shard(root, mesh=mesh))
        fsdp.create_gathered_parameters(holder, 2)
        (unsharded_param,) = fsdp.gathered_parameters(holder)
        assert unsharded_param.untyped_storage().nbytes() == 0
        holder.unshard()
        assert holder.get_parameter("0") is unsharded_param and torch.equal(
            unsharded_param, torch.ones(2, 2)
        )
        unsharded_param.grad = torch.full((2, 2), float(run.rank))
        fsdp.reduce_gradients(holder)
        fsdp.wait_for_reductions(root)
        holder.unshard()
        assert fsdp.gathered_parameters(holder)[0] is unsharded_param
        assert fsdp.gather_buffer(holder, 0).data_ptr() == unsharded_param.data_ptr()
        local = upstream.local_of(sharded_param)
        assert local.data_ptr() == sharded_param.to_local().data_ptr()
        twin = upstream.with_local(sharded_param, local.double())
        assert (twin.shape, twin.dtype, twin.placements) == ((2, 2), torch.double, (Shard(0),))
        return sharded_param.grad.to_local().tolist()

    assert launch("2x1", scenario) == [[[0.5, 0.5]]] * 2


def test_deepspeed_driven_by_hand():
    def scenario(run):
        dist.init_process_group("gloo")
        deepspeed = DeepSpeed(torch.device("cpu"))
        values = torch.tensor([[1.0, 2.0], [3.0, 4.001]])
        holder = PlaceholderModule([values.clone()])
        (own,) = deepspeed.partition(holder, 0, dist.group.WORLD, torch.bfloat16, False)
        assert torch.equal(own, values[run.rank])
        own[0] = 9  # It is the partition itself.
        coordinator, registry = deepspeed.new_coordinator()
        with collectives_on(dist.group.WORLD) as calls:
            deepspeed.start_gather(coordinator, holder)
        assert (len(registry), len(calls)) == (1, 1)
        with deepspeed.gathered(coordinator, holder):
            assert next(holder.parameters()).tolist() == [[9, 2], [9, 4]]
        assert (len(registry), next(holder.parameters()).numel()) == (0, 0)
        (mean,), work = deepspeed.start_reduce_scatter(
            [values.round() * run.rank], dist.group.WORLD
        )
        work.wait()
        return mean.tolist()

    assert launch("2x1", scenario) == [[0.5, 1], [1.5, 2]]
