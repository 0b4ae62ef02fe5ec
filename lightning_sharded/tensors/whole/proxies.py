"""The tensors that the user holds. They have no storage, and act as the whole tensor."""

import copy
import threading
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from typing_extensions import override

from lightning_sharded.tensors.activation import LazyActivation
from lightning_sharded.tensors.lazy import LazyTensor
from lightning_sharded.tensors.rules import Rule, Rules
from lightning_sharded.tensors.sharding import Sharding
from lightning_sharded.tensors.upstream import (
    DTensorSpec,
    as_plain_tensors,
    called_name,
    current_backward,
    is_in_function_forward,
)
from lightning_sharded.tensors.whole import upstream
from lightning_sharded.tensors.whole.access import Values

_FUNCTION_RULES = Rules()
"""Above autograd. A rule returns NotImplemented where it does not apply."""

_with_real_storage: list["Proxy"] = []
_registering = threading.Lock()

# No process has memory here, so a kernel that is given such an address fails at once.
_UNMAPPED, _ADDRESS_BITS = 2**62, 2**40


class _AsPlain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, proxy: "Proxy") -> Tensor:
        return torch.ops.aten.clone.default(proxy)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class Proxy(LazyTensor):
    """Autograd treats it as any tensor. Below autograd, its operations find the values."""

    _sharded_values: Values
    run_operation: ClassVar[Rule]  # below autograd

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _with_real_storage:
            _take_back_real_storage()
        if len(types) > 1 and any(map(_goes_first, types)):
            return NotImplemented
        if (rule := _FUNCTION_RULES.get(called_name(func))) is not None:
            if (result := rule(func, args, kwargs)) is not NotImplemented:
                return result
        with as_plain_tensors():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with as_plain_tensors():
            return Proxy.run_operation(func, args, kwargs or {})

    def view_of(self, whole: Tensor) -> Tensor:
        """Return the view of `whole`, which has all the values, that this tensor is."""
        return whole

    @override
    def materialize(self) -> Tensor:
        plain: Tensor = _AsPlain.apply(self)
        return plain

    def _read(self) -> Tensor:
        return self.view_of(self._sharded_values.access.whole(self._sharded_values))

    def in_memory(self) -> Tensor:
        """Return a plain alias, outside autograd."""
        return self.view_of(self._sharded_values.access.mirrors.of(self._sharded_values)).detach()

    def _addressable(self) -> Tensor:
        """Memory that lasts until the layer returns, or else until the next barrier."""
        values = self._sharded_values
        whole = values.owner.in_use() if values.owner is not None else None
        return self.view_of(values.access.mirrors.of(values, True) if whole is None else whole)

    # torch implements what follows past its dispatcher, on the tensor's own storage.

    @override
    def numpy(self, *, force: bool = False) -> Any:
        return self.in_memory().requires_grad_(self.requires_grad).numpy(force=force)

    def __array__(self, dtype: Any = None) -> Any:
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    @override
    def tolist(self) -> Any:
        return self._read().tolist()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.in_memory().requires_grad_(self.requires_grad).__dlpack__(*args, **kwargs)

    @override
    def untyped_storage(self) -> torch.UntypedStorage:
        return self._addressable().untyped_storage()

    def data_ptr(self) -> int:
        """A real address in a custom Function, of a copy on the host, or after a look at storage.

        safetensors needs the last two. Elsewhere it only tells tensors apart, so that a loop over
        all of them gathers nothing.
        """
        values = self._sharded_values
        is_in_memory = values.is_at_hand or values.access.mirrors.is_pinned(values)
        is_host_copy = values.device.type != values.access.mesh.device.type
        if is_in_memory or is_host_copy or is_in_function_forward() or current_backward() != -1:
            return self._addressable().data_ptr()
        start = _UNMAPPED + values.number % 2**21 * _ADDRESS_BITS
        return start + int(self.storage_offset()) * self.element_size()

    @override
    def is_set_to(self, tensor: Tensor) -> bool:
        def position(x: Tensor) -> object:
            return getattr(x, "_sharded_values", None), x.shape, x.stride(), x.storage_offset()

        return position(self) == position(tensor)

    @override
    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        is_tensor = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        self.data = args[0] if is_tensor else self.new_empty(0).set_(*args, **kwargs)
        return self

    @override
    def apply_(self, callable: Any) -> Tensor:
        return self.copy_(self.materialize().apply_(callable))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        text = repr(self._read().detach().requires_grad_(self.requires_grad))
        return f"Parameter containing:\n{text}" if isinstance(self, torch.nn.Parameter) else text

    def __format__(self, format_spec: str) -> str:
        return format(self._read(), format_spec) if format_spec or not self.ndim else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = self.detach().materialize().requires_grad_(self.requires_grad)  # type: ignore[attr-defined]
        if isinstance(self, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, self.requires_grad)
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        duplicate = self.detach().clone().requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            duplicate = torch.nn.Parameter(duplicate, self.requires_grad)
            if (values := values_of(duplicate)) is not None:
                values.is_shared = not values.is_whole  # One rank alone may write to a whole one.
        elif self.is_leaf and self.grad is not None:
            duplicate.grad = copy.deepcopy(self.grad, memo)
        memo[id(self)] = duplicate
        return duplicate


