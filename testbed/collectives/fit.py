"""Fit a latency and a cost per byte to the times of a collective at several sizes."""

from collections.abc import Sequence
from math import fsum

from testbed.schema.costs import Costs

# Where time does not grow with size, the largest size still spends this share of its time on bytes.
_LEAST_BYTE_SHARE = 1e-6


def fit(collective: str, workers: int, points: Sequence[tuple[int, float]], source: str) -> Costs | None:
    """Fit (bytes, seconds) points, whose times must be positive. With fewer than two different sizes, give None.

    The error is relative, or the largest sizes would decide the latency as well as the cost per byte.
    """
    if len({size for size, _ in points}) < 2:
        return None
    shortest_s = min(seconds for _, seconds in points)
    weighted = [((shortest_s / seconds) ** 2, size, seconds) for size, seconds in points]
    total = fsum(w for w, _, _ in weighted)
    mean_bytes = fsum(w * m for w, m, _ in weighted) / total
    mean_s = fsum(w * t for w, _, t in weighted) / total
    spread = fsum(w * (m - mean_bytes) ** 2 for w, m, _ in weighted)
    slope = fsum(w * (m - mean_bytes) * (t - mean_s) for w, m, t in weighted) / spread
    slope = max(slope, _LEAST_BYTE_SHARE * shortest_s / max(size for size, _ in points))
    latency_s = mean_s - slope * mean_bytes
    if latency_s < 0:
        latency_s = 0.0
        slope = fsum(m / t for m, t in points) / fsum((m / t) ** 2 for m, t in points)
    return Costs(
        collective=collective,
        workers=workers,
        latency_s=latency_s,
        seconds_per_byte=slope,
        sizes=len(points),
        worst_error=max(abs(latency_s + slope * m - t) / t for m, t in points),
        source=source,
    )
