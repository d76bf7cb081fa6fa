"""Rates with 95% confidence intervals. A conversation counts as one observation, since its requests are alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Rate:
    """One sum over another, with the variance of that ratio."""

    value: float
    variance: float
    observations: int

    @classmethod
    def of(cls, pairs: Sequence[tuple[float, float]]) -> "Rate | None":
        """Return the rate of these numerators and denominators; None if they are too few to have a variance."""
        whole = sum(under for _, under in pairs)
        if len(pairs) < 2 or not whole:
            return None
        value = sum(over for over, _ in pairs) / whole
        spread = math.fsum((over - value * under) ** 2 for over, under in pairs) / (len(pairs) - 1)
        return cls(value, len(pairs) * spread / whole**2, len(pairs))

    def __sub__(self, other: "Rate") -> "Rate":
        return Rate(
            self.value - other.value, self.variance + other.variance, min(self.observations, other.observations)
        )

    @property
    def interval(self) -> Interval:
        free = self.observations - 1
        student = _Z + (_Z**3 + _Z) / (4 * free) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * free**2)  # Cornish-Fisher
        margin = student * math.sqrt(self.variance)
        return Interval(self.value, self.value - margin, self.value + margin)
