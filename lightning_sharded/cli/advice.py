"""What `plan` prints for `--batch` and `--memory`: the estimate, the ranking and the arguments."""

import json
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_sharded.advisor.estimator import Choice, Estimate
from lightning_sharded.advisor.search import Search
from lightning_sharded.advisor.traffic import between_nodes
from lightning_sharded.integrations.trainer.out_of_memory import as_flags

# Of a device's memory. The rest is for CUDA, NCCL, fragmentation and the estimate's own error.
USABLE_SHARE = 0.9
MOST_ROWS = 10
MEMORY_OPTIONS = ("activation_checkpointing", "sequence_parallel", "split_logits")


@dataclass
class Config:
    """What the arguments to paste depend on."""

    needed_first: list[str]  # arguments that come before the strategy's own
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


def advise(search: Search, ranked: list[Estimate], memory: int, config: Config) -> Iterator[str]:
    """Yield the lines that say what fits in a device with so many bytes, and how to run it."""
    verdict = "fits" if search.given.memory.total <= search.room else "does not fit"
    yield paragraph(
        f"That {verdict} in {size(memory)}, of which {size(search.room)} count as usable."
    )
    if search.untraced:
        yield paragraph(f"Some choices cannot be traced, and are left out: {search.untraced[0]}")
    if not ranked:
        yield _nothing_fits(search)
        return
    yield paragraph(
        f"These fit with the same global batch of {search.global_batch}, least traffic first. "
        "A batch of 2 x 4 is 2 samples on a rank, accumulated 4 times."
    )
    yield ""
    yield from _table(ranked[:MOST_ROWS], search.node_size)
    first_wasteful = len(ranked) - len(search.wasteful) + 1
    if search.wasteful and first_wasteful <= MOST_ROWS:
        yield paragraph(
            f"From row {first_wasteful} on, the ranks repeat much of each other's arithmetic, so "
            "those rows come last whatever they send."
        )
    if any(estimate.choice.settings.activation_checkpointing for estimate in ranked[:MOST_ROWS]):
        yield paragraph(
            "The order ignores that activation_checkpointing adds about a third to the arithmetic."
        )
    yield from _how_to_run(ranked[0].choice, search.given.choice, config)


def _nothing_fits(search: Search) -> str:
    smallest = search.smallest
    choice, memory = smallest.choice, smallest.memory
    fixes = ["more ranks", "fewer tokens in a sample", "a lower precision"]
    if memory.state > memory.activations and not choice.settings.cpu_offload:
        fixes.append("cpu_offload=True")
    options = f" and {_options(choice)}" if _options(choice) else ""
    return paragraph(
        f"Nothing fits with a global batch of {search.global_batch}. The least is "
        f"{size(memory.total)}, at {choice.layout} with a batch of {choice.samples}{options}. "
        f"Of that, {size(memory.state)} are parameters, gradients and optimizer state. Try "
        f"{', '.join(fixes[:-1])} or {fixes[-1]}."
    )


def _table(ranked: Sequence[Estimate], node_size: int) -> Iterator[str]:
    has_nodes = ranked[0].choice.layout.world_size > node_size
    rows = [["", "layout", "batch", "peak", "activations", "sent", "between nodes", "options"]]
    for place, estimate in enumerate(ranked, start=1):
        choice, memory = estimate.choice, estimate.memory
        far = between_nodes(estimate.sent, choice.layout, node_size)
        sizes = map(size, (memory.total, memory.activations, estimate.all_sent, round(far)))
        batch = f"{choice.samples} x {choice.accumulation}"
        rows.append([f"{place}.", str(choice.layout), batch, *sizes, _options(choice)])
    if not has_nodes:
        rows = [[*row[:-2], row[-1]] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _options(choice: Choice) -> str:
    names = [name for name in MEMORY_OPTIONS if getattr(choice.settings, name)]
    if isinstance(budget := choice.settings.resident_bytes, int):
        names.append(f"resident_bytes={_as_argument(budget)}")
    return ", ".join(names)


def _how_to_run(best: Choice, given: Choice, config: Config) -> Iterator[str]:
    strategy = _strategy_arguments(best, given)
    flags = {f"trainer.strategy.{name}": value for name, value in strategy.items()}
    accumulation = ""
    if best.settings.global_batch_size is None:
        flags["trainer.accumulate_grad_batches"] = best.accumulation
        accumulation = f"accumulate_grad_batches={best.accumulation} and "
    key = config.batch_size_key
    if key is not None:
        flags[key] = config.batch_size_for(best)
    words = [*config.needed_first, *as_flags(flags)]
    loader = f"a batch size of {best.samples} in each rank's DataLoader"
    condition = "" if key else f"set {loader}, and "
    yield f"\nTo run the first, {condition}add to `lightning-sharded fit`:\n"
    yield " \\\n".join(f"  {shlex.quote(word)}" for word in words)
    yield f"\nOr in Python, with {accumulation}{loader}:\n"
    keywords = ", ".join(f"{name}={_in_python(value)}" for name, value in strategy.items())
    yield f"  Sharded2DStrategy({keywords})"


def _strategy_arguments(best: Choice, given: Choice) -> dict[str, Any]:
    """Those that differ from their defaults, or must undo one of the config's."""

    def optional(choice: Choice) -> dict[str, tuple[Any, Any]]:
        layout, settings = choice.layout, choice.settings
        budget = settings.resident_bytes
        return {
            "context_parallel_size": (layout.cp, 1),
            "replicate_size": (layout.replicas, 1),
            "global_batch_size": (settings.global_batch_size, None),
            **{name: (getattr(settings, name), False) for name in MEMORY_OPTIONS},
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
    return arguments


def _in_python(value: Any) -> str:
    return repr(value) if isinstance(value, bool) else json.dumps(value)


def _as_argument(nbytes: int) -> str:
    return size(nbytes).replace(" ", "")


def paragraph(text: str) -> str:
    """Return the text in lines that fit a terminal, after an empty one."""
    return "\n" + textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)


def size(count: int) -> str:
    """Return a number of bytes in decimal units, such as "1.25 GB"."""
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
