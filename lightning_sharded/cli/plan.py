"""`plan`: what a run would split, hold and send, from one process and with no weights."""

import argparse
import math
import sys
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_sharded.cli.train import with_demo_by_default
from lightning_sharded.comm.layout import Layout, divisors
from lightning_sharded.init.deferred import Draws
from lightning_sharded.init.from_pretrained import deferring_with_pretrained
from lightning_sharded.integrations.trainer.precision import dtypes_of
from lightning_sharded.integrations.trainer.strategy import Sharded2DStrategy
from lightning_sharded.integrations.trainer.upstream import optimizers_of
from lightning_sharded.parallel.context.planning import with_exchanges
from lightning_sharded.parallel.tensor.apply import planned_cuts
from lightning_sharded.parallel.tensor.plan import Plan, PlanError
from lightning_sharded.parallel.tensor.planning.offline import (
    CPU,
    prover_in_threads,
    resolve_offline,
)
from lightning_sharded.runtime.estimate import count_moments, estimate
from lightning_sharded.runtime.options.settings import Settings
from lightning_sharded.runtime.parallelize import initialize_model

LARGEST_WORLD = 2**20


class _WithoutHardware(LightningCLI):
    """Builds the model and the strategy of a config whose devices this machine may lack."""

    def before_instantiate_classes(self) -> None:
        trainer = self.config.trainer
        self.devices, self.nodes = trainer.devices, trainer.num_nodes
        trainer.accelerator, trainer.devices, trainer.num_nodes, trainer.logger = "cpu", 1, 1, False

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        strategy = self.config_init.trainer.strategy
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
    parser.add_argument("--world_size", "--world-size", type=int, help="default: the config's")
    parser.add_argument("--node_size", "--node-size", type=int, help="devices in one node")
    parser.add_argument("--out", type=Path, help="write the plan here, as a config for `fit`")
    options, rest = parser.parse_known_args(arguments)
    try:
        print("\n".join(_report(options, rest)))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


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
    dtypes = dtypes_of(cli.trainer.precision_plugin)
    initialize_model(model, CPU, dtypes, loaded=model.state_dict().keys())
    engine_options = settings.engine_options(dtypes.autocast)
    moments, assumption = _moments(cli)

    plan = _plan_at(model, settings, chosen)
    total = sum(parameter.numel() for parameter in model.parameters())
    yield f"{total:,} parameters on {world} ranks. The plan at {chosen} (data x tensor parallel):"
    yield textwrap.indent(str(plan), "  ")
    yield "\nEach rank's memory, and the weights and gradients that it sends in a step:\n"
    yield _row("layout", "parameters", "gradients", "optimizer", "total", "sent", "split")
    others = world // chosen.cp
    for tp in sorted({*divisors(math.gcd(node, others)), chosen.tp}):
        layout = Layout(others // tp, tp, cp=chosen.cp)
        if layout.dp % settings.replicate_size:
            continue
        layout = replace(layout, replicas=settings.replicate_size)
        try:
            own = plan if tp == chosen.tp else _plan_at(model, settings, layout)
        except PlanError as error:
            yield f"{layout.dp}x{tp} is refused: {error}"
            continue
        cuts, _ = planned_cuts(model, own)
        *memory, sent = estimate(model, cuts, layout, engine_options, moments)
        share = sum(parameter.numel() for parameter in cuts) / max(total, 1)
        mark = "* " if tp == chosen.tp else ""
        name = f"{mark}{layout.dp}x{tp}"
        yield _row(name, *map(_size, (*memory, sum(memory), sent)), f"{share:.0%}")
    yield (
        "\n* is the config's layout. Activations are not counted, in memory or in what is sent, "
        f"and nor are the two or three layers that are gathered at a time.{assumption}"
    )
    if chosen.cp > 1:
        yield f"Each layout has context_parallel_size={chosen.cp}, and shards weights over dp x cp."
    if options.out is not None:
        options.out.write_text(_as_config(plan, settings), encoding="utf-8")
        yield f"Wrote {options.out}. Pass it to `fit` as one more --config."


def _plan_at(model: nn.Module, settings: Settings, layout: Layout) -> Plan:
    plan = resolve_offline(model, settings.tp_plan, layout.tp)
    if layout.cp == 1:
        return plan
    prover = prover_in_threads(model, layout.cp * layout.tp)
    return with_exchanges(model, plan, settings.tp_plan, layout, CPU, prover)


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
    return model


def _moments(cli: LightningCLI) -> tuple[dict[nn.Parameter, int], str]:
    try:
        counts = [count_moments(optimizer) for optimizer in optimizers_of(cli.model)]
    except Exception as error:  # It may need the data, as for estimated_stepping_batches.
        adam = {parameter: 2 for parameter in cli.model.parameters() if parameter.requires_grad}
        return adam, f" The optimizer is taken to be Adam, since making it raised: {error}"
    return {parameter: count for each in counts for parameter, count in each.items()}, ""


def _as_config(plan: Plan, settings: Settings) -> str:
    styles = {pattern: style.value for pattern, style in settings.tp_plan.items()} | plan.styles
    arguments = {"tensor_parallel_size": plan.tensor_parallel_size, "tp_plan": styles}
    if settings.cp > 1:
        arguments["context_parallel_size"] = settings.cp
    is_twin = Trainer.__module__.startswith("pytorch_lightning")
    package = "lightning_sharded.pytorch_lightning" if is_twin else "lightning_sharded"
    strategy = {"class_path": f"{package}.Sharded2DStrategy", "init_args": arguments}
    return yaml.safe_dump({"trainer": {"strategy": strategy}}, sort_keys=False)


def _row(*cells: str) -> str:
    return "".join(cell.rjust(12) for cell in cells)


def _size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
