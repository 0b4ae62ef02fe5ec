"""Which operations of a step are noted, and how their jobs are dealt and finished."""

import contextlib
import io
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_sharded.comm.agreement import extremes, gather_objects
from lightning_sharded.optim.dealing.arguments import (
    Arguments,
    Options,
    replacing,
    result_on_meta,
    tensors_in,
)
from lightning_sharded.optim.dealing.exchange import collect, distribute
from lightning_sharded.optim.dealing.jobs import Input, Job, Noted, Pending
from lightning_sharded.optim.dealing.writes import Awaiting, Write
from lightning_sharded.tensors.upstream import as_plain_tensors, tree_leaves, tree_map_only
from lightning_sharded.tensors.whole import upstream
from lightning_sharded.tensors.whole.access import DIVIDED_BY_RANK, ShardAccess
from lightning_sharded.tensors.whole.operations import ELEMENTWISE
from lightning_sharded.tensors.whole.proxies import LogicalTensor, LogicalView, Proxy, values_of

PRODUCTS = frozenset("mm bmm addmm baddbmm".split())
# None of these draws random numbers, or has a shape or an error that depends on values.
NOTED = (
    ELEMENTWISE
    | PRODUCTS
    | upstream.COPIES
    | {
        *"linalg_vector_norm sum mean amax amin var std trace cat stack".split(),
        *"zeros_like ones_like empty_like".split(),
    }
)
HALF = (torch.bfloat16, torch.float16)
BYTES_PER_RANK = 2**28  # of inputs, after which the jobs so far are finished


