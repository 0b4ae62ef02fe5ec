"""Each private name of torch and Lightning that we use still means what we take it to mean."""

import inspect
import signal

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.utils.data import DataLoader, DistributedSampler

from lightning_sharded import upstream
from lightning_sharded.engines.fsdp2 import upstream as fsdp
from lightning_sharded.engines.sharded.unit import Holder
from lightning_sharded.engines.zero3.upstream import DeepSpeed
from lightning_sharded.plugin import upstream as lightning
from lightning_sharded.tensors import upstream as proxies
from tests.harness import collectives_on, launch, reference
from tests.models import Language, tokens


def test_autograd():
    events, source, x = [], torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)

    def on_gradient(grad):
        events.append(upstream.current_backward() != -1)
        upstream.call_when_backward_ends(lambda: events.append(x.grad.item()))
        return grad * 3

    handle = source.register_hook(on_gradient)
    upstream.share_gradient_hooks(source, x)
    x.sum().backward()
    handle.remove()
    x.sum().backward()
    assert (events, x.grad.item(), upstream.current_backward()) == ([True, 3.0], 4.0, -1)


def test_autograd_runs_the_newest_node_first():
    x, order = torch.ones(1, requires_grad=True), []
    branches = [x.exp().sin() for _ in range(3)]
    for number, branch in enumerate(branches):
        branch.grad_fn.next_functions[0][0].register_hook(lambda *_, n=number: order.append(-n))
        branch.register_hook(lambda _, n=number: order.append(n))
    (branches[1] + branches[2] + branches[0]).backward()
    assert order == [2, -2, 1, -1, 0, 0]


def test_tensors_and_modules():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            raise AssertionError

        __torch_dispatch__ = __torch_function__

    with upstream.as_plain_tensors():
        assert upstream.tensor_without_storage(Loud, (2, 3), torch.half).shape == (2, 3)
    x = torch.full((4,), 2.0)
    view = x[1:]
    upstream.foreach_scale([view], torch.tensor(2.0))
    assert (upstream.is_view(x), upstream.is_view(view), upstream.version_of(x)) == (False, True, 1)
    assert upstream.foreach_norm([x], 1, torch.float64)[0] == 14
    layer = nn.Linear(1, 4)
    upstream.parameter_slots(layer)["bias"] = x
    assert layer.bias is x
    compiled = torch.compile(nn.Tanh(), backend=lambda *_: 1 / 0)
    assert (upstream.undo_compile(compiled), upstream.undo_compile(layer)) == (True, False)
    assert torch.equal(compiled(x), x.tanh())
    assert not upstream.customizes_loading(layer)
    layer.register_load_state_dict_pre_hook(lambda *_: None)
    assert upstream.customizes_loading(layer)


def test_fsdp2_driven_by_hand():
    def scenario(run):
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2,))
        root, holder = Holder(), Holder([torch.ones(2, 2)])
        root.holder = fully_shard(holder, mesh=mesh)
        (at_rest,) = holder.parameters()
        fsdp.initialize(fully_shard(root, mesh=mesh))
        holder.unshard()
        (at_work,) = fsdp.gathered_parameters(holder)
        at_work.grad = torch.full((2, 2), float(run.rank))
        fsdp.reduce_gradients(holder)
        fsdp.wait_for_reductions(root)
        holder.unshard()
        assert fsdp.gathered_parameters(holder)[0] is at_work
        assert fsdp.gather_buffer(holder, 0).data_ptr() == at_work.data_ptr()
        local = upstream.local_of(at_rest)
        assert local.data_ptr() == at_rest.to_local().data_ptr()
        twin = upstream.with_local(at_rest, local.double())
        assert (twin.shape, twin.dtype, twin.placements) == ((2, 2), torch.double, (Shard(0),))
        return at_rest.grad.to_local().tolist()

    assert launch("2x1", scenario) == [[[0.5, 0.5]]] * 2


