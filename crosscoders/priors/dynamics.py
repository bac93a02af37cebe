"""How an edge moves between checkpoints, given its group's prevalence π and its feature's rate λ."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import ClassVar

import numpy as np
import torch
from scipy.special import betaincinv, ndtr, ndtri, owens_t
from torch import Tensor

from crosscoders.data.layout import Layout
from crosscoders.errors import InputError
from crosscoders.priors.allocation import Bounds, require_positive
from crosscoders.priors.chains import Chain, LatentChain, TwoStateChain

_LEAST_CHANGE = 1e-6
"""Even with no training an edge may switch, or contrary evidence would be impossible."""


@dataclass(frozen=True)
class Setting:
    """What a prior knows of a series."""

    layout: Layout
    intervals: Sequence[float]
    """The training between checkpoints. Rates are per unit of it."""
    exposure: Tensor | None = None
    """[interval, feature]: each feature's share of the training, less the features' mean."""

    def __post_init__(self) -> None:
        if not all(0 <= each < np.inf for each in self.intervals):
            raise InputError(f"intervals must be finite and at least 0; got {list(self.intervals)}")

    def of(self, features: slice | Tensor) -> "Setting":
        return self if self.exposure is None else replace(self, exposure=self.exposure[:, features])

    @cached_property
    def neighbours(self) -> Tensor:
        """[2, component, component]: averages over the earlier layers, and over the others of the same layer."""
        layers = torch.tensor([component.layer for component in self.layout.components])
        same = (layers == layers[:, None]).fill_diagonal_(False)
        members = torch.stack([layers < layers[:, None], same]).float()
        return members / members.sum(2, keepdim=True).clamp_min(1)


@dataclass(frozen=True)
class Dynamics(ABC):
    name: ClassVar[str]
    LEARNED: ClassVar[Bounds]
    SHAPING: ClassVar[tuple[str, ...]] = ()
    """The fields that change a chain, and not just how common each rate is."""

    @abstractmethod
    def log_rate(self, score: np.ndarray) -> np.ndarray:
        """The quantile of log λ at a normal score."""

    @abstractmethod
    def log_rate_density(self, log_rate: np.ndarray) -> np.ndarray:
        """Its log, up to a constant."""

    @abstractmethod
    def stationary(self, prevalence: Tensor, rate: Tensor) -> Tensor:
        """The share of the time that an edge is on in the long run."""

    @abstractmethod
    def persistence(self, prevalence: Tensor, rate: Tensor) -> Tensor:
        """The probability that an edge that is on is on after a unit interval."""

    @abstractmethod
    def chain(self, setting: Setting, prevalence: Tensor, rate: Tensor, ratio: Tensor) -> Chain: ...

    @abstractmethod
    def sample(self, setting: Setting, prevalence: Tensor, rate: Tensor, rng: np.random.Generator) -> Tensor:
        """A [step, component, feature] mask, from [component, feature] prevalences and [feature] rates."""


@dataclass(frozen=True)
class LogNormalRates(Dynamics):
    rate: float = 0.1
    """The median λ."""
    rate_spread: float = 1.2
    """The standard deviation of log λ."""
    LEARNED: ClassVar[Bounds] = {"rate": (1e-4, 20), "rate_spread": (0.15, 3)}

    def __post_init__(self) -> None:
        require_positive(rate=self.rate, rate_spread=self.rate_spread + 1e-300)

    def log_rate(self, score: np.ndarray) -> np.ndarray:
        return np.log(self.rate) + self.rate_spread * score

    def log_rate_density(self, log_rate: np.ndarray) -> np.ndarray:
        return -0.5 * ((log_rate - np.log(self.rate)) / max(self.rate_spread, 1e-9)) ** 2


@dataclass(frozen=True)
class TwoState(Dynamics):
    """An edge starts at π. Over an interval Δ it is kept with probability exp(−speed · Δ), or else drawn anew."""

    @abstractmethod
    def _law(self, prevalence: Tensor, rate: Tensor, push: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """What it is drawn from, and the speed."""

    def _push(self, setting: Setting, step: int, last: Tensor) -> Tensor | None:
        """What the [component, feature] mask at a step adds to the logit of the next."""
        return None

    def stationary(self, prevalence: Tensor, rate: Tensor) -> Tensor:
        return self._law(prevalence, rate)[0]

    def persistence(self, prevalence: Tensor, rate: Tensor) -> Tensor:
        return torch.add(*_move(*self._law(prevalence, rate), 1))

    def chain(self, setting: Setting, prevalence: Tensor, rate: Tensor, ratio: Tensor) -> Chain:
        law = self._law(prevalence, rate)

        def transition(step: int) -> tuple[Tensor, Tensor]:
            # The other edges enter as a mean field: each by its own evidence, at even odds.
            push = self._push(setting, step, ratio[step] / (1 + ratio[step])) if self.SHAPING else None
            return _move(*(law if push is None else self._law(prevalence, rate, push)), setting.intervals[step])

        return TwoStateChain(prevalence, transition)

    def sample(self, setting: Setting, prevalence: Tensor, rate: Tensor, rng: np.random.Generator) -> Tensor:
        masks = [torch.from_numpy(rng.random(prevalence.shape)) < prevalence]
        for step, interval in enumerate(setting.intervals):
            last = masks[-1].to(prevalence)
            turn_on, keep = _move(*self._law(prevalence, rate, self._push(setting, step, last)), interval)
            masks.append(torch.from_numpy(rng.random(prevalence.shape)) < turn_on + keep * last)
        return torch.stack(masks)


def _move(target: Tensor, speed: Tensor, interval: float) -> tuple[Tensor, Tensor]:
    keep = (speed * -interval).exp_().clamp_max_(1 - _LEAST_CHANGE)
    return torch.addcmul(target, target, keep, value=-1), keep


def _law_of_unit_step(turn_on: Tensor, stay: Tensor) -> tuple[Tensor, Tensor]:
    """Exact where being on makes staying on likelier. Otherwise only the stationary share is."""
    target = (turn_on / (1 - stay + turn_on).clamp_min(1e-12)).clamp_max(1 - _LEAST_CHANGE)
    return target, -(stay - turn_on).clamp_min(1e-9).log()


@dataclass(frozen=True)
class Refresh(LogNormalRates, TwoState):
    """Drawn anew from π at the rate λ."""

    name = "refresh"

    def _law(self, prevalence: Tensor, rate: Tensor, push: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return prevalence, rate


@dataclass(frozen=True)
class MarkovBuffet(TwoState):
    """Turns on with probability π, and stays on with exp(−λ) ~ Beta(stay, leave)."""

    stay: float = 10.0
    leave: float = 1.0
    name = "markov"
    LEARNED: ClassVar[Bounds] = {"stay": (0.1, 2000), "leave": (0.2, 50)}

    def __post_init__(self) -> None:
        require_positive(**vars(self))

    def log_rate(self, score: np.ndarray) -> np.ndarray:
        return np.log(-np.log1p(-betaincinv(self.leave, self.stay, ndtr(score)).clip(1e-12, 1 - 1e-12)))

    def log_rate_density(self, log_rate: np.ndarray) -> np.ndarray:
        rate = np.exp(log_rate)
        return log_rate - self.stay * rate + (self.leave - 1) * np.log(-np.expm1(-rate))

    def _law(self, prevalence: Tensor, rate: Tensor, push: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return _law_of_unit_step(prevalence, (-rate).exp())


@dataclass(frozen=True)
class Sticky(TwoState):
    """logit P(on) = logit π + stickiness · B + the last mask in earlier layers and in this one + exposure."""

    stickiness: float = 4.0
    upstream: float = 0.0
    layer: float = 0.0
    exposure: float = 0.0
    name = "sticky"
    LEARNED: ClassVar[Bounds] = {"stickiness": (0.01, 14)} | dict.fromkeys(("upstream", "layer", "exposure"), (-8, 8))
    SHAPING = tuple(LEARNED)

    def __post_init__(self) -> None:
        require_positive(stickiness=self.stickiness + 1e-300)

    def log_rate(self, score: np.ndarray) -> np.ndarray:
        return np.zeros_like(score)

    def log_rate_density(self, log_rate: np.ndarray) -> np.ndarray:
        return np.zeros_like(log_rate)

    def _law(self, prevalence: Tensor, rate: Tensor, push: Tensor | None = None) -> tuple[Tensor, Tensor]:
        logit = prevalence.logit() if push is None else prevalence.logit() + push
        return _law_of_unit_step(logit.sigmoid(), (logit + self.stickiness).sigmoid())

    def _push(self, setting: Setting, step: int, last: Tensor) -> Tensor | None:
        upstream, layer = setting.neighbours.to(last)
        push = (self.upstream * upstream + self.layer * layer) @ last
        return push if setting.exposure is None else push + self.exposure * setting.exposure[step].to(last)


@dataclass(frozen=True)
class DependentBuffet(LogNormalRates):
    """On while a Gaussian process, with correlation exp(−λΔ), is below the quantile of π."""

    rate: float = 0.02
    name = "dependent"

    def stationary(self, prevalence: Tensor, rate: Tensor) -> Tensor:
        return prevalence

    def persistence(self, prevalence: Tensor, rate: Tensor) -> Tensor:
        cut = ndtri(prevalence.double().numpy())
        return torch.as_tensor(_both_below(cut, cut, np.exp(-rate.double().numpy()))) / prevalence

    def chain(self, setting: Setting, prevalence: Tensor, rate: Tensor, ratio: Tensor) -> Chain:
        """For [point, 1, 1] arguments. The latent value's bins end at the prevalences, so every cut is exact."""
        cuts, (rates, which) = prevalence.unique(), rate.flatten().unique(return_inverse=True)
        ends = torch.cat([cuts, cuts.new_ones(1)])

        @cache
        def across(interval: float) -> Tensor:
            correlation = np.exp(-(rates.cpu().double().numpy() * interval).clip(_LEAST_CHANGE**2))
            return torch.from_numpy(_bin_transitions(cuts.cpu().double().numpy(), correlation)).to(ratio)[which]

        start, held = ends.diff(prepend=ends.new_zeros(1)), (ends <= prevalence[..., None]).to(ratio)
        return LatentChain(start, held, lambda step: across(setting.intervals[step]))

    def sample(self, setting: Setting, prevalence: Tensor, rate: Tensor, rng: np.random.Generator) -> Tensor:
        latent = rng.standard_normal((len(setting.intervals) + 1, *prevalence.shape))
        for step, interval in enumerate(setting.intervals):
            correlation = np.exp(-rate.numpy() * interval)
            latent[step + 1] = correlation * latent[step] + np.sqrt(1 - correlation**2) * latent[step + 1]
        return torch.from_numpy(ndtr(latent)) < prevalence


def _both_below(first: np.ndarray, second: np.ndarray, correlation: np.ndarray) -> np.ndarray:
    """The bivariate normal distribution function, by Owen's T."""
    first, second = (np.where(each == 0, 1e-12, each) for each in (first, second))
    spread = np.sqrt(1 - correlation**2)
    tails = sum(owens_t(x, (y - correlation * x) / (x * spread)) for x, y in ((first, second), (second, first)))
    return (ndtr(first) + ndtr(second) - (first * second < 0)) / 2 - tails


def _bin_transitions(cuts: np.ndarray, correlation: np.ndarray) -> np.ndarray:
    """[correlation, bin, next bin], for the bins between these quantiles."""
    ends = np.r_[-9, ndtri(cuts), 9]
    joint = np.diff(np.diff(_both_below(ends[:, None], ends, correlation[:, None, None]), axis=1), axis=2).clip(0)
    return (1 - _LEAST_CHANGE) * joint / joint.sum(2, keepdims=True) + _LEAST_CHANGE * np.diff(ndtr(ends))
