"""What `plan` prints for a batch: the answer, the ranking, the arguments and the estimate."""

import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_sharded.advisor.estimator import TRACED_OPTIONS, Choice, Estimate
from lightning_sharded.advisor.hardware import Hardware
from lightning_sharded.advisor.search import Search
from lightning_sharded.cli.table import (
    BOLD,
    duration,
    paragraph,
    rounded,
    size,
    styled,
    table,
    wrapped,
)
from lightning_sharded.integrations.trainer.out_of_memory import as_flags
from lightning_sharded.runtime.options.quantities import parse_bytes

MOST_ROWS = 6


class Workload(NamedTuple):
    """What one optimizer step does on all ranks together, whatever the layout."""

    samples: int
    tokens: int  # in each sample; 1 if it has none
    seconds_at_peak: float  # that the model's own FLOPs would take

    @property
    def unit(self) -> str:
        """What the rate counts."""
        return "tokens/s" if self.tokens > 1 else "samples/s"

    def rate(self, estimate: Estimate) -> float:
        """Return the tokens a second."""
        return self.samples * self.tokens / estimate.time.total

    def utilization(self, estimate: Estimate) -> str:
        """Return the model FLOPs utilization, as a percentage."""
        return f"{self.seconds_at_peak / estimate.time.total:.0%}"


@dataclass
class Config:
    """What the arguments to paste depend on."""

    needed_first: list[str] | None  # arguments before the strategy's own; None with no config
    batch_size_key: str | None  # such as "data.batch_size", if the config has one
    batch_size: object  # its value there

    def batch_size_for(self, choice: Choice) -> int:
        """Return the value that the key needs, which may count all ranks' samples."""
        is_global = str(self.batch_size_key).endswith("global_batch_size")
        return choice.samples * (choice.layout.dp if is_global else 1)


def describe_given(given: Estimate, tokens: int, step: str, config: Config) -> Iterator[str]:
    """Yield the lines about the config as it is."""
    choice, memory = given.choice, given.memory
    dp, accumulation = choice.layout.dp, choice.accumulation
    yield paragraph(
        f"--batch {choice.samples}x{tokens} is one rank's batch at {choice.layout}. The global "
        f"batch is {choice.samples * dp * accumulation} samples: {choice.samples} x {dp} "
        f"data-parallel ranks x accumulate_grad_batches={accumulation}. Traced: {step}."
    )
    if config.batch_size_key and config.batch_size != config.batch_size_for(choice):
        yield paragraph(
            f"That is not the config's batch: it has {config.batch_size_key}={config.batch_size}, "
            f"and --batch means {config.batch_size_for(choice)}. All that follows is for --batch."
        )
    yield paragraph(
        f"As configured, a rank's peak is {size(memory.total)}: {size(memory.activations)} of "
        f"activations, {size(memory.state)} of parameters, gradients and optimizer state, and "
        f"{size(memory.working)} of gathered weights and other scratch. It sends "
        f"{size(given.all_sent)} in an optimizer step."
    )


def verdict(search: Search, workload: Workload) -> str:
    """Return a paragraph on whether the config as it is fits, and on its speed."""
    given, memory = search.given, search.estimator.hardware.device.memory
    usable = f"in {size(memory)}, of which {size(search.room)} count as usable."
    if given.memory.total > search.room:
        return paragraph(f"That does not fit {usable}")
    return paragraph(
        f"That fits {usable} A step takes about {duration(given.time.total)}, for "
        f"{rounded(workload.rate(given))} {workload.unit}."
    )


def advise(
    search: Search, ranked: list[Estimate], workload: Workload, job: str, config: Config
) -> Iterator[str]:
    """Yield the answer, the ranking, and how to run its first row. `job` says what was asked."""
    if not ranked:
        yield styled(wrapped(_nothing_fits(search)), BOLD)
        yield paragraph(job)
        return
    best = ranked[0]
    rate = workload.rate(best)
    answer = (
        f"Fastest by estimate: {best.choice.layout}, at about {rounded(rate)} {workload.unit} "
        f"({rounded(rate / best.choice.layout.world_size)} for each device)."
    )
    yield styled(wrapped(answer), BOLD)
    yield wrapped(job) + "\n"
    yield from table(_rows(ranked[:MOST_ROWS], workload, search.estimator.hardware))
    yield paragraph(
        "A layout is data x tensor parallel, and a batch is a rank's samples x accumulation. "
        "MFU is model FLOPs utilization. Waiting is the share of a step lost to communication."
    )
    yield from _how_to_run(best.choice, search.given.choice, config)