def _goes_first(kind: type) -> bool:
    """Whether it stands for something else, as our other classes and a lazily loaded tensor do."""
    is_ours = kind.__module__.startswith("lightning_sharded.")
    return not issubclass(kind, Tensor) or (is_ours and not issubclass(kind, Proxy))


class LogicalView(Proxy):
    """A view of a sharded tensor, such as `weight[0]`. Each use finds the values of that moment."""

    @staticmethod
    def over(values: Values, like: Tensor) -> "LogicalView":
        """Return a view of these values. `like` is the same view, on the meta device."""
        view = upstream.new_proxy(LogicalView, like, values.device)
        view._sharded_values = values
        return view

    @override
    def view_of(self, whole: Tensor) -> Tensor:
        with as_plain_tensors():
            whole = whole.contiguous()
            start = whole.storage_offset() * whole.element_size() // self.element_size()
            view = whole.new_empty(0, dtype=self.dtype)
            view.set_(
                whole.untyped_storage(), start + self.storage_offset(), self.shape, self.stride()
            )
            upstream.copy_lazy_flags(self, view)
        return view


@upstream.with_computed_shard
class LogicalTensor(Proxy, DTensor):
    """What parameters, gradients and optimizer state are at rest: DTensors that act as whole."""

    __slots__ = ()
    # The parameter from before sharding, which a set or a dict may still have as its key.
    hashes_as: object | None = None

    def __hash__(self) -> int:
        return id(self if self.hashes_as is None else self.hashes_as)

    @staticmethod
    def over(values: Values) -> "LogicalTensor":
        """Return a new tensor object for these values."""
        like = values.sharding.template(values.local.dtype)
        tensor = upstream.new_proxy(LogicalTensor, like, values.device)
        tensor._sharded_values = values
        return tensor

    def with_shard(self, local: Tensor) -> Tensor:
        """Return a tensor that is sharded as this one is, of which this rank holds `local`."""
        own = self._sharded_values
        device = own.device if local.device == own.local.device else local.device
        return LogicalTensor.over(Values(own.access, own.sharding, local, device))

    def local_shard(self) -> Tensor:
        """Return this rank's shard, for our own code, which tells of its writes."""
        return self._sharded_values.local

    # DTensor's interface.

    @property
    def _shard(self) -> Tensor:
        values = self._sharded_values
        values.is_lent = True
        values.access.forget_latest()
        if values.owner is not None:
            values.owner.expose()
        return values.local

    @property
    def _dtensor_spec(self) -> DTensorSpec:
        values = self._sharded_values
        return values.sharding.spec(values.local.dtype, values.access.mesh)

    @property
    def _sharded2d_sharding(self) -> Sharding:
        return self._sharded_values.sharding

    def _sharded2d_gather(self) -> Tensor:
        """All ranks call it, so it needs none of what lets one rank read alone."""
        values = self._sharded_values
        return values.sharding.gather(values.local, values.access.mesh)

    @property
    def __tensor_flatten__(self) -> Any:
        # Without it, `Module.to` assigns to `.data` and leaves the parameter object as it is.
        raise AttributeError("__tensor_flatten__")

    @override
    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        return self.materialize()

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        """Return this rank's shard itself. A gradient that reaches it is that of its elements."""
        values = self._sharded_values
        values.access.mirrors.absorb([values])
        values.expose()
        if values.owner is not None:
            values.owner.expose()
        if not (torch.is_grad_enabled() and self.requires_grad):
            return values.local
        local: Tensor = _ToLocal.apply(self)
        return local

    @override
    def redistribute(
        self, device_mesh: DeviceMesh | None = None, placements: Any = None, **options: Any
    ) -> DTensor:
        mesh = device_mesh or self.device_mesh
        if mesh == self.device_mesh and tuple(placements or ()) == self.placements:
            return self
        whole = DTensor.from_local(self.materialize(), mesh, [Replicate()] * mesh.ndim)
        return whole.redistribute(mesh, placements, **options)

    # What torch.distributed.checkpoint asks for.

    def __create_write_items__(self, fqn: str, object: Any) -> list[WriteItem]:
        properties = TensorProperties.create_from_tensor(self._sharded_values.local)
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        pieces = self._sharded2d_sharding.pieces(self._sharded_values.local)
        return [ChunkStorageMetadata(torch.Size(p.offsets), p.values.shape) for p in pieces]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        pieces = self._sharded2d_sharding.pieces(self.detach().to_local())  # type: ignore[attr-defined]
        return next(piece.values for piece in pieces if piece.offsets == tuple(index.offset or ()))


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: LogicalTensor) -> Tensor:
        ctx.tensor = tensor
        return tensor._sharded_values.local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.tensor.with_shard(grad.contiguous()).materialize()


