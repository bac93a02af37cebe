"""How an edge moves between checkpoints, given its group's prevalence π and its feature's rate λ."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import ClassVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.special import betaincinv, ndtr, ndtri, owens_t
from torch import Tensor

from crosscoders.data.layout import Layout
from crosscoders.errors import InputError
from crosscoders.priors.allocation import Bounds, require_positive
from crosscoders.priors.chains import Chain, LatentChain, PerChain, TwoStateChain

_LEAST_CHANGE = 1e-6
"""Even with no training an edge may switch, or contrary evidence would be impossible."""
_FAR_SCORE = 9
"""This normal score stands in for infinity at the ends of the outermost bins."""


@dataclass(frozen=True)
class Setting:
    """What a prior knows of a series: its components, and the training between its checkpoints.

    `crosscoders.Settings` is another thing. It holds the sizes of a dictionary and the threshold of a fit.
    """

    layout: Layout
    intervals: Sequence[float]
    """The training between checkpoints. Rates are per unit of it."""
    exposure: Float[Tensor, "interval feature"] | None = None
    """Each feature's share of the training, less the features' mean. Only the sticky prior uses it."""

    def __post_init__(self) -> None:
        if not all(0 <= interval < np.inf for interval in self.intervals):
            raise InputError(f"intervals must be finite and at least 0; got {list(self.intervals)}")

    def of(self, features: slice | Int[Tensor, " chosen"]) -> "Setting":
        """Return the setting of these features alone."""
        return self if self.exposure is None else replace(self, exposure=self.exposure[:, features])

    @cached_property
    def neighbours(self) -> Float[Tensor, "2 component component"]:
        """The matrices that average a mask over the earlier layers, and over the others of the same layer."""
        layers = torch.tensor([component.layer for component in self.layout.components])
        same = (layers == layers[:, None]).fill_diagonal_(False)
        members = torch.stack([layers < layers[:, None], same]).float()
        return members / members.sum(2, keepdim=True).clamp_min(1)


@dataclass(frozen=True)
class Dynamics(ABC):
    """A distribution of the features' rates λ, and the chain that an edge follows at a given π and λ."""

    name: ClassVar[str]
    LEARNED: ClassVar[Bounds]
    SHAPING: ClassVar[tuple[str, ...]] = ()
    """The fields that change a chain, and not just how common each rate is."""

    @abstractmethod
    def log_rate(self, score: Float[np.ndarray, " rate"]) -> Float[np.ndarray, " rate"]:
        """Return the quantile of log λ at each normal score."""

    @abstractmethod
    def log_rate_density(self, log_rate: Float[np.ndarray, " rate"]) -> Float[np.ndarray, " rate"]:
        """Return the log density of log λ, up to a constant."""

    @abstractmethod
    def stationary(self, prevalence: PerChain, rate: PerChain) -> PerChain:
        """Return the share of the time that an edge is on in the long run."""

    @abstractmethod
    def persistence(self, prevalence: PerChain, rate: PerChain) -> PerChain:
        """Return the probability that an edge that is on is on after a unit interval."""

    @abstractmethod
    def chain(
        self, setting: Setting, prevalence: PerChain, rate: PerChain, ratio: Float[Tensor, "step component feature"]
    ) -> Chain:
        """Build the chains that are to be run on these likelihood ratios."""

    @abstractmethod
    def sample(
        self,
        setting: Setting,
        prevalence: Float[Tensor, "component feature"],
        rate: Float[Tensor, " feature"],
        rng: np.random.Generator,
    ) -> Bool[Tensor, "step component feature"]:
        """Draw a mask."""


@dataclass(frozen=True)
class LogNormalRates(Dynamics):
    """Dynamics in which log λ is normal over the features."""

    rate: float = 0.1
    """The median λ."""
    rate_spread: float = 1.2
    """The standard deviation of log λ."""
    LEARNED: ClassVar[Bounds] = {"rate": (1e-4, 20), "rate_spread": (0.15, 3)}

    def __post_init__(self) -> None:
        require_positive(rate=self.rate, rate_spread=self.rate_spread + 1e-300)

    def log_rate(self, score: Float[np.ndarray, " rate"]) -> Float[np.ndarray, " rate"]:
        return np.log(self.rate) + self.rate_spread * score

    def log_rate_density(self, log_rate: Float[np.ndarray, " rate"]) -> Float[np.ndarray, " rate"]:
        return -0.5 * ((log_rate - np.log(self.rate)) / max(self.rate_spread, 1e-9)) ** 2


