"""When a request is late enough to be sent a second time."""

import collections
import math

_EARLIEST_SECONDS = 0.12
_AFTER_MEDIANS = 3
_SHARE = 0.05
_BURST = 8.0
_SAMPLES_PER_ESTIMATE = 8


class Hedging:
    """`patience` is how many seconds to wait for a reply's first byte before asking for a duplicate."""

    def __init__(self, enabled: bool) -> None:
        self.patience = math.inf
        self._enabled = enabled
        self._waits: collections.deque[float] = collections.deque(maxlen=64)
        self._timed = 0
        self._credit = _BURST / 2

    def record(self, wait: float) -> None:
        """Note how long a first byte took."""
        self._waits.append(wait)
        self._timed += 1
        if self._enabled and self._timed % _SAMPLES_PER_ESTIMATE == 0:
            self._credit = min(_BURST, self._credit + _SHARE * _SAMPLES_PER_ESTIMATE)
            waits = sorted(self._waits)
            self.patience = max(_EARLIEST_SECONDS, _AFTER_MEDIANS * waits[len(waits) // 2])

    def allow(self) -> bool:
        """Whether a duplicate may be sent. A server that is slow for all must not get twice the load."""
        if self._credit < 1:
            return False
        self._credit -= 1
        return True