def register_rules(run_operation: Rule, *function_rules: Rules) -> None:
    """Say what proxies do. Call it before a model's are made, when the user's operators exist."""
    Proxy.run_operation = run_operation
    for rules in function_rules:
        _FUNCTION_RULES.update(rules)
    watch_assignments()
    upstream.dispatch_proxies_with(Proxy.__torch_dispatch__)


def values_of(tensor: object) -> Values | None:
    """Return the values behind a proxy, or None for anything else."""
    return tensor._sharded_values if isinstance(tensor, Proxy) else None


def watch_assignments() -> None:
    """Make `x.data = y` work for a `y` with no storage that has `upstream.ASSIGNMENT_KEYS`."""
    with _registering:  # `plan` runs its ranks as threads, and a kernel is registered only once.
        upstream.before_data_is_assigned(_give_real_storage)


def _give_real_storage(target: Tensor, source: Tensor) -> None:
    if isinstance(source, LazyActivation):
        whole = source.expose().detach()
        with as_plain_tensors():
            upstream.plain_data.__set__(source, whole)
    if isinstance(source, Proxy) and not isinstance(target, Proxy):
        with as_plain_tensors():
            upstream.plain_data.__set__(source, source.in_memory())
        if upstream.BYPASSES_DTENSOR_SUBCLASSES:
            _with_real_storage.append(source)


def _take_back_real_storage() -> None:
    """With it, a proxy has lost the dispatch key that it needs on torch 2.11."""
    with as_plain_tensors():
        while _with_real_storage:
            proxy = _with_real_storage.pop()
            upstream.plain_data.__set__(proxy, upstream.new_proxy(LogicalView, proxy, proxy.device))