@dataclass(frozen=True)
class TwoState(Dynamics):
    """An edge starts at π. Over an interval Δ it is kept with probability exp(−speed · Δ), or else drawn anew."""

    @abstractmethod
    def _law(self, prevalence: PerChain, rate: PerChain, push: PerChain | None = None) -> tuple[PerChain, PerChain]:
        """Return the probability that an edge that is drawn anew is on, and the speed."""

    def _push(
        self, setting: Setting, step: int, last: Float[Tensor, "component feature"]
    ) -> Float[Tensor, "component feature"] | None:
        """Return what the mask at a step adds to the logit of the next."""
        return None

    def stationary(self, prevalence: PerChain, rate: PerChain) -> PerChain:
        return self._law(prevalence, rate)[0]

    def persistence(self, prevalence: PerChain, rate: PerChain) -> PerChain:
        turn_on, keep = _move(*self._law(prevalence, rate), interval=1)
        return turn_on + keep

    def chain(
        self, setting: Setting, prevalence: PerChain, rate: PerChain, ratio: Float[Tensor, "step component feature"]
    ) -> Chain:
        law = self._law(prevalence, rate)

        def transition(step: int) -> tuple[PerChain, PerChain]:
            # The other edges enter as a mean field: each by its own evidence, at even odds.
            push = self._push(setting, step, ratio[step] / (1 + ratio[step])) if self.SHAPING else None
            return _move(*(law if push is None else self._law(prevalence, rate, push)), setting.intervals[step])

        return TwoStateChain(prevalence, transition)

    def sample(
        self,
        setting: Setting,
        prevalence: Float[Tensor, "component feature"],
        rate: Float[Tensor, " feature"],
        rng: np.random.Generator,
    ) -> Bool[Tensor, "step component feature"]:
        masks = [torch.from_numpy(rng.random(prevalence.shape)) < prevalence]
        for step, interval in enumerate(setting.intervals):
            last = masks[-1].to(prevalence)
            turn_on, keep = _move(*self._law(prevalence, rate, self._push(setting, step, last)), interval)
            masks.append(torch.from_numpy(rng.random(prevalence.shape)) < turn_on + keep * last)
        return torch.stack(masks)


def _move(target: PerChain, speed: PerChain, interval: float) -> tuple[PerChain, PerChain]:
    """Turn a law into the (turn_on, keep) of `TwoStateChain.transition` over an interval."""
    keep = (speed * -interval).exp_().clamp_max_(1 - _LEAST_CHANGE)
    return torch.addcmul(target, target, keep, value=-1), keep


def _law_of_unit_step(turn_on: PerChain, stay: PerChain) -> tuple[PerChain, PerChain]:
    """Return the law under which an edge turns on, and stays on, with these probabilities over a unit interval.

    It is exact where being on makes staying on likelier. Otherwise only the stationary share is.
    """
    target = (turn_on / (1 - stay + turn_on).clamp_min(1e-12)).clamp_max(1 - _LEAST_CHANGE)
    return target, -(stay - turn_on).clamp_min(1e-9).log()


@dataclass(frozen=True)
class Refresh(LogNormalRates, TwoState):
    """An edge is drawn anew from π at the rate λ."""

    name = "refresh"

    def _law(self, prevalence: PerChain, rate: PerChain, push: PerChain | None = None) -> tuple[PerChain, PerChain]:
        return prevalence, rate


@dataclass(frozen=True)
class MarkovBuffet(TwoState):
    """An edge turns on with probability π, and stays on with exp(−λ) ~ Beta(stay, leave)."""

    stay: float = 10.0
    leave: float = 1.0
    name = "markov"
    LEARNED: ClassVar[Bounds] = {"stay": (0.1, 2000), "leave": (0.2, 50)}

    def __post_init__(self) -> None:
        require_positive(**vars(self))

    def log_rate(self, score: Float[np.ndarray, " rate"]) -> Float[np.ndarray, " rate"]:
        return np.log(-np.log1p(-betaincinv(self.leave, self.stay, ndtr(score)).clip(1e-12, 1 - 1e-12)))

    def log_rate_density(self, log_rate: Float[np.ndarray, " rate"]) -> Float[np.ndarray, " rate"]:
        rate = np.exp(log_rate)
        return log_rate - self.stay * rate + (self.leave - 1) * np.log(-np.expm1(-rate))

    def _law(self, prevalence: PerChain, rate: PerChain, push: PerChain | None = None) -> tuple[PerChain, PerChain]:
        return _law_of_unit_step(prevalence, (-rate).exp())


