"""The layouts and options that fit a device, all with one global batch, and the fastest first."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from lightning_sharded.advisor.estimator import Choice, Estimate, Estimator
from lightning_sharded.advisor.trace import CannotTrace
from lightning_sharded.comm.layout import Layout, divisors
from lightning_sharded.runtime.options.settings import Recomputed, Settings

# Options whose times are this close count as equal, and the simpler ones win.
TIE = 0.02
# Recomputing adds about a quarter to a step. So it can only win where more than this is waiting.
LEAST_WAIT_TO_RECOMPUTE = 0.15
LEAST_WAIT_TO_SPAN_NODES = 0.08
MOST_GROWTH = 3  # Peers span more nodes only for as long as that has helped.


@dataclass
class Search:
    """Looks for other ways to run the job that `given` describes.

    Args:
        may_accumulate: Whether the number of batches in an optimizer step may change.

    Attributes:
        smallest: Of all that was tried, what needs the least memory.
        untraced: The errors of the choices whose step could not be traced.
    """

    estimator: Estimator
    given: Estimate
    may_accumulate: bool

    def __post_init__(self) -> None:
        choice = self.given.choice
        self.global_batch = choice.samples * choice.accumulation * choice.layout.dp
        self.room, self.node_size = self.estimator.room, self.estimator.hardware.node_size
        self.smallest = self.given
        self.untraced: list[str] = []

    def layouts(self) -> list[Layout]:
        """Return those that can have the global batch. Those whose peers span nodes come last."""
        own, layouts = self.given.choice.layout, []
        for tp in divisors(own.world_size):
            for cp in divisors(own.world_size // tp):
                dp = own.world_size // (tp * cp)
                if self._batch_sizes(dp):
                    layouts.append(Layout(dp, tp, cp=cp))
        return sorted(layouts, key=self._reach)

    def ranked(self, layouts: Iterable[Layout]) -> list[Estimate]:
        """Return the best options that fit for each of `layouts()`, with the fastest first."""
        found: list[Estimate] = []
        for layout in layouts:
            if self._may_win(layout, found) and (best := self._best_at(layout)):
                found = sorted([*found, best], key=lambda estimate: estimate.time.total)
        if found and found[0].choice.settings.split_logits:  # It may gain nothing.
            settings = replace(found[0].choice.settings, split_logits=False)
            with contextlib.suppress(ValueError):
                if plain := self._if_it_fits(found[0].choice._replace(settings=settings)):
                    found[0] = _fastest([plain, found[0]])
        return sorted(found, key=lambda estimate: estimate.time.total)

    def _reach(self, layout: Layout) -> int:
        """How many consecutive ranks exchange activations, but no fewer than a node has."""
        return max(layout.cp * layout.tp, self.node_size)

    def _may_win(self, layout: Layout, found: list[Estimate]) -> bool:
        """Sending activations between nodes may spare weights their trip, or recomputation."""
        own = self.given.choice.layout
        if not found or (layout.tp, layout.cp) == (own.tp, own.cp):
            return True
        if self._reach(layout) == self.node_size:
            return self._splits_something(layout)
        best = found[0]
        if self._reach(layout) > MOST_GROWTH * self._reach(best.choice.layout):
            return False
        recomputes = bool(best.choice.settings.activation_checkpointing)
        may_gain = best.waiting_share > LEAST_WAIT_TO_SPAN_NODES or (recomputes and layout.tp == 1)
        return may_gain and self._splits_something(layout)

    def _splits_something(self, layout: Layout) -> bool:
        """Otherwise the peers only repeat each other's work."""
        try:
            return bool(self.estimator.plan(layout).blocks)
        except ValueError:
            return False

    def _batch_sizes(self, dp: int) -> list[int]:
        """The sizes of one rank's batch that make up the global batch, smallest first."""
        samples, left_over = divmod(self.global_batch, dp)
        sizes = [] if left_over else divisors(samples)
        if self.may_accumulate:
            return sizes
        return [size for size in sizes if size * self.given.choice.accumulation == samples]

    def _best_at(self, layout: Layout) -> Estimate | None:
        fitting: list[Estimate] = []
        for checkpointing in (False, self.estimator.settings.activation_checkpointing or True):
            if fitting and _fastest(fitting).waiting_share < LEAST_WAIT_TO_RECOMPUTE:
                break
            for settings in self._options(layout, checkpointing):
                try:
                    fitting += self._fitting(layout, settings)
                except CannotTrace as error:
                    self.untraced.append(f"at {layout}, {error}")
                except ValueError:  # The strategy would refuse it.
                    continue
        return _fastest(fitting) if fitting else None

    def _options(self, layout: Layout, checkpointing: Recomputed) -> Iterator[Settings]:
        """The simplest come first. All split their logits if they can."""
        own = self.estimator.settings
        plain = replace(own, activation_checkpointing=checkpointing, resident_bytes="auto")
        plain = replace(plain, sequence_parallel=False, split_logits=self._can_split_logits(layout))
        yield plain
        if layout.tp > 1 and layout.cp == 1:
            yield replace(plain, sequence_parallel=True)

    def _can_split_logits(self, layout: Layout) -> bool:
        if layout.tp == 1:
            return False
        settings = replace(Settings(), split_logits=True)
        try:
            self.estimator.trace(Choice(layout, settings, self._batch_sizes(layout.dp)[0], 1))
        except ValueError:
            return False
        return True

    def _fitting(self, layout: Layout, settings: Settings) -> Iterator[Estimate]:
        """The largest and the smallest batch, and what each gains from its spare memory."""
        least, *larger = self._batch_sizes(layout.dp)
        if (smallest := self._if_it_fits(Choice(layout, settings, least, 1))) is None:
            return
        # Activations grow with the batch, except for some that are made a chunk at a time.
        growth = smallest.saved_activations / least
        likely = [n for n in larger if growth * n <= self.room - smallest.memory.state]
        tried = (self._if_it_fits(smallest.choice._replace(samples=n)) for n in reversed(likely))
        for plain in filter(None, (next(filter(None, tried), None), smallest)):
            for estimate in (plain, *self._with_replicas(plain)):
                yield estimate
                yield from self._with_resident_weights(estimate)

    def _with_replicas(self, plain: Estimate) -> Iterator[Estimate]:
        """As many copies as fit, with one on each node at most; and one on each rank."""
        layout = plain.choice.layout
        if plain.waiting_share < TIE:
            return
        most = 1 + (self.room - plain.memory.total) // max(plain.memory.state, 1)
        by_nodes = divisors(math.gcd(layout.world_size // self.node_size, layout.dp))
        counts = {max(n for n in by_nodes if n <= most), self.given.choice.layout.replicas}
        for count in sorted({*counts, layout.dp} - {1}):
            if count <= most and layout.dp % count == 0:
                choice = plain.choice._replace(layout=replace(layout, replicas=count))
                yield from filter(None, [self._if_it_fits(choice)])

    def _with_resident_weights(self, plain: Estimate) -> Iterator[Estimate]:
        """As many as fit. Under accumulation, gradients take what is left."""
        choice, state = plain.choice, self.estimator.state(plain.choice.layout)
        if plain.waiting_share < TIE or not state.all_gathered:
            return
        wanted = state.all_gathered + (choice.accumulation > 1) * state.all_wide_gradients
        spare = self.room - plain.memory.total
        budget = min(_to_three_digits(wanted, math.ceil), _to_three_digits(spare, math.floor))
        settings = replace(choice.settings, resident_bytes=budget)
        yield from filter(None, [self._if_it_fits(choice._replace(settings=settings))])

    def _if_it_fits(self, choice: Choice) -> Estimate | None:
        """With the accumulation that makes up the global batch."""
        accumulation = self.global_batch // (choice.layout.dp * choice.samples)
        estimate = self.estimator.estimate(choice._replace(accumulation=accumulation))
        if estimate.memory.total < self.smallest.memory.total:
            self.smallest = estimate
        return estimate if estimate.memory.total <= self.room else None


def _fastest(simplest_first: list[Estimate]) -> Estimate:
    least = min(estimate.time.total for estimate in simplest_first)
    return next(each for each in simplest_first if each.time.total <= least * (1 + TIE))


def _to_three_digits(nbytes: int, rounded: Callable[[float], int]) -> int:
    unit: int = 10 ** max(len(str(nbytes)) - 3, 0)
    return rounded(nbytes / unit) * unit
