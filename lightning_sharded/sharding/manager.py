"""What the runtime asks of the owner of a model's parameters, which rest as DTensors."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchmetrics import Metric

from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.sharding.options import EngineOptions
from lightning_sharded.sharding.registry import LOOPS, InflightStats
from lightning_sharded.tensors.replicas import average_gradients, broadcast_from_first
from lightning_sharded.tensors.shards import copies_of, has_own_format
from lightning_sharded.tensors.upstream import as_plain_tensors, local_of


class GradientShard(NamedTuple):
    """This rank's part of a gradient. Writing to `values` changes the gradient."""

    parameter: Tensor
    values: Tensor
    copies: int  # the ranks that hold these same values


class ParameterManager(ABC):
    """Owns one model's parameters and gradients, and lives as long as that model.

    All that crosses this interface is canonical state. Unless a method says otherwise, all ranks
    must call it.

    Args:
        after_backward: Runs when a backward pass has left its gradients averaged. It is told
            whether all ranks are known to have gradients for the same parameters.
    """

    # Set around backward passes that another one follows, before the gradients are used.
    is_accumulating = False

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        lockstep: Lockstep,
        after_backward: Callable[[bool], None],
    ) -> None:
        self.model, self.mesh, self.lockstep = model, mesh, lockstep
        mesh.users.add(lockstep)  # which lives as long as any of the model's tensors
        self._after_backward = after_backward
        # Runs on all ranks, before a backward pass needs any activation. It may communicate.
        self.before_backward: Callable[[], None] = lambda: None
        # These are not sharded, and their gradients are averaged after each backward pass.
        self._replicated: dict[Tensor, None] = {}

    @abstractmethod
    def attach(self, options: EngineOptions, training: bool) -> None:
        """Get ready for a run of training or evaluation, or refuse it with a ValueError."""

    @contextlib.contextmanager
    def step(self, loop: str, route: Hashable) -> Iterator[None]:
        """Surround a step's forward calls. Each route of a loop has its own order of units."""
        yield

    @contextlib.contextmanager
    def call(self, loop: str, route: Hashable) -> Iterator[None]:
        """As `step`, for one forward call, which ranks with other batches need not make."""
        yield

    def begin_evaluation(self, free_bytes: int | None = None) -> None:
        """Get ready for an evaluation loop, within so much memory. Call it after a barrier."""

    def gathered_bytes(self) -> int:
        """Return the bytes of the weights that are gathered now. It sends nothing."""
        return 0

    def working_bytes(self) -> int:
        """Return the most that the weights in use take while gathered. It sends nothing."""
        return 0

    def resident_bytes(self, only_if_given: bool = False) -> int:
        """Return the most that this training step spends to communicate less. It sends nothing."""
        return 0

    def spare_memory(self, size: tuple[int, ...], loop: str = "fit") -> int:
        """Return the bytes that this rank could spend on resident weights for such a batch."""
        return 0

    def use_spare_memory(self, nbytes: int) -> None:
        """Let the next training step spend so many. All ranks must bring one number."""

    def end_training_step(self) -> None:
        """End a step of "fit", which lasts until after its last backward pass."""

    @abstractmethod
    def backward(self) -> contextlib.AbstractContextManager[None]:
        """Surround a backward pass. After it, the gradients are complete."""

    @contextlib.contextmanager
    def gradients_dropped_unless(self, condition: Tensor) -> Iterator[None]:
        """Surround a backward pass in which this rank may add exactly nothing, not even NaN."""

        def dropped(grad: Tensor | None) -> Tensor | None:
            return None if grad is None else torch.where(condition, grad, 0)

        dropped.runs_on_each_rank = True  # type: ignore[attr-defined]
        with contextlib.ExitStack() as hooks:
            with as_plain_tensors():
                for leaf in self.leaves():
                    if leaf.requires_grad:
                        hooks.enter_context(Tensor.register_hook(leaf, dropped))
            yield

    def leaves(self) -> Collection[Tensor]:
        """Return the tensors in which autograd leaves this rank's gradients. It sends nothing."""
        return [*dict.fromkeys([*self.model.parameters(), *self._replicated])]

    def note_samples(self, samples: int) -> None:
        """Say how many samples this rank's batch has. It sends nothing."""

    def note_sampling(self, has_sampled: bool) -> None:
        """Say whether the step may have drawn random numbers, but for dropout. It sends nothing."""

    def run_compiled_blocks_in(
        self, context: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        """Have each call of a block that this engine has compiled run in a new `context()`."""

    def take_written_weights(self) -> tuple[int, ...]:
        """Return the unsharded weights that their own layers may have written. It sends nothing."""
        return ()

    def share_written_weights(self, everyones: Sequence[Sequence[int]]) -> None:
        """Give each of those the values of the first data-parallel rank that has named it."""

    @abstractmethod
    def drain(self, keeps_frozen: bool = False) -> None:
        """Leave nothing in flight or gathered, or only what is frozen. It starts no collective."""

    def recover(self, error: BaseException) -> None:
        """Drop what an exception left half done, and add any known cause. Starts no collective."""

    def inflight_stats(self) -> dict[str, InflightStats]:
        """Return this rank's counts of gathers, by loop."""
        return dict.fromkeys(LOOPS, InflightStats())

    def adopt_parameters(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Give an owner to each parameter that has none, and return the new plain ones."""
        with as_plain_tensors():
            new = [
                p for p in parameters if not isinstance(p, DTensor) and p not in self._replicated
            ]
        for parameter in new:
            if parameter.device != self.mesh.device:
                parameter.data = moved = parameter.data.to(self.mesh.device)
                if has_own_format(moved):  # Its values are in attributes, which `.data` leaves.
                    vars(parameter).update(vars(moved))
        with self.mesh.own_world_collectives():
            broadcast_from_first(new, self.mesh.world.group, self.mesh.device)
        self._replicated.update(dict.fromkeys(new))
        return new

    def replace_stale_parameters(self, holder: object) -> None:
        """Point an object that was made before sharding, such as an optimizer, at the new ones."""

    def _average_replicated(self, are_alike: bool = False, but: Collection[Tensor] = ()) -> None:
        with as_plain_tensors():
            parameters = [parameter for parameter in self._replicated if parameter not in but]
            group = self.mesh.gradient_average.group
            average_gradients(parameters, group, self.mesh.device, are_alike)
            self._after_backward(are_alike)

    def _equalize_unsplit(self, parameters: Iterable[Tensor], are_alike: bool = False) -> None:
        """Each peer computes these gradients, and a GPU's kernels round differently each time."""
        with as_plain_tensors():
            average_gradients(
                list(parameters), self.mesh.tensor_parallel.group, self.mesh.device, are_alike
            )

    def complete_gradients(self) -> None:
        """Do the reductions that were postponed while `is_accumulating`, if no pass has."""

    def before_update(self, parameters: Iterable[Tensor]) -> None:
        """Complete the gradients of the parameters that an optimizer is about to update."""
        self.drain(keeps_frozen=True)
        self.complete_gradients()
        # Callbacks may add parameters at any time.
        if late := self.adopt_parameters(parameters):
            average_gradients(late, self.mesh.gradient_average.group, self.mesh.device)

    @contextlib.contextmanager
    def writing(self, label: str) -> Iterator[None]:
        """Surround direct use of the shards. A barrier comes first, so no rank is reading them."""
        self.lockstep.barrier(label)
        yield

    @contextlib.contextmanager
    def updating(self, label: str, written: Callable[[], Iterable[object]]) -> Iterator[None]:
        """Surround code that all ranks run alike, and that writes to sharded tensors.

        Afterwards `written()` must list the tensors that it made, in one order on all ranks.
        """
        with self.writing(label):
            yield

    def held_elements(self, model: nn.Module) -> tuple[int, int]:
        """Return how many of the model's parameter elements this rank holds, and their total."""
        parameters = list(model.parameters())
        return sum(local_of(p).numel() for p in parameters), sum(p.numel() for p in parameters)

    def gradient_shards(self, parameters: Iterable[Tensor]) -> list[GradientShard]:
        """Return this rank's part of each gradient that exists. Those are alike on all ranks."""
        self.complete_gradients()
        world_size = self.mesh.layout.world_size
        with as_plain_tensors():
            return [
                GradientShard(p, local_of(p.grad), copies_of(p.grad, world_size))
                for p in parameters
                if p.grad is not None
            ]

    def gradient_terms(self, parameters: Collection[Tensor]) -> list[Tensor]:
        """Return the tensors to scale, to scale the gradients with no postponed reduction done."""
        with as_plain_tensors():
            return [local_of(p.grad) for p in parameters if p.grad is not None]

    @contextlib.contextmanager
    def naming(self, model: nn.Module) -> Iterator["ParameterManager"]:
        """Return a context in which state is that of this module, under its own names."""
        whole, self.model = self.model, model
        try:
            yield self
        finally:
            self.model = whole

    def model_state(self) -> dict[str, Any]:
        """Return the model's `state_dict`, with this rank's pieces of each whole tensor."""
        self.drain()
        return self.model.state_dict()

    def realign(self) -> None:
        """Make the ranks' counts agree, after all have recovered from an error. A collective."""
        self.lockstep.realign(self.mesh.world)

    def load_model_state(self, state: Mapping[str, Any], strict: bool) -> None:
        """Load a `state_dict` whose values are whole tensors, or come from `take_share`."""
        self.drain()
        self.model.load_state_dict(state, strict=strict)


def move_all_but_parameters(module: nn.Module, device: torch.device) -> None:
    """Move buffers and the states of metrics to the device, and leave the shards alone."""
    if next(module.parameters(), None) is None:
        module.to(device)  # also moves what is no buffer, such as a metric's state
        return
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        if buffer.device != device:
            setattr(module, name, buffer.to(device))
    if isinstance(module, Metric):
        module.to(device)
    for child in module.children():
        move_all_but_parameters(child, device)