class Dealer:
    """For one stretch of an optimizer's step, in which all ranks run the same code.

    Args:
        starts_at_casts: Whether a cast to 16 bits starts a job. Its result is then no DTensor.
    """

    def __init__(self, access: ShardAccess, starts_at_casts: bool) -> None:
        self._starts_at_casts = starts_at_casts
        self._access, self._mesh = access, access.mesh
        self.device = torch.empty(0, device=access.mesh.device).device
        self.numbers = itertools.count()
        self.has_shared = False
        self._open: dict[Job, None] = {}
        self._finished: list[Job] = []
        self._writes: list[Write] = []

    @contextlib.contextmanager
    def dealing(self) -> Iterator[None]:
        """Surround the optimizer's code. At its end all writes are made."""
        self._access.interceptor = self
        try:
            yield
            self._finish()
            # What the optimizer has kept of a job's results must be usable on any rank.
            is_kept = any(len(job.tensors) for job in self._finished)
            if self._finished and extremes(is_kept, self._mesh.world.control)[1]:
                self.share_all()
        finally:
            self._access.interceptor = None
            for write in self._writes:
                write.release()

    # What the proxies ask.

    def takes(self, operation: Any, args: Arguments, kwargs: Options) -> bool:
        """Whether an operation on proxies is one for `dispatch`."""
        if operation.namespace == "c10d":  # The ranks may be about to exchange what each updated.
            self._require_same_jobs(list(self._open), self._writes)
        tensors = tensors_in(args, kwargs)
        if any(isinstance(tensor, Pending) for tensor in tensors):
            return True
        name = upstream.base_name(operation)
        if self.has_shared or operation.is_view or name not in NOTED:
            return False
        if upstream.written_arguments(operation, args, kwargs):
            return self._can_wait(operation, args, kwargs) and type(values_of(args[0])) is Awaiting
        # A view, such as a transposed matrix, would be gathered. A norm of one is cheap enough.
        has_view = any(isinstance(t, LogicalView) and t.ndim > 1 for t in tensors)
        return name in PRODUCTS or (has_view and name in ELEMENTWISE | upstream.COPIES)

    def after_cast(self, source: Tensor, result: LogicalTensor) -> Tensor:
        """Return what stands for a new sharded copy. Orthogonalizing mostly starts with a cast."""
        is_start = result.ndim > 1 and result.dtype in HALF and source.dtype not in HALF
        is_start &= self._starts_at_casts
        if self.has_shared or not is_start or result.device != self.device:
            return result
        return self._input(result, self._job_of([]), is_own_copy=True)

    def dispatch(self, operation: Any, args: Arguments, kwargs: Options) -> Any:
        """Note the operation if that is possible, and otherwise run it on all ranks."""
        if not self.has_shared:
            if isinstance(args[0], LogicalTensor) and self._can_wait(operation, args, kwargs):
                return self._note_write(operation, args, kwargs)
            if (shapes := self._result_shapes(operation, args, kwargs)) is not None:
                return self._note(operation, args, kwargs, shapes)
        self.share_all()
        given = {id(t.value): t for t in tree_leaves((args, kwargs)) if isinstance(t, Pending)}
        plain_args, plain_kwargs = tree_map_only(Pending, lambda t: t.value, (args, kwargs))
        result = operation(*plain_args, **plain_kwargs)
        if operation.is_view:  # torch makes it a view of the argument, so it must be of that class.
            return tree_map_only(Tensor, self._with_value, result)
        return given.get(id(result), result)

    def _with_value(self, value: Tensor) -> Pending:
        pending = Pending.of(value, Job(), self)
        pending.value = value
        return pending

    # Noting.

    def _can_wait(self, operation: Any, args: Arguments, kwargs: Options) -> bool:
        target = args[0]
        written = upstream.written_arguments(operation, args, kwargs)
        if not (len(written) == 1 and written[0] is target and isinstance(target, LogicalTensor)):
            return False
        others = tensors_in(args[1:], kwargs)
        return (
            upstream.base_name(operation) in ELEMENTWISE
            and not self._access.mirrors.applies_to(target._sharded_values)
            and all(
                (self._is_open(t) and t.shape == target.shape) or (type(t) is Tensor and not t.ndim)
                for t in others
            )
        )

    @staticmethod
    def _is_open(tensor: Tensor) -> bool:
        return isinstance(tensor, Pending) and tensor.job.rank is None

    def _note_write(self, operation: Any, args: Arguments, kwargs: Options) -> Tensor:
        # Later code may change an operand in place. For a job's, this notes a copy.
        others, options = tree_map_only(Tensor, Tensor.clone, (args[1:], kwargs))
        self._writes.append(Write(args[0]._sharded_values, operation, others, options))
        self._writes[-1].hold(self._finish)
        target: Tensor = args[0]
        return target

    def _result_shapes(self, operation: Any, args: Arguments, kwargs: Options) -> Any:
        """The result on the meta device, or None if the operation cannot be noted."""
        if not (operation.is_view or upstream.base_name(operation) in NOTED):
            return None
        tensors = tensors_in(args, kwargs)
        for proxy in (t for t in tensors if isinstance(t, Proxy)):
            _ = proxy._sharded_values.local  # A write that waits comes first, and ends all jobs.
        written = tensors_in(tuple(upstream.written_arguments(operation, args, kwargs)), {})
        is_known = all(
            self._is_open(t) or isinstance(t, Proxy) or type(t) is Tensor for t in tensors
        )
        changes_shape = torch.Tag.inplace_view in operation.tags or "out" in kwargs
        is_elsewhere = kwargs.get("device") not in (None, self.device)
        if not is_known or changes_shape or is_elsewhere or not all(map(self._is_open, written)):
            return None
        return result_on_meta(operation, args, kwargs)

    def _note(self, operation: Any, args: Arguments, kwargs: Options, shapes: Any) -> Any:
        job = self._job_of([t for t in tensors_in(args, kwargs) if isinstance(t, Pending)])
        inputs: dict[int, Tensor] = {}

        def noted(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Pending):
                return tensor
            if id(tensor) not in inputs:
                is_proxy = isinstance(tensor, Proxy)
                inputs[id(tensor)] = self._input(tensor, job) if is_proxy else tensor.clone()
            return inputs[id(tensor)]

        own_args, own_kwargs = replacing(Tensor, noted, args, kwargs)
        if upstream.base_name(operation) in PRODUCTS:
            job.cost += shapes.numel() * args[-1].shape[-2]
        if upstream.written_arguments(operation, args, kwargs):
            job.noted.append(Noted(operation, own_args, own_kwargs, []))
            return args[0]
        results = [Pending.of(like, job, self) for like in tensors_in((shapes,), {})]
        job.noted.append(Noted(operation, own_args, own_kwargs, results))
        return results[0] if isinstance(shapes, Tensor) else type(shapes)(results)

    def _job_of(self, tensors: list[Pending]) -> Job:
        """The one job of these tensors, or a new one if there are none."""
        if not tensors:
            self._finish_if_large()
        first, *others = list(dict.fromkeys(tensor.job for tensor in tensors)) or [Job()]
        self._open[first] = None
        for other in others:
            first.absorb(other)
            del self._open[other]
        return first

    def _input(self, proxy: Any, job: Job, is_own_copy: bool = False) -> Pending:
        values = proxy._sharded_values
        whole = Pending.of(values.sharding.template(values.local.dtype), job, self)
        shard = values.local if is_own_copy else values.local.clone()
        job.inputs.append(Input(shard, values.sharding, whole))
        if isinstance(proxy, LogicalTensor):
            return whole
        view = Pending.of(proxy.view_of(whole.like), job, self)
        job.noted.append(Noted(_SameView(proxy), (whole,), {}, [view]))
        return view

    # Finishing.

    def _finish_if_large(self) -> None:
        inputs = (each.whole.like for job in self._open for each in job.inputs)
        is_large = sum(like.nbytes for like in inputs) > BYTES_PER_RANK * self._mesh.world.size
        have_writes = {operand.job for write in self._writes for operand in write.operands}
        if is_large and have_writes >= self._open.keys():
            self._finish()

    def _finish(self) -> None:
        """Deal the open jobs, compute them, and make the writes that wait. A collective."""
        jobs, writes = list(self._open), self._writes
        self._open, self._writes = {}, []
        for write in writes:
            write.release()
        if not jobs:
            return
        self._require_same_jobs(jobs, writes)
        _deal(jobs, self._mesh.world.size)
        self._finished += jobs
        with as_plain_tensors(), torch.no_grad():
            self._compute(jobs)
            wanted = [
                (operand.value, operand.dtype, write.values.sharding, operand.job.rank or 0)
                for write in writes
                for operand in write.operands
            ]
            shards = iter(distribute(wanted, self._mesh))
            for write in writes:
                write.make([next(shards) for _ in write.operands])

    def _compute(self, jobs: list[Job]) -> None:
        inputs = [(each, job.rank or 0) for job in jobs for each in job.inputs]
        wholes = collect([(each.shard, each.sharding, rank) for each, rank in inputs], self._mesh)
        for (each, _), whole in zip(inputs, wholes, strict=True):
            each.whole.value = whole
        del inputs, wholes
        for job in jobs:
            if job.rank == self._mesh.world.rank:
                job.compute()
            job.inputs, job.noted = [], []

    def _require_same_jobs(self, jobs: list[Job], writes: list[Write]) -> None:
        shapes = [[tuple(each.sharding.shape) for each in job.inputs] for job in jobs]
        fingerprint = zlib.crc32(repr((shapes, [write.values.key for write in writes])).encode())
        if not self._access.lockstep.meet_all("the optimizer's matrix products", fingerprint):
            raise RuntimeError(DIVIDED_BY_RANK)

    def share_all(self) -> None:
        """Give all ranks the values of all jobs, and note nothing more. A collective."""
        if self.has_shared:
            return
        self._finish()
        self._access.lockstep.meet_all("a use of the optimizer's matrix products")
        self.has_shared = True
        tensors = {number: t for job in self._finished for number, t in job.tensors.items()}
        own = io.BytesIO()  # torch.save keeps the views among them.
        torch.save({number: t.value for number, t in tensors.items() if t.value is not None}, own)
        for content in gather_objects(own.getvalue(), self._mesh.world.control):
            for number, value in torch.load(io.BytesIO(content), self.device).items():
                if number in tensors:
                    tensors[number].value = value


class _SameView:
    """As an operation: takes of a whole tensor the view that a proxy is."""

    is_view = True

    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy

    def __call__(self, whole: Tensor) -> Tensor:
        return self._proxy.view_of(whole)


def _deal(jobs: list[Job], ranks: int) -> None:
    """The most costly job goes first, each to the rank with the least work so far."""
    loads = [0] * ranks
    for job in sorted(jobs, key=lambda job: -job.cost):
        job.rank = loads.index(min(loads))
        loads[job.rank] += job.cost
