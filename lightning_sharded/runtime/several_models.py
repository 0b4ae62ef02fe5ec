"""Models that are set up one after another, as under Fabric.

One manager drives them all, so that a backward pass through several keeps the ranks in step.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_sharded.comm.agreement import share_errors
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.messages import SlowPathWarning, warn_on_first_rank
from lightning_sharded.data.context import Seeds
from lightning_sharded.init.aliases import EarlierModels
from lightning_sharded.modules.forwards import wrap_forward
from lightning_sharded.modules.upstream import Compiler
from lightning_sharded.parallel.tensor.plan import PlanError
from lightning_sharded.parallel.tensor.planning.sources import matching, vocabulary_layers
from lightning_sharded.runtime.metrics import all_metrics, sync_metrics_over_data
from lightning_sharded.runtime.options.precision import Dtypes
from lightning_sharded.runtime.options.settings import Settings
from lightning_sharded.runtime.parallelize import (
    leave_unsharded,
    parallelize,
    prepare_model,
    split_and_shard,
)
from lightning_sharded.runtime.users_loop import UsersLoop
from lightning_sharded.sharding.backends.choice import parallelizes_itself
from lightning_sharded.sharding.sharding_manager import ShardingManager
from lightning_sharded.sharding.units.grouping import is_callable, stacked_layers
from lightning_sharded.tensors.upstream import current_backward
from lightning_sharded.tensors.whole.proxies import Proxy

_FOR_SOME_MODELS = (
    "tp_plan",
    "activation_checkpointing",
    "compile",
    "split_logits",
    "skip_padding",
    "activation_offload",
)


class SeveralModels:
    """All ranks must construct it, and add the same models in the same order."""

    def __init__(self, mesh: Mesh, settings: Settings, dtypes: Dtypes) -> None:
        self.models = nn.ModuleList()
        self._settings, self._dtypes = settings, dtypes
        self._earlier = EarlierModels(mesh.device)
        self._unapplied = _requested_options(settings)
        self._scanned_with: set[bool] = set()  # the grad modes in which metrics were looked for
        self.sharded = parallelize(self.models, mesh, _for_model(settings, self.models), dtypes)
        self.sharded.settings = settings
        self.loop = UsersLoop(self.sharded)

    def add(self, model: nn.Module, compiler: Compiler | None) -> None:
        """Split and shard one more model in place. Afterwards `sharded.plan` is its plan."""
        sharded, manager = self.sharded, self.sharded.manager
        with manager.writing(Label.NEW_MODEL):
            manager.drain()
        for module in model.modules():  # It may share a weight with an earlier model.
            manager.replace_stale_parameters(module)
        if isinstance(manager, ShardingManager):
            share_errors(partial(self._earlier.add, model), sharded.mesh.world.control)
        if any(isinstance(parameter, Proxy) for parameter in model.parameters()):
            warn_on_first_rank(
                f"This {type(model).__name__} has weights that are sharded already, so it is left "
                "as it is. That is right, but it is faster to make each model from fresh layers.",
                SlowPathWarning,
            )
        elif parallelizes_itself(model):
            raise ValueError(
                "Under Fabric, sharded2d splits and shards the model itself. Remove your calls of "
                "fully_shard and parallelize_module, and use tp_plan."
            )
        else:
            settings = _for_model(self._settings, model)
            self._unapplied -= _requested_options(settings)
            prepare_model(model, sharded.mesh, self._dtypes)
            if isinstance(manager, ShardingManager):
                sharded.applied_plan = split_and_shard(
                    model, manager, settings, compiler, sharded.padding
                )
            else:
                sharded.applied_plan = leave_unsharded(
                    model, sharded.mesh, settings, sharded.step_wrappers, sharded.padding
                )
        sharded.step_wrappers.make_permanent()
        if is_callable(model):
            wrap_forward(model, partial(self._call_model, len(self.models)))
        # Methods such as training_step call these past the model's own forward.
        for number, part in enumerate(_outermost_callable_parts(model)):
            wrap_forward(part, partial(self._call_part, (len(self.models), number)))
        self.models.append(model)
        sharded.take_up_modules(self._settings.engine_options(self._dtypes.autocast))
        sync_metrics_over_data([self.models], sharded.syncs)
        self.loop.seeds = Seeds.of_first_rank(sharded.mesh)

    def _is_outermost_call(self) -> bool:
        return not self.sharded.lockstep.in_step and current_backward() == -1

    def _call_model(
        self, key: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_outermost_call():
            given = kwargs or (args[0] if len(args) == 1 else args)
            self.loop.before_call(given, may_be_the_batch=True)
        return self._call(key, forward, args, kwargs)

    def _call_part(
        self, key: Hashable, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_outermost_call():
            self.loop.before_call((args, kwargs), may_be_the_batch=False)
        return self._call(key, forward, args, kwargs)

    def _call(self, key: Hashable, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._is_outermost_call():
            return forward(*args, **kwargs)
        sharded = self.sharded
        self._require_settings_applied()
        if sharded.mesh.world.size > 1 and torch.is_grad_enabled() not in self._scanned_with:
            self._scanned_with.add(torch.is_grad_enabled())
            sync_metrics_over_data(all_metrics(), sharded.syncs)
        # In a cache of keys and values, each peer has its own heads.
        inputs = [x for x in (*args, *kwargs.values()) if "Cache" not in type(x).__name__]
        with sharded.call(inputs, key):
            return forward(*args, **kwargs)

    def _require_settings_applied(self) -> None:
        """At the first call, since a setting may be meant for a model that is set up later."""
        if self._unapplied:
            raise PlanError(
                f"{min(self._unapplied)} fits none of the models that were set up. Patterns take "
                "names as a model's named_modules() gives them, with * for any one part. "
                "True needs a ModuleList of blocks, and split_logits a layer that gives logits."
            )


def _outermost_callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Those with weights. A container such as a ModuleList stands for its items."""
    for child in module.children():
        if not is_callable(child):
            yield from _outermost_callable_parts(child)
        elif next(child.parameters(), None) is not None:
            yield child


def _for_model(settings: Settings, model: nn.Module) -> Settings:
    """Without the options and patterns that must be meant for another model."""
    paths = [path for path, _ in model.named_modules()]
    has_blocks = bool(stacked_layers(model))
    plan = {
        pattern: style for pattern, style in settings.tp_plan.items() if matching(pattern, paths)
    }
    recomputed = settings.activation_checkpointing
    if isinstance(recomputed, tuple):
        recomputed = tuple(pattern for pattern in recomputed if matching(pattern, paths))
    else:
        recomputed = has_blocks and recomputed
    return replace(
        settings,
        tp_plan=plan,
        activation_checkpointing=recomputed,
        compile=settings.compile and has_blocks,
        activation_offload=settings.activation_offload and has_blocks,
        skip_padding=settings.skip_padding and has_blocks,
        split_logits=settings.split_logits and bool(vocabulary_layers(model)[1] or plan),
    )


def _requested_options(settings: Settings) -> set[str]:
    requested = set()
    for name in _FOR_SOME_MODELS:
        value = getattr(settings, name)
        if value is True or value == "auto":
            requested.add(f"{name}={value!r}")
        elif value:
            requested.update(f'The {name} pattern "{pattern}"' for pattern in value)
    return requested
