"""`plan`: what a run would split, hold and send, and what fits. It needs no weights or GPU."""

import argparse
import contextlib
import gc
import itertools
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

import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningCLI

from lightning_sharded.advisor.dry_run import Conditions, dry_run, each_layer_once
from lightning_sharded.advisor.estimator import Choice, Estimator
from lightning_sharded.advisor.plans import can_check_by_values
from lightning_sharded.advisor.search import Search
from lightning_sharded.advisor.state import count_moments, steps_all_at_once
from lightning_sharded.advisor.trace import CannotTrace
from lightning_sharded.advisor.traffic import bytes_sent
from lightning_sharded.cli.advice import (
    USABLE_SHARE,
    Config,
    advise,
    describe_given,
    paragraph,
    size,
)
from lightning_sharded.cli.steps import steps_of
from lightning_sharded.cli.train import with_demo_by_default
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

LARGEST_WORLD = 2**20
MOST_TOKENS = 2**28  # in one rank's batch
SMALLEST_MEMORY = 10**4  # Any less is a number of gigabytes with no unit.


class _WithoutHardware(LightningCLI):
    """Builds the model and the strategy of a config whose devices this machine may lack."""

    def before_instantiate_classes(self) -> None:
        trainer = self.config.trainer
        self.devices, self.nodes = trainer.devices, trainer.num_nodes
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
    parser = argparse.ArgumentParser(
        "lightning-sharded plan",
        description="Other options, such as --config X.yaml, are those of `fit`.",
        allow_abbrev=False,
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
    gc.freeze()  # Each copy of the model would make the collector go through all of torch.
    try:
        options.batch, options.memory = _batch_of(options), _memory_of(options)
        for line in _report(options, rest):
            print(line, flush=True)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    finally:
        gc.unfreeze()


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
    if options.batch is None:
        raise ValueError("--memory needs --batch, such as --batch 4x2048, to count activations.")
    with contextlib.suppress(ValueError):
        spelled_out = re.sub(r"(?i)(?<=[kmgt])$", "B", options.memory.strip())  # as in SLURM's 80G
        if (nbytes := parse_bytes("--memory", spelled_out)) >= SMALLEST_MEMORY:
            return nbytes
    raise ValueError(
        f"--memory={options.memory!r} is not a device's memory. Give it with a unit, such as 80GB "
        "or 80GiB."
    )


def _report(options: argparse.Namespace, arguments: list[str]) -> Iterator[str]:
    with deferring_with_pretrained(Draws.NONE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "LightningCLI's args parameter")
        cli = _WithoutHardware(
            args=with_demo_by_default(arguments),
            run=False,
            save_config_callback=None,
            trainer_defaults={"strategy": "sharded2d"},
        )
        world, node = _sizes(options, cli)
        model, settings = _configured(cli), cli.settings
    chosen = settings.layout(world, node)
    estimator, assumption = _estimator_for(cli)

    plan = estimator.plan(chosen, by_values=True)
    total = sum(parameter.numel() for parameter in model.parameters())
    yield f"{total:,} parameters on {world} ranks. The plan at {chosen} (data x tensor parallel):"
    yield textwrap.indent(str(plan), "  ")
    if plan.blocks and not can_check_by_values(model, chosen):
        yield "Blocks this large are checked by their shapes here, and by their values in the run."
    yield "\nEach rank's memory, and the weights and gradients that it sends in a step:\n"
    yield from _table_of_state(estimator, chosen, node)
    where = "" if options.batch is None else " in this table"
    yield (
        f"\n* is the config's layout. Activations are not counted{where}, in memory or in what is "
        f"sent, and nor are the two or three layers that are gathered at a time.{assumption}"
    )
    if chosen.cp > 1:
        yield f"Each layout has context_parallel_size={chosen.cp}, and shards weights over dp x cp."
    if options.out is not None:
        options.out.write_text(_as_config(plan, settings), encoding="utf-8")
        yield f"Wrote {options.out}. Pass it to `fit` as one more --config."
    if options.batch is None:
        yield "To count activations and see what fits, add --batch 4x2048 --memory 80GB."
    else:
        yield from _report_on_batch(options, cli, estimator, chosen, node)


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
        conditions = Conditions(estimator.settings.resident_bytes)
        outcome = dry_run(state, each_layer_once(state), conditions)
        sent = round(sum(bytes_sent(state, outcome).values()))
        share = sum(parameter.numel() for parameter in cuts) / max(total, 1)
        mark = "* " if tp == chosen.tp else ""
        name = f"{mark}{layout.dp}x{tp}"
        yield _row(name, *map(size, (*memory, sum(memory), sent)), f"{share:.0%}")


def _report_on_batch(
    options: argparse.Namespace,
    cli: _WithoutHardware,
    estimator: Estimator,
    chosen: Layout,
    node: int,
) -> Iterator[str]:
    samples, tokens = options.batch
    try:
        step = estimator.choose_step(steps_of(cli.model, tokens), samples)
    except CannotTrace as error:
        raise ValueError(
            f"Activations cannot be counted, since the step of {type(cli.model).__name__} cannot "
            f"be traced on a batch of {samples}x{tokens}. It was tried as:\n"
            f"{textwrap.indent(str(error), '  ')}\nFor other inputs than token ids, give the "
            "module a forward and an example_input_array."
        ) from None
    accumulation = cli.trainer.accumulate_grad_batches
    if (fixed := cli.settings.global_batch_size) is not None:
        accumulation = accumulation_for(fixed, samples, chosen.dp, accumulation)
    given = estimator.estimate(Choice(chosen, cli.settings, samples, accumulation))
    config = Config(_arguments_before_advice(cli, chosen.world_size, node), *_batch_size_of(cli))
    yield from describe_given(given, tokens, step, config)
    if estimator.has_read_values:
        yield paragraph(
            "The step reads values that it computes, and got zeros. If its shapes or branches "
            "depend on those, a real step may need more."
        )
    if options.memory is None:
        yield "\nTo rank the layouts and options that fit, add a device's memory: --memory 80GB."
        return
    room = round(USABLE_SHARE * options.memory)
    search = Search(estimator, given, node, room, cli.model.automatic_optimization)
    yield from advise(search, search.ranked(), options.memory, config)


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
    world = options.world_size
    if world is None and per_node is not None:
        world = per_node * cli.nodes
    if world is None or not 1 <= world <= LARGEST_WORLD:
        raise ValueError(f"Give --world_size, the number of ranks, from 1 to {LARGEST_WORLD}.")
    usual = per_node if options.world_size is None else max(d for d in divisors(world) if d <= 8)
    node = usual if options.node_size is None else options.node_size
    if node not in divisors(world):
        raise ValueError(f"--node_size={node} does not divide the {world} ranks.")
    return world, node


def _configured(cli: LightningCLI) -> LightningModule:
    model: LightningModule = cli.model
    model.trainer = cli.trainer
    cli.trainer.strategy.connect(model)
    model.configure_model()
    for value in vars(model).values():
        # The model is copied many times, and a tokenizer would take longer than all the rest.
        if hasattr(value, "convert_ids_to_tokens"):
            vars(value)["__deepcopy__"] = partial(lambda same, memo: same, value)
    return model


def _estimator_for(cli: _WithoutHardware) -> tuple[Estimator, str]:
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
    return Estimator(model, cli.settings, dtypes.autocast, moments, cli.on_gpu, at_once), assumption


def _as_config(plan: Plan, settings: Settings) -> str:
    styles = {pattern: style.value for pattern, style in settings.tp_plan.items()} | plan.styles
    arguments = {"tensor_parallel_size": plan.tensor_parallel_size, "tp_plan": styles}
    if settings.cp > 1:
        arguments["context_parallel_size"] = settings.cp
    if settings.global_batch_size is not None:
        arguments["global_batch_size"] = settings.global_batch_size
    strategy = {"class_path": _class_path(), "init_args": arguments}
    return yaml.safe_dump({"trainer": {"strategy": strategy}}, sort_keys=False)


def _class_path() -> str:
    is_twin = Trainer.__module__.startswith("pytorch_lightning")
    package = "lightning_sharded.pytorch_lightning" if is_twin else "lightning_sharded"
    return f"{package}.Sharded2DStrategy"


def _row(*cells: str) -> str:
    return "".join(cell.rjust(12) for cell in cells)
