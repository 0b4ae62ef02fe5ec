"""The conditions under which a block is probed and checked."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_sharded.comm.mesh import Axis
from lightning_sharded.comm.rng import isolated_rng


class CheckGroup(NamedTuple):
    """The ranks that run a check together."""

    ranks: Axis
    device: torch.device
    shares_generators: bool = False  # as threads do. Dropout then goes unchecked.


@contextlib.contextmanager
def check_conditions(device: torch.device) -> Iterator[None]:
    """Return a context that is seeded alike on all ranks, and computes in full precision.

    It leaves no trace in the generators.
    """
    with (
        isolated_rng(device, seed=0),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        # The first real batch may arrive inside the user's activation checkpointing.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        warnings.catch_warnings(action="ignore"),
        full_precision(),
    ):
        yield


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Return a context with TF32 off, whichever of torch's two interfaces has turned it on."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(RuntimeError):  # The old getter raises once the new way is used.
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                undo.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        # The general settings come first, since the others may only inherit from them.
        for owner in (
            *(backends, backends.cudnn, backends.cuda.matmul, backends.cudnn.conv),
            *(backends.cudnn.rnn, backends.mkldnn.matmul, backends.mkldnn.conv),
        ):
            if (precision := owner.fp32_precision) not in ("ieee", "none"):
                undo.callback(setattr, owner, "fp32_precision", precision)
                owner.fp32_precision = "ieee"
        yield


class NotingDtypes(TorchFunctionMode):
    """Collects the dtypes of the activations, which a block may cast for a kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.requires_grad:
            self.dtypes.add(result.dtype)
        return result


class WithoutDropout(TorchFunctionMode):
    """Training mode without its masks, which differ by design between split and whole."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in (F.dropout, F.dropout1d, F.dropout2d, F.alpha_dropout, torch.dropout):
            return args[0]
        if func is F.multi_head_attention_forward:
            args = (*args[:10], 0.0, *args[11:])
        if func is F.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            kwargs.pop("dropout_p", None)
        return func(*args, **kwargs)
