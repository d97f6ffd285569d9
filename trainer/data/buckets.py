"""Aspect buckets: the size at which each image is trained."""

import math
from functools import cache

MAX_ASPECT = 4


@cache
def bucket_sizes(resolution: int) -> tuple[tuple[int, int], ...]:
    """Sizes with an area of at most `resolution` squared, in steps of 64 pixels (finer for small models)."""
    step = 64 if resolution >= 256 else 16 if resolution >= 64 else 8
    side = resolution // step * step
    sizes = {(side, side)}
    for short in range(step, side + 1, step):
        long = resolution**2 // short // step * step
        if long <= MAX_ASPECT * short:
            sizes |= {(short, long), (long, short)}
    return tuple(sorted(sizes))


def nearest_bucket(size: tuple[int, int], resolution: int) -> tuple[int, int]:
    aspect = math.log(size[0] / size[1])
    return min(bucket_sizes(resolution), key=lambda bucket: abs(math.log(bucket[0] / bucket[1]) - aspect))
