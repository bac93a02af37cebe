"""How widely each feature of the library is held: distributions of the prevalences π_k."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import betainc, gammaincc, gammaincinv, gammaln
from scipy.stats import poisson

from crosscoders.errors import InputError

Bounds = dict[str, tuple[float, float]]
"""The fields that are learned, and the limits of each."""
_CUTS = 200
"""Stick-breaking is averaged over this many quantiles of the first prevalence left out. More cost only time."""


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < np.inf:
            raise InputError(f"{name} must be positive, not {value}")


@dataclass(frozen=True)
class Allocation(ABC):
    """A truncation to `features` of a buffet in which a component holds `mass` features on average."""

    features: int
    mass: float
    name: ClassVar[str]
    LEARNED: ClassVar[Bounds] = {"mass": (0.01, 1e7)}

    def __post_init__(self) -> None:
        require_positive(**vars(self))

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> Float[np.ndarray, " feature"]:
        """Draw each feature's prevalence π_k."""

    @abstractmethod
    def cdf(self, prevalence: Float[np.ndarray, " prevalence"]) -> Float[np.ndarray, " prevalence"]:
        """Return the probability that a feature picked at random has at most each prevalence."""

    def independent_cdfs(self, prevalence: Float[np.ndarray, " prevalence"]) -> Float[np.ndarray, "case prevalence"]:
        """Split `cdf` into equally likely cases, in each of which the shuffled features are independent."""
        return self.cdf(prevalence)[None]

    def untruncated(self, ends: Float[np.ndarray, " end"], values: Float[np.ndarray, " bin"]) -> float:
        """Return the expected sum of π · f(π) over the whole buffet, from f in the bins between these prevalences."""
        return self.mass * float(np.diff(ends) @ values)


@dataclass(frozen=True)
class Finite(Allocation):
    """The prevalences are independent, with π_k ~ Beta(a, b) and a = mass · b / features."""

    b: float = 1.0
    name = "finite"
    LEARNED: ClassVar[Bounds] = Allocation.LEARNED | {"b": (0.02, 200)}

    @property
    def a(self) -> float:
        return self.mass * self.b / self.features

    def sample(self, rng: np.random.Generator) -> Float[np.ndarray, " feature"]:
        return rng.beta(self.a, self.b, self.features)

    def cdf(self, prevalence: Float[np.ndarray, " prevalence"]) -> Float[np.ndarray, " prevalence"]:
        return betainc(self.a, self.b, prevalence)

    def untruncated(self, ends: Float[np.ndarray, " end"], values: Float[np.ndarray, " bin"]) -> float:
        return super().untruncated(betainc(1, self.b, ends), values)


@dataclass(frozen=True)
class OneParameter(Finite):
    """The finite allocation in which b is not learned, so that by default π_k ~ Beta(mass / features, 1)."""

    name = "one-parameter"
    LEARNED: ClassVar[Bounds] = Allocation.LEARNED


@dataclass(frozen=True)
class StickBreaking(Allocation):
    """π_k = ν_1 ⋯ ν_k with ν ~ Beta(mass, 1): the buffet's largest prevalences, in order.

    The −log π are the arrivals of a Poisson process. Given the first one left out, the others are uniform below it.
    """

    name = "stick-breaking"

    def sample(self, rng: np.random.Generator) -> Float[np.ndarray, " feature"]:
        return rng.beta(self.mass, 1, self.features).cumprod()

    def cdf(self, prevalence: Float[np.ndarray, " prevalence"]) -> Float[np.ndarray, " prevalence"]:
        count = self.features
        arrivals = -self.mass * np.log(prevalence.clip(1e-300))
        below = gammaincc(count + 1, arrivals) - arrivals / count * gammaincc(count, arrivals)
        return below.clip(0, 1) * (prevalence > 0)

    def independent_cdfs(self, prevalence: Float[np.ndarray, " prevalence"]) -> Float[np.ndarray, "case prevalence"]:
        cuts = gammaincinv(self.features + 1, (np.arange(_CUTS) + 0.5) / _CUTS) / self.mass
        return (1 + np.log(prevalence.clip(1e-300)) / cuts[:, None]).clip(0) * (prevalence > 0)


@dataclass(frozen=True)
class IndianBuffet:
    """The limit of every allocation with b = 1, to check them against. Its masks have no empty column."""

    mass: float

    def __post_init__(self) -> None:
        require_positive(mass=self.mass)

    def sample(self, components: int, rng: np.random.Generator) -> Bool[np.ndarray, "component feature"]:
        """Draw a mask. Each component takes a feature as often as those before it did, and then some new ones."""
        mask = np.zeros((components, 0), bool)
        for index in range(components):
            mask[index] = rng.random(mask.shape[1]) < mask.sum(0) / (index + 1)
            new = np.zeros((components, rng.poisson(self.mass / (index + 1))), bool)
            new[index] = True
            mask = np.hstack([mask, new])
        return mask

    def occupied(self, components: int) -> float:
        """Return the expected number of features that some component holds."""
        return self.mass * float((1 / np.arange(1, components + 1)).sum())

    def more_than(self, features: int, components: int) -> float:
        """Return the probability that more features than this are occupied."""
        return float(poisson.sf(features, self.occupied(components)))

    def log_probability(self, mask: Bool[np.ndarray, "component feature"]) -> float:
        """Return the log probability of drawing the mask's occupied columns, in any order."""
        components = len(mask)
        columns = mask.T[mask.any(0)]
        holders = columns.sum(1)
        copies = np.array(list(Counter(map(bytes, columns)).values()))
        by_column = np.log(self.mass) + gammaln(holders) + gammaln(components - holders + 1) - gammaln(components + 1)
        return float(by_column.sum() - gammaln(copies + 1).sum() - self.occupied(components))