@dataclass(frozen=True)
class Sticky(TwoState):
    """An edge follows its own last state Z, the other components' and its feature's exposure. It has no rate.

    logit P(on) = logit π + stickiness · Z + upstream · (mean Z in earlier layers) + layer · (mean Z of the layer's
    others) + exposure · `Setting.exposure`
    """

    stickiness: float = 4.0
    upstream: float = 0.0
    layer: float = 0.0
    exposure: float = 0.0
    name = "sticky"
    LEARNED: ClassVar[Bounds] = {"stickiness": (0.01, 14)} | dict.fromkeys(("upstream", "layer", "exposure"), (-8, 8))
    SHAPING = tuple(LEARNED)

    def __post_init__(self) -> None:
        require_positive(stickiness=self.stickiness + 1e-300)

    def log_rate(self, score: Float[np.ndarray, " rate"]) -> Float[np.ndarray, " rate"]:
        return np.zeros_like(score)

    def log_rate_density(self, log_rate: Float[np.ndarray, " rate"]) -> Float[np.ndarray, " rate"]:
        return np.zeros_like(log_rate)

    def _law(self, prevalence: PerChain, rate: PerChain, push: PerChain | None = None) -> tuple[PerChain, PerChain]:
        logit = prevalence.logit() if push is None else prevalence.logit() + push
        return _law_of_unit_step(logit.sigmoid(), (logit + self.stickiness).sigmoid())

    def _push(
        self, setting: Setting, step: int, last: Float[Tensor, "component feature"]
    ) -> Float[Tensor, "component feature"] | None:
        upstream, layer = setting.neighbours.to(last)
        push = (self.upstream * upstream + self.layer * layer) @ last
        return push if setting.exposure is None else push + self.exposure * setting.exposure[step].to(last)


@dataclass(frozen=True)
class DependentBuffet(LogNormalRates):
    """An edge is on while a Gaussian process, with correlation exp(−λΔ), is below the quantile of π."""

    rate: float = 0.02
    name = "dependent"

    def stationary(self, prevalence: PerChain, rate: PerChain) -> PerChain:
        return prevalence

    def persistence(self, prevalence: PerChain, rate: PerChain) -> PerChain:
        cut = ndtri(prevalence.double().numpy())
        return torch.as_tensor(_both_below(cut, cut, np.exp(-rate.double().numpy()))) / prevalence

    def chain(
        self,
        setting: Setting,
        prevalence: Float[Tensor, "point 1 1"],
        rate: Float[Tensor, "point 1 1"],
        ratio: Float[Tensor, "step component feature"],
    ) -> Chain:
        """The latent value's bins end at the prevalences, so every cut is exact."""
        cuts = prevalence.unique()
        rates, rate_of_point = rate.flatten().unique(return_inverse=True)
        ends = torch.cat([cuts, cuts.new_ones(1)])

        @cache
        def across(interval: float) -> Float[Tensor, "point bin bin"]:
            correlation = np.exp(-(rates.cpu().double().numpy() * interval).clip(_LEAST_CHANGE**2))
            return torch.from_numpy(_bin_transitions(cuts.cpu().double().numpy(), correlation)).to(ratio)[rate_of_point]

        start = ends.diff(prepend=ends.new_zeros(1))
        held = (ends <= prevalence[..., None]).to(ratio)
        return LatentChain(start, held, lambda step: across(setting.intervals[step]))

    def sample(
        self,
        setting: Setting,
        prevalence: Float[Tensor, "component feature"],
        rate: Float[Tensor, " feature"],
        rng: np.random.Generator,
    ) -> Bool[Tensor, "step component feature"]:
        latent = rng.standard_normal((len(setting.intervals) + 1, *prevalence.shape))
        for step, interval in enumerate(setting.intervals):
            correlation = np.exp(-rate.numpy() * interval)
            latent[step + 1] = correlation * latent[step] + np.sqrt(1 - correlation**2) * latent[step + 1]
        return torch.from_numpy(ndtr(latent)) < prevalence


def _both_below(
    first: Float[np.ndarray, "*#shape"] | float,
    second: Float[np.ndarray, "*#shape"] | float,
    correlation: Float[np.ndarray, "*#shape"] | float,
) -> Float[np.ndarray, "*#shape"] | float:
    """Evaluate the bivariate normal distribution function, by Owen's T."""
    first, second = (np.where(bound == 0, 1e-12, bound) for bound in (first, second))
    spread = np.sqrt(1 - correlation**2)
    tails = sum(owens_t(x, (y - correlation * x) / (x * spread)) for x, y in ((first, second), (second, first)))
    return (ndtr(first) + ndtr(second) - (first * second < 0)) / 2 - tails


def _bin_transitions(
    cuts: Float[np.ndarray, " cut"], correlation: Float[np.ndarray, " rate"]
) -> Float[np.ndarray, "rate bin bin"]:
    """Return the probability of moving from a row's bin to a column's, for the bins between these quantiles."""
    ends = np.r_[-_FAR_SCORE, ndtri(cuts), _FAR_SCORE]
    joint = np.diff(np.diff(_both_below(ends[:, None], ends, correlation[:, None, None]), axis=1), axis=2).clip(0)
    return (1 - _LEAST_CHANGE) * joint / joint.sum(2, keepdims=True) + _LEAST_CHANGE * np.diff(ndtr(ends))
