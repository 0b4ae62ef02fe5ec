"""`plan`: what a run would split and hold, and which layout is fastest. It needs no GPU."""

import argparse
import contextlib
import gc
import itertools
import json
import logging
import math
import re
import sys
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningCLI
from tqdm import tqdm  # type: ignore[import-untyped]

from lightning_sharded.advisor.dry_run import Conditions, dry_run, each_layer_once
from lightning_sharded.advisor.estimator import Choice, Estimate, Estimator
from lightning_sharded.advisor.hardware import WITHOUT_BFLOAT16, Hardware
from lightning_sharded.advisor.plans import can_check_by_values
from lightning_sharded.advisor.search import Search
from lightning_sharded.advisor.state import count_moments, steps_all_at_once
from lightning_sharded.advisor.trace import CannotTrace
from lightning_sharded.cli.advice import (
    Config,
    Workload,
    advise,
    describe_given,
    strategy_arguments,
    verdict,
)
from lightning_sharded.cli.hub_model import HubModel, config_and_loader
from lightning_sharded.cli.steps import steps_of
from lightning_sharded.cli.table import paragraph, size
from lightning_sharded.cli.target import Target
from lightning_sharded.cli.train import NAMES_A_MODEL, with_demo_by_default
from lightning_sharded.comm.layout import Layout, divisors
from lightning_sharded.init.deferred import Draws
from lightning_sharded.init.from_pretrained import deferring_with_pretrained
from lightning_sharded.integrations.trainer.precision import dtypes_of
from lightning_sharded.integrations.trainer.strategy import Sharded2DStrategy
from lightning_sharded.integrations.trainer.upstream import optimizers_of
from lightning_sharded.parallel.tensor.apply import planned_cuts
from lightning_sharded.parallel.tensor.plan import Plan, PlanError
from lightning_sharded.parallel.tensor.planning.offline import CPU
from lightning_sharded.runtime.options.global_batch_size import accumulation_for
from lightning_sharded.runtime.options.quantities import parse_bytes
from lightning_sharded.runtime.options.settings import Settings
from lightning_sharded.runtime.parallelize import initialize_model
from lightning_sharded.runtime.work import ModelFlops, samples_and_tokens

LARGEST_WORLD = 2**20
MOST_TOKENS = 2**28  # in one rank's batch
SMALLEST_MEMORY = 10**4  # Any less is a number of gigabytes with no unit.
USUAL_TOKENS = 4096
UNCOUNTED = ("compile", "cpu_offload", "activation_offload", "skip_padding")
# Of a device's memory. The rest is for CUDA, NCCL, fragmentation and the estimate's own error.
USABLE_SHARE = 0.9


class _WithoutHardware(LightningCLI):
    """Builds the model and the strategy of a config whose devices this machine may lack."""

    def before_instantiate_classes(self) -> None:
        trainer = self.config.trainer
        self.devices, self.nodes = trainer.devices, trainer.num_nodes
        self.precision = trainer.precision or "32-true"  # On the CPU, Lightning may take another.
        self.on_gpu = trainer.accelerator != "cpu"
        trainer.accelerator, trainer.devices, trainer.num_nodes, trainer.logger = "cpu", 1, 1, False

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        strategy = self.config_init.trainer.strategy
        self.names_strategy = isinstance(strategy, str)
        if isinstance(strategy, str):
            strategy = Sharded2DStrategy(engine="zero3" if strategy.endswith("zero3") else "fsdp2")
        if not isinstance(strategy, Sharded2DStrategy):
            raise ValueError(f"The config's strategy is {type(strategy).__name__}, not sharded2d.")
        self.settings = strategy.settings
        with warnings.catch_warnings(action="ignore"):
            return super().instantiate_trainer(strategy="auto", plugins=None, **kwargs)


def run(arguments: list[str]) -> None:
    """Run `plan` with the rest of the command line."""
    gc.freeze()  # Each copy of the model would make the collector go through all of torch.
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # Lightning would announce a Trainer that never runs.
    try:
        options, rest = parse(arguments)
        with _progress() as bar:
            lines = list(Job(options, rest, bar).report())
        sys.stdout.write("\n".join(lines) + "\n")  # At once, for a reader such as `head`.
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
    finally:
        logging.disable(disabled)
        gc.unfreeze()


def _progress() -> Any:
    """It shows in a terminal alone, and is gone before the answer comes."""
    shape = "{desc} {bar:20} {elapsed}"
    return tqdm(desc="Building the model", total=1, bar_format=shape, leave=False, disable=None)


def parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return the options of `plan`, and the arguments that are for LightningCLI."""
    parser = argparse.ArgumentParser(
        "lightning-sharded plan",
        usage="%(prog)s [MODEL] [--gpus 8xH100] [options]",
        description="MODEL is a Hugging Face name or folder, of which only the config is read. "
        "Other options, such as --config X.yaml in its place, are those of `fit`.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--gpus", metavar="NxKIND", help="all GPUs, such as 64xH100: rank the layouts by speed"
    )
    parser.add_argument(
        "--speeds", type=Path, metavar="FILE", help="what `check --out FILE` has measured"
    )
    parser.add_argument(
        "--world_size", "--world-size", type=int, help="the number of ranks (default: the config's)"
    )
    parser.add_argument(
        "--node_size",
        "--node-size",
        type=int,
        help="devices in one node (default: the config's, or up to 8 with --world_size)",
    )
    parser.add_argument("--out", type=Path, help="write the plan here, as a config for `fit`")
    parser.add_argument(
        "--batch",
        metavar="BxT",
        help="one rank's batch at the config's layout, as samples x tokens: count activations",
    )
    parser.add_argument(
        "--memory", metavar="SIZE", help="one device's, such as 80GB: rank what fits the --batch"
    )
    options, rest = parser.parse_known_args(arguments)
    options.batch = _batch_of(options)
    options.target = Target.parsed(options.gpus, options.speeds, _memory_of(options))
    # Any other bare word is the value of one of LightningCLI's flags.
    places = [
        place
        for place, (before, word) in enumerate(itertools.pairwise(["", *rest]))
        if not word.startswith("-") and (not before.startswith("-") or "=" in before)
    ]
    options.name = rest.pop(places[0]) if places else None
    if options.name is not None:
        rest = [*_arguments_for_name(options, rest), *rest]
    return options, rest


def _arguments_for_name(options: argparse.Namespace, rest: list[str]) -> list[str]:
    if any(argument.partition("=")[0] in NAMES_A_MODEL for argument in rest):
        raise ValueError(f"{options.name} and --config or --model both name a model. Give one.")
    if not (options.target.is_named or options.world_size):
        raise ValueError(f"Say which GPUs to plan {options.name} for, such as --gpus 8xH100.")
    config_and_loader(options.name)  # LightningCLI would bury its error in one of its own.
    precision = "16-mixed" if options.target.gpu in WITHOUT_BFLOAT16 else "bf16-mixed"
    model = {"class_path": f"{HubModel.__module__}.HubModel", "init_args": {"name": options.name}}
    return [
        f"--model={json.dumps(model)}",
        f"--trainer.precision={precision}",
        f"--trainer.strategy={_class_path()}",
    ]


def _batch_of(options: argparse.Namespace) -> tuple[int, int] | None:
    if options.batch is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,9})\s*[xX*\u00d7]\s*(\d{1,9})\s*", options.batch)
    if match is None or not 1 <= int(match[1]) * int(match[2]) <= MOST_TOKENS:
        raise ValueError(
            f"--batch={options.batch!r} is not the shape of a batch. Give one rank's samples and "
            f"the tokens in each, such as 4x2048: from 1 to {MOST_TOKENS:,} tokens in all. For 32 "
            "samples with no tokens, such as images, give 32x1."
        )
    return int(match[1]), int(match[2])


def _memory_of(options: argparse.Namespace) -> int | None:
    if options.memory is None:
        return None
    if options.batch is None and options.gpus is None and options.speeds is None:
        raise ValueError("--memory needs --batch, such as --batch 4x2048, to count activations.")
    with contextlib.suppress(ValueError):
        spelled_out = re.sub(r"(?i)(?<=[kmgt])$", "B", options.memory.strip())  # as in SLURM's 80G
        if (nbytes := parse_bytes("--memory", spelled_out)) >= SMALLEST_MEMORY:
            return nbytes
    raise ValueError(
        f"--memory={options.memory!r} is not a device's memory. Give it with a unit, such as 80GB "
        "or 80GiB."
    )


class Job:
    """The model and the cluster of a command line, and the reports on them.

    Args:
        bar: A tqdm bar, which follows the work.
    """

    def __init__(self, options: argparse.Namespace, arguments: list[str], bar: Any) -> None:
        self._options, self._target, self._bar = options, options.target, bar
        with deferring_with_pretrained(Draws.NONE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            cli = self._cli = _WithoutHardware(
                args=with_demo_by_default(arguments),
                run=False,
                seed_everything_default=0,
                save_config_callback=None,
                trainer_defaults={"strategy": "sharded2d"},
            )
            world, node = _sizes(options, cli)
            _configure(cli)
        hardware, settings = self._target.hardware(node), cli.settings
        if self._target.is_named:
            cli.on_gpu = not hardware.is_cpu
        is_for_each_gpu = options.name is not None or (self._target.is_named and not options.batch)
        if is_for_each_gpu and settings.dp == settings.tp == "auto":
            settings = replace(settings, tp=1)
        self._layout = settings.layout(world, node)
        self.estimator, self._assumption = _estimator_for(cli, hardware)
        self._parameters = sum(parameter.numel() for parameter in cli.model.parameters())
        self._batch = options.batch
        if self._batch is None and self._target.is_named:
            self._batch = 1, _usual_tokens(cli.model)

    def report(self) -> Iterator[str]:
        """Yield the lines to print, with the answer first."""
        if self._target.is_named:
            yield from self._ranking()
            return
        estimator, layout = self.estimator, self._layout
        plan = estimator.plan(layout, by_values=True)
        state = list(_report_on_state(estimator, layout, plan, self._assumption))
        if self._target.memory is not None:
            yield from (*self._ranking(), "", *state)
        elif self._batch is not None:
            yield from (*state, *self._as_configured(self.search().given))
            yield "\nTo rank the layouts by speed, add the devices: --gpus 8xH100."
        else:
            yield from state
            yield "To count activations and rank the layouts, add --batch 4x2048 --gpus 8xH100."
        yield from self._write(plan, {})

    def search(self) -> Search:
        """Trace the config as it is, and return the search for other ways to run it."""
        cli, (samples, tokens) = self._cli, self._batch
        self._bar.set_description_str("Tracing a step")
        try:
            self._step = self.estimator.choose_step(steps_of(cli.model, tokens), samples)
        except CannotTrace as error:
            raise ValueError(
                f"Activations cannot be counted, since the step of {self._name} cannot "
                f"be traced on a batch of {samples}x{tokens}. It was tried as:\n"
                f"{textwrap.indent(str(error), '  ')}\nFor other inputs than token ids, give the "
                "module a forward and an example_input_array."
            ) from None
        accumulation = cli.trainer.accumulate_grad_batches
        if (fixed := cli.settings.global_batch_size) is not None:
            accumulation = accumulation_for(fixed, samples, self._layout.dp, accumulation)
        given = self.estimator.estimate(Choice(self._layout, cli.settings, samples, accumulation))
        return Search(self.estimator, given, cli.model.automatic_optimization)

    @property
    def _name(self) -> str:
        return str(self._options.name or type(self._cli.model).__name__)

    def _config(self) -> Config:
        if self._options.name is not None:
            return Config(None, None, None)
        world, node = self._layout.world_size, self.estimator.hardware.node_size
        return Config(_arguments_before_advice(self._cli, world, node), *_batch_size_of(self._cli))

    def _ranking(self) -> Iterator[str]:
        search, hardware, world = self.search(), self.estimator.hardware, self._layout.world_size
        ranked = search.ranked(self._followed(search.layouts()))
        workload, nodes = self._workload(search.global_batch), world // hardware.node_size
        job = (
            f"{self._name} ({self._parameters:,} parameters, {self._cli.precision}) on "
            f"{world} x {hardware.device.name} in {nodes} node{'s' * (nodes > 1)}, with a global "
            f"batch of {workload.samples:,}"
        )
        job += f" x {workload.tokens:,} tokens." if workload.tokens > 1 else " samples."
        if self._options.batch is None:
            job += " --batch sets another."
        yield from advise(search, ranked, workload, job, self._config())
        yield paragraph(self._target.describe(hardware, world) + self._assumption)
        if ignored := [name for name in UNCOUNTED if getattr(self._cli.settings, name, False)]:
            yield paragraph(f"The times leave out the effect of {' and '.join(ignored)}.")
        if search.untraced:
            yield paragraph(
                f"Some choices cannot be traced, and are left out: {search.untraced[0]}"
            )
        yield from self._as_configured(search.given)
        yield verdict(search, workload)
        if ranked and self._target.is_named:
            best = ranked[0].choice
            arguments = strategy_arguments(best, search.given.choice)
            yield from self._write(self.estimator.plan(best.layout), arguments)

    def _followed(self, layouts: list[Layout]) -> Iterator[Layout]:
        self._bar.total = len(layouts)
        for layout in layouts:
            self._bar.set_description_str(f"Trying {layout}".ljust(28))
            yield layout
            self._bar.update()

    def _workload(self, samples: int) -> Workload:
        """The FLOPs of a model of tokens are counted as `ShardedThroughputMonitor` counts them."""
        estimator, tokens = self.estimator, self._batch[1]
        flops, device = estimator.flops_of_sample, estimator.hardware.device
        if tokens > 1:
            flops = tokens * ModelFlops(estimator.model).per_token(tokens)
        dtype = estimator.autocast or next(estimator.model.parameters()).dtype
        is_half = dtype in (torch.bfloat16, torch.float16)
        peak = (device.half_flops if is_half else device.full_flops) / device.share_of_peak
        return Workload(samples, tokens, samples * flops / (peak * self._layout.world_size))

    def _as_configured(self, given: Estimate) -> Iterator[str]:
        yield from describe_given(given, self._batch[1], self._step, self._config())
        if self.estimator.has_read_values:
            yield paragraph(
                "The step reads values that it computes, and got zeros. If its shapes or branches "
                "depend on those, a real step may need more."
            )

    def _write(self, plan: Plan, arguments: dict[str, Any]) -> Iterator[str]:
        if (out := self._options.out) is not None:
            out.write_text(_as_config(plan, self._cli.settings, arguments), encoding="utf-8")
            yield f"\nWrote {out}. Pass it to `fit` as one more --config."


def _usual_tokens(model: LightningModule) -> int:
    if isinstance(model, HubModel):
        return min(USUAL_TOKENS, model.longest or USUAL_TOKENS)
    example = samples_and_tokens(model.example_input_array)
    return 1 if example is not None and example[1] == 1 else USUAL_TOKENS


def _report_on_state(
    estimator: Estimator, chosen: Layout, plan: Plan, assumption: str
) -> Iterator[str]:
    model, world, node = estimator.model, chosen.world_size, estimator.hardware.node_size
    total = sum(parameter.numel() for parameter in model.parameters())
    yield f"{total:,} parameters on {world} ranks. The plan at {chosen} (data x tensor parallel):"
    yield textwrap.indent(str(plan), "  ")
    if plan.blocks and not can_check_by_values(model, chosen):
        yield "Blocks this large are checked by their shapes here, and by their values in the run."
    yield "\nEach rank's memory, and the weights and gradients that it sends in a step:\n"
    yield from _table_of_state(estimator, chosen, node)
    yield paragraph(
        "* is the config's layout. Activations are not counted in this table, in memory or in what "
        f"is sent, and nor are the two or three layers that are gathered at a time.{assumption}"
    )
    if chosen.cp > 1:
        yield f"Each layout has context_parallel_size={chosen.cp}, and shards weights over dp x cp."


def _table_of_state(estimator: Estimator, chosen: Layout, node: int) -> Iterator[str]:
    yield _row("layout", "parameters", "gradients", "optimizer", "total", "sent", "split")
    total = sum(parameter.numel() for parameter in estimator.model.parameters())
    others = chosen.world_size // chosen.cp
    for tp in sorted({*divisors(math.gcd(node, others)), chosen.tp}):
        layout = replace(chosen, dp=others // tp, tp=tp)
        if layout.dp % layout.replicas:
            continue
        try:
            cuts, _ = planned_cuts(estimator.model, estimator.plan(layout, by_values=True))
        except PlanError as error:
            yield f"{layout.dp}x{tp} is refused: {error}"
            continue
        state = estimator.state(layout)
        memory = state.parameters, state.gradients, state.optimizer
        conditions = Conditions(estimator.hardware, estimator.settings.resident_bytes)
        outcome = dry_run(state, each_layer_once(state), conditions)
        sent = round(sum(outcome.sent.values()))
        share = sum(parameter.numel() for parameter in cuts) / max(total, 1)
        mark = "* " if tp == chosen.tp else ""
        name = f"{mark}{layout.dp}x{tp}"
        yield _row(name, *map(size, (*memory, sum(memory), sent)), f"{share:.0%}")


def _arguments_before_advice(cli: _WithoutHardware, world: int, node: int) -> list[str]:
    """What `fit` needs to get the planned ranks, and a strategy that takes arguments."""
    arguments = []
    if (str(cli.devices), cli.nodes) != (str(node), world // node):
        if not (isinstance(cli.devices, list) and len(cli.devices) == node):
            arguments.append(f"--trainer.devices={node}")
        arguments.append(f"--trainer.num_nodes={world // node}")
    if cli.names_strategy:
        arguments.append(f"--trainer.strategy={_class_path()}")
        if cli.settings.engine != Settings.engine:
            arguments.append(f"--trainer.strategy.engine={cli.settings.engine}")
    return arguments


def _batch_size_of(cli: LightningCLI) -> tuple[str | None, object]:
    """The config's key for it and its value, if it has one of the usual names."""
    for owner, name in itertools.product(("data", "model"), ("global_batch_size", "batch_size")):
        if f"{owner}.init_args.{name}" in cli.config:
            return f"{owner}.{name}", cli.config[f"{owner}.init_args.{name}"]
    return None, None


