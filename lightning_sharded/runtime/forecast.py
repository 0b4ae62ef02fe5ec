"""Leaving out the meetings of a training step that no code of the user's comes before.

Ranks meet because the user's code may do something on one of them alone: read a weight, call the
model, draw a number. Where all have agreed that only library code runs, none of that can happen.
"""

from collections.abc import Hashable
from typing import NamedTuple

from lightning_sharded.runtime.checks.peers import PeerCheck
from lightning_sharded.sharding.engine import Engine


class Forecast(NamedTuple):
    """What a training loop knows, at the end of a backward pass, of the code that follows.

    A stretch is *plain* if it runs no code of the user's. The default claims nothing.
    """

    plain_update: bool = False  # from here until the optimizer has stepped
    plain_zero_grad: bool = False  # between the next training step and its backward pass
    # If all is plain until the next batch is fetched, what `skip_to_batch` will be given then.
    next_batch: Hashable = None
    next_opens_window: bool = True
    state: Hashable = None  # all else that steers the loop until then


class Shortcuts:
    """Remembers which meetings the ranks have agreed to leave out. It starts no collective."""

    def __init__(self, engine: Engine, peer_check: PeerCheck) -> None:
        self._engine, self._lockstep, self._peer_check = engine, engine.lockstep, peer_check
        self._proposed = self._agreed = Forecast()
        self._peers_are_unchanged = False
        self._rounds = 0  # when the ranks agreed
        self.skips_start_of_step = False

    @property
    def skips_end_of_step(self) -> bool:
        """Whether the meeting at the start of backward may do for the end of a training step."""
        return self._agreed.plain_zero_grad

    @property
    def expects_next_batch(self) -> bool:
        """Whether all ranks have agreed that no code of the user's comes before the next batch."""
        return self._agreed.next_batch is not None

    @property
    def skips_peer_check(self) -> bool:
        """Whether the peers know that their generators and hooks are equal in this step."""
        return self.skips_start_of_step and self._peers_are_unchanged

    def propose(self, forecast: Forecast) -> object:
        """Return all that the ranks must have in common, to act on the forecast."""
        self._proposed = forecast
        if forecast.next_batch is None:
            return forecast
        self._peers_are_unchanged = self._peer_check.is_unchanged()
        schedule = self._lockstep.fingerprint(forward_pass(forecast.next_opens_window))
        return forecast, self._peers_are_unchanged, schedule

    def settle(self) -> None:
        """After the backward pass, act on the forecast if all ranks have made it."""
        self._agreed = self._proposed if self._engine.has_shared_forecast else Forecast()
        self._rounds, self.skips_start_of_step = self._count_rounds(), False
        self._engine.skip_meetings(self._agreed.plain_update)

    def forget(self) -> None:
        """Hold all meetings again, as after an exception."""
        self._agreed, self.skips_start_of_step = Forecast(), False
        self._engine.skip_meetings(False)

    def skip_to_batch(self, batch: Hashable) -> bool:
        """Begin this batch's forward pass with no meeting if that was agreed, and say if so."""
        agreed, self._agreed = self._agreed, self._agreed._replace(next_batch=None)
        # A meeting in between belongs to a validation or a save, which run the user's code.
        is_expected = agreed.next_batch == batch and self._count_rounds() == self._rounds
        if is_expected:
            self._lockstep.begin_pass(forward_pass(agreed.next_opens_window), lambda _: True)
        self.skips_start_of_step = is_expected
        return is_expected

    def _count_rounds(self) -> int:
        peers = self._lockstep.peers
        return self._lockstep.rounds + (peers.rounds if peers else 0)


def forward_pass(opens_window: bool) -> Hashable:
    """Return the kind of a forward pass. Later ones of a window may find weights still gathered."""
    return "forward", opens_window
