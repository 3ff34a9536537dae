"""Find the k values of largest magnitude without sorting all: a sample gives a threshold that few more pass."""

import math
import time
from functools import cache

import numpy as np
from numpy.typing import NDArray

SAMPLE = 2**16
_CHUNK = 2**16  # so that magnitudes and comparisons stay in the cache
_MOST_TIMED = 2**24


def sample_of(count: int, keep: int) -> tuple[int, int] | None:
    """The stride of a sample, and how many of it should lie above the threshold. None if sampling cannot help."""
    stride = count // SAMPLE | 1  # odd, so that it does not follow one column of a matrix
    expected = keep / stride
    above = math.ceil(expected + 4 * math.sqrt(expected)) + 1
    return None if stride == 1 or 2 * above * stride > count else (stride, above)


def top_k(values: NDArray[np.float32], keep: int) -> NDArray[np.intp]:
    """The exact positions of the top k, in no stated order. A threshold that too few pass is lowered."""
    if sample := sample_of(len(values), keep):
        stride, above = sample
        sampled = np.abs(values[::stride])
        while above < len(sampled):
            threshold = np.partition(sampled, -above - 1)[-above - 1]
            chunks = range(0, len(values), _CHUNK)
            passed = np.concatenate(
                [np.flatnonzero(np.abs(values[at : at + _CHUNK]) > threshold) + at for at in chunks]
            )
            if len(passed) >= keep:
                return passed[_largest(values[passed], keep)]
            above = 8 * above if threshold else len(sampled)
    return _largest(values, keep)


@cache
def measure_s(count: int, ratio: float) -> float:
    """Time error feedback and selection of normal values on one core. A large count is timed in part."""
    timed = min(count, _MOST_TIMED)
    gradient = np.random.default_rng(0).standard_normal(timed, dtype=np.float32)
    residual, work, times_s = np.zeros_like(gradient), np.zeros_like(gradient), []
    for _ in range(3):
        began = time.perf_counter()
        np.add(gradient, residual, out=work)
        work[top_k(work, max(1, round(timed * ratio)))] = 0
        times_s.append(time.perf_counter() - began)
    return min(times_s) * count / timed


def _largest(values: NDArray[np.float32], keep: int) -> NDArray[np.intp]:
    """The positions of the top k, mostly in rising order, which makes later reads and writes sequential."""
    magnitudes = np.abs(values)
    least = np.partition(magnitudes, -keep)[-keep]
    larger = np.flatnonzero(magnitudes > least)
    return np.append(larger, np.flatnonzero(magnitudes == least)[: keep - len(larger)])
