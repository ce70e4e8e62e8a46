"""How long frames stay with a stage, in a fixed amount of memory and at a fixed cost."""

import math
from collections import Counter, deque

_BUCKETS_FOR_EACH_DOUBLING = 8
_SHORTEST = 1e-6
# A fast stream is sampled, so that the clock is read about this often.
_SECONDS_BETWEEN = 0.005
_MOST_TIMED = 1024


class Latencies:
    """Frames are known by their count: the n-th to enter is taken to be the n-th to leave.

    Attributes:
        due: The count of entered frames at which `entered` is to be called.
        timed: The count, time and weight of each sample that has not left.
    """

    def __init__(self) -> None:
        self.due = 1
        self.timed: deque[tuple[int, float, int]] = deque()
        self.buckets: Counter[int] = Counter()
        self._stride = 1
        self._last = 0, -math.inf

    def entered(self, count: int, now: float) -> None:
        before, then = self._last
        # Frames come in bursts, so the stride grows slowly. It falls at once.
        if now - then < _SECONDS_BETWEEN:
            self._stride += 1 + self._stride // 8
        else:
            self._stride = max(1, int(self._stride * _SECONDS_BETWEEN / (now - then)))
        self._last, self.due = (count, now), count + self._stride
        if len(self.timed) < _MOST_TIMED:
            self.timed.append((count, now, count - before))

    def left(self, count: int, now: float) -> None:
        while self.timed and self.timed[0][0] <= count:
            _, since, weight = self.timed.popleft()
            doublings = math.log2(max(now - since, _SHORTEST) / _SHORTEST)
            self.buckets[round(doublings * _BUCKETS_FOR_EACH_DOUBLING)] += weight

    def percentile(self, share: float) -> float | None:
        rest = share * self.buckets.total()
        for bucket in sorted(self.buckets):
            if (rest := rest - self.buckets[bucket]) <= 0:
                return _SHORTEST * math.pow(2, bucket / _BUCKETS_FOR_EACH_DOUBLING)
        return None
