"""Randomness as a pure function of the run's seed, a purpose and a place in the run."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """What a random stream is for. Changing a number changes every run, and breaks resumption."""

    ORDER = 1
    MIRROR = 2
    ROWS = 3
    CENTRES = 4
    DROPOUT = 5
    SYNTHETIC = 6
    ROUNDING = 7
    WARP = 8
    COLOUR = 9
    LOW_RESOLUTION = 10
    BLUR = 11
    ERASE = 12
    PROJECTION = 13
    DRAW = 14


def generator(seed: int, purpose: Purpose, *place: int) -> np.random.Generator:
    return np.random.default_rng([seed, int(purpose), *place])


def mix(values: np.ndarray) -> np.ndarray:
    """Hash each uint64 value with the finaliser of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def key(seed: int, purpose: Purpose, *place: int) -> int:
    """Return 64 random bits."""
    return int(np.random.SeedSequence([seed, int(purpose), *place]).generate_state(1, np.uint64)[0])


def bits(seed: int, purpose: Purpose, places: np.ndarray) -> np.ndarray:
    """Return 64 random bits for each place. They do not depend on the other places."""
    spread = places.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return mix(spread + np.uint64(key(seed, purpose)))


def uniform(seed: int, purpose: Purpose, places: np.ndarray, count: int) -> np.ndarray:
    """Return `count` numbers in [0, 1) for each place. They do not depend on the other places."""
    noise = bits(seed, purpose, places[:, None] * count + np.arange(count))
    return (noise >> np.uint64(11)) * 2.0**-53
