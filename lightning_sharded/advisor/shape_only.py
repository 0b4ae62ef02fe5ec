"""Running a model on shape-only tensors, which have their real shapes but take no memory.

They are plain CPU tensors that all lie on one empty file, and operations on them only work out the
shapes of their results. Unlike meta or fake tensors, they take the same paths through autocast,
attention and our own layers as real ones. Integers keep their values, since code branches on token
ids, masks and routes.
"""

import functools
import mmap
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sharded.advisor.absent_ranks import skip_collective
from lightning_sharded.advisor.upstream import TorchDispatchMode, writes_in_place
from lightning_sharded.advisor.work import Work, work_of
from lightning_sharded.tensors.nested import leaves_in
from lightning_sharded.tensors.upstream import tree_map_only

# In bytes. A larger result is shape-only.
LARGEST_REAL_FLOATS, LARGEST_REAL_INTEGERS = 64, 2**24
LARGEST_READ = 2**28  # by an operation that needs values, such as `nonzero`

_ONE_OPERATION = Work(operations=1)
_file_addresses: set[int] = set()


class _Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int

    @staticmethod
    def of(tensor: Tensor) -> "_Geometry":
        nbytes = tensor.untyped_storage().nbytes()
        return _Geometry(tuple(tensor.shape), tensor.stride(), tensor.dtype, nbytes)

    def is_small(self) -> bool:
        is_float = self.dtype.is_floating_point or self.dtype.is_complex
        return self.nbytes <= (LARGEST_REAL_FLOATS if is_float else LARGEST_REAL_INTEGERS)


class _Input(NamedTuple):
    """A result that is one of the operation's own arguments."""

    position: int


class _Prediction(NamedTuple):
    results: list[Any]  # each a _Geometry, an _Input, or a value that is no tensor
    container: type | None  # None for a single result
    is_small: bool


@functools.cache
def _empty_file(size: int) -> mmap.mmap:
    """Nothing writes to it, so it takes neither disk nor memory."""
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        return mmap.mmap(file.fileno(), size)


def _shape_only(geometry: _Geometry) -> Tensor:
    if not geometry.nbytes:
        return torch.empty_strided(geometry.shape, geometry.strides, dtype=geometry.dtype)
    file = _empty_file(2 ** geometry.nbytes.bit_length())
    elements = geometry.nbytes // geometry.dtype.itemsize
    tensor = torch.frombuffer(file, dtype=geometry.dtype, count=elements)
    _file_addresses.add(tensor.data_ptr())
    return tensor.as_strided_(geometry.shape, geometry.strides)


def shape_only_tensor(shape: Iterable[int], dtype: torch.dtype) -> Tensor:
    """Return a tensor that reads as zeros. Compute with it only under `ShapeOnlyMode`."""
    return _shape_only(_Geometry.of(torch.empty(tuple(shape), dtype=dtype, device="meta")))


def _is_shape_only(tensor: Tensor) -> bool:
    return tensor.untyped_storage().data_ptr() in _file_addresses


class ShapeOnlyMode(TorchDispatchMode):
    """A context in which large results are shape-only, and collectives return at once.

    Attributes:
        live: The bytes of the tensors that were made in it and still exist.
        peak: The most that `live` has been. The caller may reset it.
        sent: The bytes that collectives would have sent, by process group.
        collectives: How many there would have been, by process group.
        work: That of all operations. The caller may reset it.
        has_read_values: Whether the code looked at a shape-only tensor's values, and so saw zeros.
    """

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self.work = Work()
        self.collectives: Counter[Any] = Counter()
        self.sent: Counter[Any] = Counter()
        self.has_read_values = False
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.work = self.work.plus(_ONE_OPERATION)
        if func.namespace == "c10d":
            return skip_collective(func, args, self.sent, self.collectives)
        if _touches_no_values(func):
            return func(*args, **kwargs)
        inputs = list(_tensors_among((*args, *kwargs.values())))
        is_on_meta = kwargs.get("device") == torch.device("meta") or any(t.is_meta for t in inputs)
        if is_on_meta and not types:  # It takes no memory in a real run either.
            return func(*args, **kwargs)
        if any(_has_no_storage(tensor) for tensor in inputs):
            return NotImplemented if types else func(*args, **kwargs)
        result = self._run(func, args, kwargs, inputs)
        outputs = list(_tensors_among([result]))
        self.work = self.work.plus(work_of(func, args, kwargs, result, inputs, outputs))
        if not writes_in_place(func):
            for tensor in outputs:
                self._count(tensor.untyped_storage())
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        has_values = not any(map(_is_shape_only, inputs))
        if func is torch.ops.aten.equal.default and not has_values:
            return args[0].shape == args[1].shape
        prediction = _predict(func, args, kwargs, inputs)
        if prediction is None:
            if not has_values:
                _require_readable(func, inputs)
                self.has_read_values = True
            return func(*args, **kwargs)
        if has_values and prediction.is_small:
            result = func(*args, **kwargs)
            if "empty" in func.__name__:  # With strides of 0, it may have billions of elements.
                result.untyped_storage().fill_(0)
            return result
        results = [_made(result, inputs) for result in prediction.results]
        if func is torch.ops.aten.topk.default and prediction.results[1].is_small():
            results[1] = _even_choices(results[1].shape, args)
        return results[0] if prediction.container is None else prediction.container(results)

    def _count(self, storage: torch.UntypedStorage) -> None:
        key, nbytes = id(storage), storage.nbytes()
        if key in self._storages:
            return

        def forget(_: object) -> None:
            self.live -= nbytes
            del self._storages[key]

        self._storages[key] = weakref.ref(storage, forget)
        self.live += nbytes
        self.peak = max(self.peak, self.live)


