"""Giving an out-of-memory error the `plan` command that shows what would fit."""

import contextlib
import json
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities.memory import is_oom_error
from torch import nn

from lightning_sharded.comm.memory import total_memory
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.runtime.options.precision import Dtypes
from lightning_sharded.runtime.options.settings import SWITCHES, Settings

OPENING = "To see which layouts and options fit, run:"
UNKNOWN_BATCH, UNKNOWN_MODEL = "BxT", "MODULE.CLASS"
PRETRAINED_MODEL = "lightning_sharded.demos.pretrained.PretrainedLM"
PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "16", torch.float64: "64"}


@dataclass
class OutOfMemoryHint:
    """Knows enough of a run to write the command. It starts no collective."""

    model: nn.Module
    mesh: Mesh
    settings: Settings
    dtypes: Dtypes
    batch: tuple[int, ...] | None = None

    @contextlib.contextmanager
    def on_errors(self) -> Iterator[None]:
        """Return a context that calls `add_to` on what is raised in it."""
        try:
            yield
        except BaseException as error:
            self.add_to(error)
            raise

    def add_to(self, error: BaseException) -> None:
        """Add the command as a note, once, if the error is for lack of memory."""
        with contextlib.suppress(Exception):  # Nothing may hide the real error.
            has_note = any(note.startswith(OPENING) for note in getattr(error, "__notes__", ()))
            is_for_memory = isinstance(error, torch.OutOfMemoryError) or is_oom_error(error)
            if is_for_memory and not has_note:
                error.add_note(self._note())

    def _note(self) -> str:
        job = _arguments_of_fit()
        if job is None:
            job = [*_model_arguments(self.model), *self._trainer_arguments()]
        batch = "x".join(map(str, self.batch)) if self.batch else UNKNOWN_BATCH
        sizes = ["--world_size", str(self.mesh.layout.world_size)]
        node_size = getattr(_trainer_of(self.model), "num_devices", None)
        if node_size is not None:
            sizes += ["--node_size", str(node_size)]
        memory = total_memory(self.mesh.device, node_size or self.mesh.layout.world_size)
        sizes += ["--batch", batch, "--memory", f"{memory / 1e9:.4g}GB"]
        lines = [OPENING, f"  {shlex.join(['lightning-sharded', 'plan', *job, *sizes])}"]
        if self.batch is None:
            lines.append(f"For {UNKNOWN_BATCH}, put one rank's samples and tokens, such as 4x2048.")
        if UNKNOWN_MODEL in job:
            lines.append(f"For {UNKNOWN_MODEL}, name a LightningModule that builds your model.")
        return "\n".join(lines)

    def _trainer_arguments(self) -> list[str]:
        layout, settings = self.mesh.layout, self.settings
        strategy: dict[str, Any] = {"tensor_parallel_size": layout.tp}
        if layout.cp > 1:
            strategy["context_parallel_size"] = layout.cp
        for_memory = "activation_checkpointing", "memory_limit", "resident_bytes"
        for name in ("replicate_size", "engine", *for_memory):
            if getattr(settings, name) != getattr(Settings, name):
                strategy[name] = getattr(settings, name)
        strategy |= {name: True for name in SWITCHES if getattr(settings, name)}
        if settings.tp_plan:
            strategy["tp_plan"] = {name: style.value for name, style in settings.tp_plan.items()}
        trainer: dict[str, Any] = {
            "accelerator": self.mesh.device.type,
            "precision": self._precision(),
        }
        if (window := getattr(_trainer_of(self.model), "accumulate_grad_batches", 1)) > 1:
            trainer["accumulate_grad_batches"] = window
        trainer["strategy"] = f"{_package_for(self.model)}.Sharded2DStrategy"
        return [*as_flags(trainer, "trainer."), *as_flags(strategy, "trainer.strategy.")]

    def _precision(self) -> str:
        if self.dtypes.autocast is not None:
            return f"{PRECISIONS[self.dtypes.autocast]}-mixed"
        trained = (p.dtype for p in self.model.parameters() if p.requires_grad)
        dtype = self.dtypes.parameters or next(trained, torch.float32)
        return f"{PRECISIONS.get(dtype, '32')}-true"


def _arguments_of_fit() -> list[str] | None:
    """Those of this process, if it is our own command."""
    program = Path(sys.argv[0])
    is_ours = program.name == "lightning-sharded" or program.match("lightning_sharded/cli/*.py")
    if not is_ours or len(sys.argv) < 2:
        return None
    kept, arguments = [], iter(sys.argv[2:])
    for argument in arguments:
        if argument.partition("=")[0] not in ("--ckpt_path", "--weights_only", "--verbose"):
            kept.append(argument)
        elif "=" not in argument:
            next(arguments, None)
    return kept


def _model_arguments(model: nn.Module) -> list[str]:
    if isinstance(model, nn.ModuleList) and len(model) > 0:  # Fabric's models
        model = model[0]
    if hasattr(model, "training_step") and "<locals>" not in type(model).__qualname__:
        module = type(model).__module__
        if module in ("__main__", "__mp_main__"):
            module = Path(sys.argv[0]).stem
        given = dict(getattr(model, "hparams_initial", {})).items()
        plain = {k: v for k, v in given if isinstance(v, str | int | float | list | tuple)}
        return ["--model", f"{module}.{type(model).__qualname__}", *as_flags(plain, "model.")]
    name = getattr(model, "name_or_path", "")
    if name and type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")):
        return ["--model", PRETRAINED_MODEL, f"--model.name={name}"]
    return ["--model", UNKNOWN_MODEL]


def as_flags(values: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Return the values as arguments for `fit` or `plan`, not yet quoted for a shell."""
    return [
        f"--{prefix}{name}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in values.items()
    ]


def _trainer_of(model: nn.Module) -> Any:
    with contextlib.suppress(AttributeError, RuntimeError):  # It has none.
        return model.trainer


def _package_for(model: nn.Module) -> str:
    is_twin = any(kind.__module__.startswith("pytorch_lightning.") for kind in type(model).__mro__)
    return "lightning_sharded.pytorch_lightning" if is_twin else "lightning_sharded"
