"""The layouts and options that fit a device, all with one global batch."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from lightning_sharded.advisor.estimator import Choice, Estimate, Estimator
from lightning_sharded.advisor.trace import CannotTrace
from lightning_sharded.comm.layout import Layout, divisors
from lightning_sharded.runtime.options.settings import Settings

# Layouts whose traffic is this close count as equal, and the simpler one wins.
TIE = 0.02
# Above this multiple of the least arithmetic, ranks repeat each other's work. Recomputing all
# activations takes 4/3.
MOST_ARITHMETIC = 1.5


@dataclass
class Search:
    """Looks for other ways to run the job that `given` describes.

    Args:
        room: The bytes that a choice may take.
        may_accumulate: Whether the number of batches in an optimizer step may change.

    Attributes:
        smallest: Of all that was tried, what needs the least memory.
        untraced: The errors of the choices whose step could not be traced.
        wasteful: The ranked choices in which ranks repeat each other's work.
    """

    estimator: Estimator
    given: Estimate
    node_size: int
    room: int
    may_accumulate: bool

    def __post_init__(self) -> None:
        choice = self.given.choice
        self.global_batch = choice.samples * choice.accumulation * choice.layout.dp
        self.smallest = self.given
        self.untraced: list[str] = []
        self.wasteful: list[Estimate] = []

    def ranked(self) -> list[Estimate]:
        """Return each layout's best options that fit, with the least traffic first.

        A layout that splits little of the model sends little too, but it is slow. Those come last.
        """
        own = self.given.choice.layout
        layouts = list(self._layouts())
        usual = [x for x in layouts if x.cp in (1, own.cp) or x.cp * x.tp <= self.node_size]
        found = [estimate for layout in usual for estimate in self._best_at(layout)]
        if not found:  # Only then is it worth exchanging tokens between nodes.
            found = [e for layout in layouts if layout not in usual for e in self._best_at(layout)]
        found.sort(key=lambda estimate: (estimate.all_sent, estimate.memory.total))
        most_flops = MOST_ARITHMETIC * min((estimate.flops for estimate in found), default=0)
        self.wasteful = [estimate for estimate in found if estimate.flops > most_flops]
        return [estimate for estimate in found if estimate.flops <= most_flops] + self.wasteful

    def _layouts(self) -> Iterator[Layout]:
        own = self.given.choice.layout
        world = own.world_size
        for tp in sorted({*divisors(self.node_size), own.tp}):
            for cp in divisors(world // tp):
                dp = world // (tp * cp)
                if self._batch_sizes(dp):
                    yield Layout(dp, tp, cp=cp)

    def _batch_sizes(self, dp: int) -> list[int]:
        """The sizes of one rank's batch that make up the global batch, smallest first."""
        samples, left_over = divmod(self.global_batch, dp)
        sizes = [] if left_over else divisors(samples)
        if self.may_accumulate:
            return sizes
        return [size for size in sizes if size * self.given.choice.accumulation == samples]

    def _best_at(self, layout: Layout) -> list[Estimate]:
        """Recomputing costs time, so it gets a row only where it fits alone or sends less."""
        best: list[Estimate] = []
        recomputed = self.estimator.settings.activation_checkpointing or True
        for checkpointing in (False, recomputed):
            fitting: list[Estimate] = []
            for settings in self._options(layout, checkpointing):
                try:
                    fitting += self._fitting(layout, settings)
                except CannotTrace as error:
                    self.untraced.append(f"at {layout}, {error}")
                except ValueError:  # The strategy would refuse it.
                    continue
            if fitting:
                least = min(estimate.all_sent for estimate in fitting) * (1 + TIE)
                if not best or least < best[0].all_sent:
                    best.append(next(each for each in fitting if each.all_sent <= least))
        return best

    def _options(self, layout: Layout, checkpointing: bool | tuple[str, ...]) -> Iterator[Settings]:
        """The simplest come first."""
        own = self.estimator.settings
        plain = replace(own, activation_checkpointing=checkpointing, resident_bytes="auto")
        plain = replace(plain, sequence_parallel=False, split_logits=False)
        yield plain
        if layout.tp == 1:
            return
        splits_logits = self._can_split_logits(layout)
        if splits_logits:
            yield replace(plain, split_logits=True)
        if layout.cp == 1:
            yield replace(plain, split_logits=splits_logits, sequence_parallel=True)

    def _can_split_logits(self, layout: Layout) -> bool:
        settings = replace(Settings(), split_logits=True)
        try:
            self.estimator.estimate(Choice(layout, settings, self._batch_sizes(layout.dp)[0], 1))
        except ValueError:
            return False
        return True

    def _fitting(self, layout: Layout, settings: Settings) -> Iterator[Estimate]:
        """For each way to keep weights, the largest batch that fits: it sends the least."""
        nodes = layout.world_size // self.node_size
        replicas = {1, math.gcd(nodes, layout.dp), self.given.choice.layout.replicas}
        for count in sorted(count for count in replicas if layout.dp % count == 0):
            copies = replace(layout, replicas=count)
            for budget in self._budgets(copies):
                fits = self._growing(copies, replace(settings, resident_bytes=budget))
                if not (found := list(fits)):
                    break
                yield found[-1]

    def _growing(self, layout: Layout, settings: Settings) -> Iterator[Estimate]:
        for samples in self._batch_sizes(layout.dp):
            accumulation = self.global_batch // (layout.dp * samples)
            estimate = self.estimator.estimate(Choice(layout, settings, samples, accumulation))
            if estimate.memory.total < self.smallest.memory.total:
                self.smallest = estimate
            if estimate.memory.total > self.room:
                return
            yield estimate

    def _budgets(self, layout: Layout) -> Iterator[int | Literal["auto"]]:
        """Nothing resident, all weights, and all gradients too."""
        state = self.estimator.state(layout)
        yield "auto"
        if state.all_gathered:
            sizes = itertools.accumulate((state.all_gathered, state.all_wide_gradients))
            yield from map(_rounded_up, sizes)


def _rounded_up(nbytes: int) -> int:
    """To three digits."""
    unit = 10 ** max(len(str(nbytes)) - 3, 0)
    return int(math.ceil(nbytes / unit) * unit)