def test_deepspeed_driven_by_hand():
    def scenario(run):
        dist.init_process_group("gloo")
        deepspeed = DeepSpeed(dist.group.WORLD, torch.device("cpu"))
        values = torch.tensor([[1.0, 2.0], [3.0, 4.001]])
        holder = Holder([values.clone(), values.clone()])
        own, _ = deepspeed.partition(
            holder, 0, torch.bfloat16, False, {"allgather_sequential": True}
        )
        assert torch.equal(own, values[run.rank])
        own[0] = 9  # It is the partition itself.
        coordinator, registry = deepspeed.new_coordinator()
        with collectives_on(dist.group.WORLD) as calls:
            deepspeed.start_gather(coordinator, holder)
        assert (len(registry), len(calls)) == (2, 2)
        with deepspeed.gathered(coordinator, holder):
            assert next(holder.parameters()).tolist() == [[9, 2], [9, 4]]
        assert (len(registry), next(holder.parameters()).numel()) == (0, 0)
        return deepspeed.reduce_scatter([values.round() * run.rank])[0].tolist()

    assert launch("2x1", scenario) == [[0.5, 1], [1.5, 2]]


def test_gradient_hooks():
    source, target, seen = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1)), []
    assert upstream.gradient_hooks(source) == upstream.accumulation_hooks(source) == {}
    source.register_hook(torch.neg)
    handle = source.register_post_accumulate_grad_hook(print)
    assert list(upstream.gradient_hooks(source).values()) == [torch.neg]
    upstream.accumulation_hooks(source)[handle.id] = seen.append
    upstream.share_gradient_hooks(source, target)
    target.sum().backward()
    assert (seen, target.grad) == ([target], -1)


def test_module_hooks():
    layer, calls = nn.Linear(1, 1), []
    hooks = [lambda *_, kind=kind: calls.append(kind) for kind in ("post", "pre", "back", "all")]
    layer.register_forward_hook(hooks[0])
    layer.register_forward_pre_hook(hooks[1])
    layer.register_full_backward_hook(hooks[2])
    assert (upstream.call_hooks(layer), upstream.child_slots(layer)) == (hooks[:3], {})
    vars(layer).update(upstream.state_without_hooks(layer, lambda hook: hook is hooks[1]))
    upstream.skip_global_hooks(layer)
    with nn.modules.module.register_module_forward_hook(hooks[3]):
        assert upstream.global_call_hooks() == hooks[3:]
        layer(torch.ones(1)).backward()
    assert calls == ["pre"]


def test_hooks_around_an_update():
    optimizer, calls = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    optimizer.register_step_pre_hook(lambda *_: calls.append(0))
    optimizer.register_step_post_hook(lambda *_: calls.append(3))
    with upstream.around_update(optimizer, lambda *_: calls.append(1), lambda *_: calls.append(2)):
        optimizer.step()
    optimizer.step()
    assert calls == [0, 1, 2, 3, 0, 3]