def _nothing_fits(search: Search) -> str:
    smallest = search.smallest
    choice, memory = smallest.choice, smallest.memory
    fixes = ["more ranks", "fewer tokens in a sample", "a lower precision"]
    if memory.state > memory.activations and not choice.settings.cpu_offload:
        fixes.append("cpu_offload=True")
    options = f" and {_options(choice)}" if _options(choice) else ""
    return (
        f"Nothing fits with a global batch of {search.global_batch}. The least is "
        f"{size(memory.total)}, at {choice.layout} with a batch of {choice.samples}{options}, and "
        f"a device has room for {size(search.room)}. "
        f"Of the least, {size(memory.state)} are parameters, gradients and optimizer state. Try "
        f"{', '.join(fixes[:-1])} or {fixes[-1]}."
    )


def _rows(ranked: Sequence[Estimate], workload: Workload, hardware: Hardware) -> list[list[str]]:
    titles = "step", workload.unit, "MFU", "headroom", "waiting", "between nodes"
    rows = [["", "layout", "batch", *titles, "options"]]
    for place, estimate in enumerate(ranked, start=1):
        choice, sent = estimate.choice, estimate.sent
        far = sum(sent[role] * hardware.share_between_nodes(choice.layout, role) for role in sent)
        rows.append(
            [
                f"{place}.",
                str(choice.layout),
                f"{choice.samples} x {choice.accumulation}",
                duration(estimate.time.total),
                rounded(workload.rate(estimate)),
                workload.utilization(estimate),
                size(int(float(f"{hardware.device.memory - estimate.memory.total:.3g}"))),
                f"{estimate.waiting_share:.0%}",
                size(int(float(f"{far:.3g}"))),
                _options(choice),
            ]
        )
    has_nodes = ranked[0].choice.layout.world_size > hardware.node_size
    return rows if has_nodes else [[*row[:-2], row[-1]] for row in rows]


def _options(choice: Choice) -> str:
    names = [name for name in TRACED_OPTIONS if getattr(choice.settings, name)]
    if isinstance(budget := choice.settings.resident_bytes, int):
        names.append(f"resident_bytes={_as_argument(budget)}")
    return ", ".join(names)


def _how_to_run(best: Choice, given: Choice, config: Config) -> Iterator[str]:
    strategy = strategy_arguments(best, given)
    flags = {f"trainer.strategy.{name}": value for name, value in strategy.items()}
    accumulation = ""
    if best.settings.global_batch_size is None:
        flags["trainer.accumulate_grad_batches"] = best.accumulation
        accumulation = f"accumulate_grad_batches={best.accumulation} and "
    key = config.batch_size_key
    if key is not None:
        flags[key] = config.batch_size_for(best)
    loader = f"a batch size of {best.samples} in each rank's DataLoader"
    if config.needed_first is None:
        yield paragraph(f"To run the first, use {accumulation}{loader}:") + "\n"
    else:
        condition = "" if key else f"set {loader}, and "
        yield paragraph(f"To run the first, {condition}add to `lightning-sharded fit`:") + "\n"
        words = [*config.needed_first, *as_flags(flags)]
        yield " \\\n".join(f"  {shlex.quote(word)}" for word in words)
        yield paragraph(f"Or in Python, with {accumulation}{loader}:") + "\n"
    keywords = ", ".join(f"{name}={_in_python(value)}" for name, value in strategy.items())
    yield f"  Sharded2DStrategy({keywords})"


def strategy_arguments(best: Choice, given: Choice) -> dict[str, Any]:
    """Return those that differ from their defaults, or must undo one of the config's."""

    def optional(choice: Choice) -> dict[str, tuple[Any, Any]]:
        layout, settings = choice.layout, choice.settings
        budget = settings.resident_bytes
        return {
            "context_parallel_size": (layout.cp, 1),
            "replicate_size": (layout.replicas, 1),
            "global_batch_size": (settings.global_batch_size, None),
            **{name: (getattr(settings, name), False) for name in TRACED_OPTIONS},
            "resident_bytes": (budget if budget == "auto" else _as_argument(budget), "auto"),
        }

    arguments: dict[str, Any] = {
        "data_parallel_size": best.layout.dp,
        "tensor_parallel_size": best.layout.tp,
    }
    before = optional(given)
    for name, (value, default) in optional(best).items():
        if value != default or before[name][0] != default:
            arguments[name] = list(value) if isinstance(value, tuple) else value
    if given.settings.activation_checkpointing == "auto":  # It recomputes nothing that fits.
        arguments["activation_checkpointing"] = "auto"
    if (limit := given.settings.memory_limit) is not None:
        is_exact = parse_bytes("memory_limit", _as_argument(limit)) == limit
        arguments["memory_limit"] = _as_argument(limit) if is_exact else limit
    return arguments


def _in_python(value: Any) -> str:
    return repr(value) if isinstance(value, bool) else json.dumps(value)


def _as_argument(nbytes: int) -> str:
    return size(nbytes).replace(" ", "")
