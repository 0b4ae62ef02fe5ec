"""Adding up the time for which a rank's computation stands still in collectives."""

import time
from collections import deque

import torch


class WaitTimer:
    """`Observed` reports to the one that is `running`.

    On an accelerator the host does not wait, so events in the stream take the time.
    """

    running: "WaitTimer | None" = None

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds, self._depth = 0.0, 0
        self._start: float | torch.Event = 0.0
        self._spans: deque[tuple[torch.Event, torch.Event]] = deque()

    def begin(self) -> None:
        """Note the start of a wait. One inside another adds nothing."""
        self._depth += 1
        if self._depth == 1:
            self._start = time.perf_counter() if self._device.type == "cpu" else self._mark()

    def end(self) -> None:
        """Note the end of a wait."""
        self._depth -= 1
        if self._depth:
            return
        if isinstance(self._start, float):
            self._seconds += time.perf_counter() - self._start
        else:
            self._spans.append((self._start, self._mark()))

    def _mark(self) -> torch.Event:
        event = torch.Event(self._device, enable_timing=True)
        event.record()
        return event

    def seconds(self) -> float:
        """Return the sum of the waits that the device has finished. It waits for nothing."""
        while self._spans and self._spans[0][1].query():
            start, end = self._spans.popleft()
            self._seconds += start.elapsed_time(end) / 1000
        return self._seconds