def test_autograd_functions_and_the_compilers_tensors():
    class Notes(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * upstream.is_in_function_forward()

    assert upstream.unchecked_apply(Notes)(torch.ones(1, requires_grad=True)).grad_fn is not None
    assert (Notes.apply(torch.ones(1)), upstream.is_in_function_forward()) == (1, False)
    with upstream.as_plain_tensors(), torch.autograd.forward_ad.dual_level():
        assert (upstream.is_users_call(), upstream.is_transforming()) == (False, True)
    assert (upstream.is_users_call(), upstream.is_transforming()) == (True, False)
    with torch._subclasses.FakeTensorMode():
        assert upstream.is_traced(torch.ones(1))


def test_counts_and_traced_collectives():
    def scenario(run):
        dist.init_process_group("gloo")
        group, own = dist.group.WORLD, torch.tensor([run.rank + 1.0])
        before = upstream.collectives_started(group)
        results = [upstream.traced_all_reduce(own, group), *upstream.traced_all_gather(own, group)]
        return torch.cat(results).tolist(), upstream.collectives_started(group) - before

    assert launch("2x1", scenario) == [([3, 1, 2], 2)] * 2


def test_storages_and_schemas():
    x = torch.ones(2, requires_grad=True)
    assert proxies.storage_users(x) == 1
    view, storage = x[0], x.untyped_storage()
    assert proxies.storage_users(x) == 3
    assert proxies.shares_storage(x, view) and storage is view.untyped_storage()
    add = torch.ops.aten.add.out
    assert proxies.name_of(add) == "aten::add"
    assert proxies.written_arguments(add, ("a", "b"), {"out": "c"}) == ["c"]


def test_lightning():
    module = LightningModule()
    lightning.set_device_mesh(module, "mesh")
    assert module.device_mesh == "mesh"
    advance = inspect.getsource(type(Trainer(accelerator="cpu").fit_loop.epoch_loop).advance)
    assert "self._broadcast_sigterm_tensor()" in advance
    trainer = Trainer(accelerator="cpu")
    trainer._signal_connector.register_signal_handlers()
    assert lightning.earlier_handler(trainer, signal.SIGINT) is signal.getsignal(signal.SIGINT)
    trainer._signal_connector.teardown()
    lightning.note_sigterm(trainer)
    assert trainer.received_sigterm
    assert "_configure_launcher" in vars(DDPStrategy)
    assert {"_layer_sync", "_checkpoint_io"} <= vars(DDPStrategy()).keys()

    def scenario(run):
        model, trainer = Language(), run.trainer()
        loader = DataLoader(tokens(4), 2, num_workers=1, persistent_workers=True)
        list(loader)
        assert [len(b) for b in lightning.loader_with(loader, batch_sampler=[[0, 1, 2]])] == [3]
        trainer.fit(model, DataLoader(tokens(4), 2))
        assert "_batches_that_stepped" in trainer.fit_loop.state_dict()["epoch_loop.state_dict"]
        lightning.rebuild_train_loader_on_next_use(trainer)
        assert trainer.train_dataloader is None
        trainer.predict(model, DataLoader(tokens(4), 2))
        recorder = trainer.predict_dataloaders.batch_sampler
        assert list(lightning.unwrap_index_recorder(recorder)) == [[0, 1], [2, 3]]

    reference(scenario)

    def injects(run, enabled):
        trainer = Trainer(strategy="ddp", accelerator="cpu", devices=1, logger=False)
        assert lightning.set_sampler_injection(trainer, enabled) is True
        trainer.predict(Language(), DataLoader(tokens(4), 2))
        return isinstance(trainer.predict_dataloaders.batch_sampler.sampler, DistributedSampler)

    assert reference(lambda run: [injects(run, True), injects(run, False)]) == [True, False]


def test_grad_scaler():
    scaler, parameter = torch.amp.GradScaler("cpu", 8.0), nn.Parameter(torch.ones(1))
    assert next(iter(inspect.signature(scaler._unscale_grads_).parameters)) == "optimizer"
    lightning.check_overflow_with(scaler, lambda *_: {torch.device("cpu"): torch.ones(())})
    scaler.scale(parameter.sum()).backward()
    scaler.step(torch.optim.SGD([parameter], 1.0))
    scaler.update()
    assert (parameter.item(), scaler.get_scale()) == (1.0, 4.0)


def test_lightnings_epoch_metrics():
    """A metric that is put in place at the end of a loader is computed with the others."""

    def scenario(run):
        model, events, wanted = Language(), [], {}
        trainer = Trainer(strategy="ddp", accelerator="cpu", devices=1, logger=False)

        def around(index, end_loader):
            events.append(index)
            if index == 0:
                wanted.update(lightning.metrics_awaiting_sync(trainer))
                lightning.await_sync_of(trainer, wanted)
            if index is not None:
                end_loader(index)

        lightning.around_ends_of_loaders(trainer, around)
        lightning.before_epoch_metrics(trainer, lambda: events.append("metrics"))
        results = trainer.validate(model, [DataLoader(tokens(4), 2)] * 2, verbose=False)
        return events, list(wanted), [list(each) for each in results]

    events, wanted, results = reference(scenario)
    assert [event for event in events if event != "metrics"] == [0, 1, None]
    assert "metrics" in events
    assert wanted == ["validation_step.val_loss.0"]
    assert results == [["val_loss/dataloader_idx_0"], ["val_loss/dataloader_idx_1"]]