@functools.cache
def _touches_no_values(func: Any) -> bool:
    is_view = func.is_view or torch.Tag.inplace_view in func.tags
    return is_view or func.namespace == "profiler" or func.__name__.endswith("unsafe_view.default")


def _has_no_storage(tensor: Tensor) -> bool:
    has_own_dispatch = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return has_own_dispatch or tensor.layout != torch.strided


def _tensors_among(values: Sequence[Any]) -> Iterator[Tensor]:
    return (leaf for leaf in leaves_in(values, objects=False) if isinstance(leaf, Tensor))


def _made(result: Any, inputs: list[Tensor]) -> Any:
    if isinstance(result, _Input):
        return inputs[result.position]
    return _shape_only(result) if isinstance(result, _Geometry) else result


def _even_choices(shape: torch.Size, args: Any) -> Tensor:
    """Indices for `topk`, so that a router gives each expert an equal share of the tokens."""
    scores, dim = args[0], args[2] if len(args) > 2 else -1
    return torch.arange(shape.numel()).remainder(scores.shape[dim]).view(shape)


def _require_readable(func: Any, inputs: list[Tensor]) -> None:
    if writes_in_place(func) or sum(tensor.nbytes for tensor in inputs) > LARGEST_READ:
        raise NotImplementedError(f"the result of {func} cannot be told from shapes alone")


_predictions: dict[Any, _Prediction | None] = {}


def _predict(
    func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]
) -> _Prediction | None:
    """The operation's results by shape, or None if those depend on values."""
    key = func, _key_of(args), tuple(kwargs), _key_of(tuple(kwargs.values()))
    if key not in _predictions:
        try:
            _predictions[key] = _on_meta_device(func, args, kwargs, inputs)
        except (RuntimeError, NotImplementedError):  # The real call then raises any real error.
            _predictions[key] = None
    return _predictions[key]


def _key_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_key_of, value))
    return type(value), None if isinstance(value, torch.Generator) else value


def _on_meta_device(
    func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]
) -> _Prediction:
    # The experts' product takes any dtype on the CPU, but only bfloat16 on the meta device.
    needs_half = func.__name__.endswith("grouped_mm.default")

    def on_meta(tensor: Tensor) -> Tensor:
        dtype = torch.bfloat16 if needs_half and tensor.is_floating_point() else tensor.dtype
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")

    args, kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
    for name, value in (("device", torch.device("meta")), ("generator", None)):
        if name in kwargs:
            kwargs[name] = value
    positions = {id(t): i for i, t in enumerate(_tensors_among((*args, *kwargs.values())))}
    returned = func(*args, **kwargs)
    if needs_half:
        returned = returned.to(inputs[0].dtype)

    def described(result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        return _Input(positions[id(result)]) if id(result) in positions else _Geometry.of(result)

    container = type(returned) if isinstance(returned, list | tuple) else None
    results = [described(result) for result in (returned if container else [returned])]
    is_small = all(result.is_small() for result in results if isinstance(result, _Geometry))
    return _Prediction(results, container, is_small)