def _sizes(options: argparse.Namespace, cli: _WithoutHardware) -> tuple[int, int]:
    devices = len(cli.devices) if isinstance(cli.devices, list) else str(cli.devices)
    per_node = int(devices) if str(devices).isdigit() else None
    world, speeds = options.target.count or options.world_size, options.target.speeds
    if options.world_size not in (None, world):
        raise ValueError(f"--gpus gives {world} ranks, and --world_size another number. Give one.")
    if speeds is not None:
        per_node, nodes = speeds.node_size, speeds.nodes
    else:
        nodes = cli.nodes
    most = 8 if speeds is None else speeds.node_size
    is_given = world is not None
    if world is None and per_node is not None:
        world = per_node * nodes
    if world is None or not 1 <= world <= LARGEST_WORLD:
        raise ValueError(f"Give --world_size, the number of ranks, from 1 to {LARGEST_WORLD}.")
    usual = max(d for d in divisors(world) if d <= most) if is_given else per_node
    node = usual if options.node_size is None else options.node_size
    if node not in divisors(world):
        raise ValueError(f"--node_size={node} does not divide the {world} ranks.")
    return world, node


def _configure(cli: LightningCLI) -> None:
    model: LightningModule = cli.model
    model.trainer = cli.trainer
    cli.trainer.strategy.connect(model)
    model.configure_model()
    for value in vars(model).values():
        # The model is copied many times, and a tokenizer would take longer than all the rest.
        if hasattr(value, "convert_ids_to_tokens"):
            vars(value)["__deepcopy__"] = partial(lambda same, memo: same, value)


