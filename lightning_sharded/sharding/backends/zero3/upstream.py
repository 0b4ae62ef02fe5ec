"""All that we use of DeepSpeed. Each private name has a test."""

import contextlib
import importlib.metadata
import math
import os
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
import torch.distributed as dist
from packaging.specifiers import SpecifierSet
from torch import Tensor, nn

from lightning_sharded.comm.collectives import (
    Transfers,
    is_tuned_for_gloo,
    start_all_gather,
    start_reduce_scatter,
)
from lightning_sharded.compatibility.check import require_private_names

SUPPORTED = ">=0.20.3"
INSTALL = f'pip install "deepspeed{SUPPORTED}"'
_ABSENT = object()


def require_deepspeed() -> None:
    """Raise an ImportError unless a supported DeepSpeed is installed. It imports nothing."""
    try:
        version = importlib.metadata.version("deepspeed")
    except importlib.metadata.PackageNotFoundError:
        raise ModuleNotFoundError(f'engine="zero3" needs DeepSpeed. Run: {INSTALL}') from None
    if not SpecifierSet(SUPPORTED).contains(version, prereleases=True):
        raise ImportError(
            f'engine="zero3" relies on the inner workings of DeepSpeed {SUPPORTED}, and {version} '
            f'is installed. Run {INSTALL}, or use engine="fsdp2".'
        )


def zero_keys() -> set[str]:
    """Return the keys that `zero_optimization` may hold."""
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    fields = DeepSpeedZeroConfig.model_fields
    return {*fields, *(field.alias for field in fields.values() if field.alias)}


@contextlib.contextmanager
def _set_for_now(namespace: MutableMapping[str, Any], name: str, value: Any) -> Iterator[None]:
    before = namespace.get(name, _ABSENT)
    namespace[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            del namespace[name]
        else:
            namespace[name] = before


def _backend_class(over_gloo: bool) -> Any:
    from deepspeed.comm.torch import TorchBackend

    class Backend(TorchBackend):
        """DeepSpeed would wait for its reduce-scatter. This leaves that to `reduction`'s user."""

        reduction: Transfers | None = None

        def reduce_scatter_tensor(
            self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any
        ) -> None:
            self.reduction = start_reduce_scatter(
                output_tensor, input_tensor, group, averages=False
            )

    class OverGloo(Backend):
        def all_gather_into_tensor(
            self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool
        ) -> Any:
            parts = output_tensor.view(group.size(), -1).unbind()
            parts[group.rank()].copy_(input_tensor.view(-1))
            work = start_all_gather(parts, group)
            return work if async_op else work.wait()

    return OverGloo if over_gloo else Backend


class DeepSpeed:
    """One model's DeepSpeed. Its process-wide settings hold only for the length of each call."""

    def __init__(self, device: torch.device) -> None:
        require_private_names("deepspeed")
        import deepspeed
        from deepspeed.accelerator import real_accelerator
        from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
        from deepspeed.comm import comm
        from deepspeed.runtime.comm.coalesced_collectives import reduce_scatter_coalesced

        self._device = device
        self._reduce_scatter = reduce_scatter_coalesced
        self._accelerators, self._comm = vars(real_accelerator), vars(comm)
        # DeepSpeed takes a GPU wherever it finds one, whatever the Trainer was told.
        on_cpu = device.type == "cpu"
        self._accelerator = CPU_Accelerator() if on_cpu else real_accelerator.get_accelerator()
        self._backend: Any = None
        # Finding which of its kernels could be built runs a compiler, and building one takes 40 s.
        with self._active(), _set_for_now(vars(deepspeed.ops), "__compatible_ops__", {}):
            backend_class = _backend_class(on_cpu and is_tuned_for_gloo())
            self._backend = backend_class(dist.get_backend(), None, None)

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        with (
            _set_for_now(self._accelerators, "ds_accelerator", self._accelerator),
            _set_for_now(self._comm, "cdb", self._backend),
        ):
            yield

    def partition(
        self,
        holder: nn.Module,
        index: int,
        group: dist.ProcessGroup,
        sent_as: torch.dtype | None,
        offload: bool,
    ) -> list[Tensor]:
        """Make ZeRO-3 parameters of the holder's, and return this rank's flat range of each."""
        from deepspeed.runtime.torch_autocast import PARAM_COMM_DTYPE_ATTR_NAME
        from deepspeed.runtime.zero.partition_parameters import Init, _init_external_params

        with (
            self._active(),
            _set_for_now(os.environ, "LOCAL_RANK", str(self._device.index or 0)),  # its device
        ):
            # Not entered as a context, which would patch torch. Its dtype is for that use alone.
            Init(
                holder,
                group,
                mem_efficient_linear=False,
                remote_device="cpu" if offload else None,
                pin_memory=offload and self._device.type != "cpu",
                dtype=torch.float32,
            )
        _init_external_params(holder)
        vars(holder).update(ds_id=index, ds_recompute_parameters=set())
        parameters: list[Any] = list(holder.parameters())
        if sent_as is not None:
            for parameter in parameters:
                setattr(parameter, PARAM_COMM_DTYPE_ATTR_NAME, sent_as)
        return [parameter.ds_tensor.detach() for parameter in parameters]

    def new_coordinator(self) -> tuple[Any, Mapping[Tensor, Any]]:
        """Return a coordinator and its own InflightParamRegistry.

        It keeps no trace, since the loop's Registry has that.
        """
        from deepspeed.runtime.zero.partitioned_param_coordinator import (
            InflightParamRegistry,
            PartitionedParameterCoordinator,
        )

        registry = InflightParamRegistry()
        # NCCL runs a gather on a stream of its own, after what this stream has been given.
        stream = self._accelerator.default_stream()
        with self._active():
            coordinator = PartitionedParameterCoordinator(0, 0, 0, stream, registry)
        # It would make the host wait for the device at each weight, to bound the memory that other
        # streams hold. Ours is allocated and used on one stream, and so is free again at once.
        coordinator._PartitionedParameterCoordinator__max_ongoing_fetch_events = math.inf
        return coordinator, registry

    def start_gather(self, coordinator: Any, holder: nn.Module) -> None:
        """Start to gather the holder's parameters. `gathered` waits for them."""
        with self._active():
            start = coordinator._PartitionedParameterCoordinator__all_gather_params
            try:
                start(set(holder.parameters()), forward=True)
            except BaseException:
                # DeepSpeed marks a gather as in flight before it has the memory to start it.
                for parameter in holder.parameters():
                    status = vars(parameter)["ds_status"]
                    vars(parameter)["ds_status"] = type(status).NOT_AVAILABLE
                raise

    @contextlib.contextmanager
    def gathered(self, coordinator: Any, holder: nn.Module) -> Iterator[None]:
        """Wait for the gather. In the context, the holder's parameters have their values."""
        with self._active():
            coordinator.fetch_sub_module(holder, forward=True)
            yield
            coordinator.release_sub_module(holder, forward=True)

    def start_reduce_scatter(
        self, gradients: list[Tensor], group: dist.ProcessGroup
    ) -> tuple[list[Tensor], Transfers]:
        """Return this rank's flat range of each mean, and the work after which they hold it.

        The ranges are views of one buffer. A collective.
        """
        with self._active():
            ranges: list[Tensor] = self._reduce_scatter(gradients, group)
        work, self._backend.reduction = self._backend.reduction, None
        return ranges, work