def _estimator_for(cli: _WithoutHardware, hardware: Hardware) -> tuple[Estimator, str]:
    """With a sentence on what it had to assume, if anything."""
    model, dtypes = cli.model, dtypes_of(cli.trainer.precision_plugin)
    initialize_model(model, CPU, dtypes, loaded=model.state_dict().keys())
    at_once, assumption = cli.on_gpu, ""
    try:
        optimizers = optimizers_of(model)
        moments = {p: count for each in optimizers for p, count in count_moments(each).items()}
        at_once = any(steps_all_at_once(each, cli.on_gpu) for each in optimizers)
    except Exception as error:  # It may need the data, as for estimated_stepping_batches.
        moments = {parameter: 2 for parameter in model.parameters() if parameter.requires_grad}
        assumption = f" The optimizer is taken to be Adam, since making it raised: {error}"
    room = round(USABLE_SHARE * hardware.device.memory)
    room = min(room, cli.settings.memory_limit or room)
    conditions = dtypes.autocast, moments, cli.on_gpu, at_once, hardware, room
    return Estimator(model, cli.settings, *conditions), assumption


def _as_config(plan: Plan, settings: Settings, advised: dict[str, Any]) -> str:
    styles = {pattern: style.value for pattern, style in settings.tp_plan.items()} | plan.styles
    arguments = {"tensor_parallel_size": plan.tensor_parallel_size, "tp_plan": styles}
    if settings.cp > 1:
        arguments["context_parallel_size"] = settings.cp
    if settings.global_batch_size is not None:
        arguments["global_batch_size"] = settings.global_batch_size
    strategy = {"class_path": _class_path(), "init_args": arguments | advised}
    return yaml.safe_dump({"trainer": {"strategy": strategy}}, sort_keys=False)


def _class_path() -> str:
    is_twin = Trainer.__module__.startswith("pytorch_lightning")
    package = "lightning_sharded.pytorch_lightning" if is_twin else "lightning_sharded"
    return f"{package}.Sharded2DStrategy"


def _row(*cells: str) -> str:
    return "".join(cell.rjust(12) for cell in cells)
