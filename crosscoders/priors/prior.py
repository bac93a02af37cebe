"""A whole prior: an allocation, the layer hierarchy, and dynamics.

π_k ~ the allocation      π_gk ~ Beta(c π_k, c (1 − π_k)) for g = (layer, kind)      B_0ck ~ Bernoulli(π_gk)
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Real, Shaped
from scipy.special import betainc, expit, gammaln, logsumexp
from torch import Tensor

from crosscoders.data.layout import Layout
from crosscoders.errors import InputError
from crosscoders.priors.allocation import Allocation, Finite, OneParameter, StickBreaking, require_positive
from crosscoders.priors.dynamics import DependentBuffet, Dynamics, MarkovBuffet, Refresh, Setting, Sticky

ALLOCATIONS = {allocation.name: allocation for allocation in (Finite, OneParameter, StickBreaking)}
DYNAMICS: dict[str, type[Dynamics]] = {
    dynamics.name: dynamics for dynamics in (Refresh, MarkovBuffet, DependentBuffet, Sticky)
}
_FINE_LOGITS = np.linspace(-20, 20, 2001)
"""Counts and the probabilities of masks are summed over these prevalences. No chain is run, so many cost little."""
_SUMMARY_LOGITS, _SUMMARY_SCORES = np.linspace(-20, 12, 161), np.linspace(-4, 4, 33)
"""`long_run` sums over these prevalences and rates. They are fewer, because the hierarchy needs pairs of them."""
_FIRST_CONCENTRATION = 5.0
"""Learning starts from this c, which is the middle of its bounds on a log scale."""


def bin_ends(logits: Float[np.ndarray, " prevalence"]) -> Float[np.ndarray, " prevalence+1"]:
    """Return the prevalences that part the bins about a grid of logits, from 0 to 1."""
    return np.r_[0, expit((logits[1:] + logits[:-1]) / 2), 1]


def groups_of(layout: Layout) -> tuple[list[str], Int[np.ndarray, " component"]]:
    """Return each (layer, kind) group's kind, and each component's group."""
    keys = [(component.layer, component.kind) for component in layout.components]
    groups = sorted(set(keys))
    return [kind for _, kind in groups], np.array([groups.index(key) for key in keys])


@dataclass(frozen=True)
class Counts:
    """The numbers of features that a prior expects at the first step."""

    occupied: float
    """How many are held by some component."""
    per_component: float
    dropped: float
    """How many more would be occupied without the truncation."""


@dataclass(frozen=True)
class Prior:
    """A distribution over masks. By default it is flat, and its edges follow the refresh chain."""

    allocation: Allocation
    concentration: Mapping[str, float] | None = None
    """c for each kind of component. None is the flat prior, in which π_gk = π_k."""
    dynamics: Dynamics = field(default_factory=Refresh)

    def __post_init__(self) -> None:
        for kind, concentration in (self.concentration or {}).items():
            require_positive(**{f"the concentration of {kind}": concentration})

    def _concentrations(self, kinds: list[str]) -> Real[np.ndarray, "group 1"]:
        assert self.concentration is not None
        if missing := set(kinds) - set(self.concentration):
            raise InputError(f"the prior has no concentration for the kind {missing.pop()!r}")
        return np.array([self.concentration[kind] for kind in kinds])[:, None]

    def links(
        self, kinds: list[str], logits: Float[np.ndarray, " prevalence"]
    ) -> Float[np.ndarray, "group prevalence prevalence"]:
        """Return P(π_gk | π_k) on a grid, with a row for each π_k, for groups of these kinds."""
        if self.concentration is None:
            return np.stack([np.eye(len(logits))] * len(kinds))
        concentration = self._concentrations(kinds)[..., None]
        shared = expit(logits)[:, None]
        return np.diff(betainc(concentration * shared, concentration * (1 - shared), bin_ends(logits))).clip(1e-12)

    def sample_prevalences(self, layout: Layout, rng: np.random.Generator) -> Float[np.ndarray, "component feature"]:
        """Draw π_gk, and give each component that of its group."""
        kinds, group_of = groups_of(layout)
        shared = self.allocation.sample(rng).clip(1e-300, 1 - 1e-15)
        if self.concentration is None:
            return np.tile(shared, (len(group_of), 1))
        concentration = self._concentrations(kinds)
        return rng.beta(concentration * shared, concentration * (1 - shared))[group_of]

    def sample(self, setting: Setting, rng: np.random.Generator) -> Bool[Tensor, "step component feature"]:
        """Draw a mask."""
        prevalence = self.sample_prevalences(setting.layout, rng)
        rate = np.exp(self.dynamics.log_rate(rng.standard_normal(self.allocation.features)))
        return self.dynamics.sample(setting, torch.from_numpy(prevalence), torch.from_numpy(rate), rng)

    def log_probability(self, mask: Shaped[np.ndarray, "component feature"], layout: Layout) -> float:
        """Return the log probability of a first step's mask, with the features in random order."""
        if mask.shape != (shape := (len(layout.components), self.allocation.features)):
            raise InputError(f"the mask must be [component, feature], {shape}; got {mask.shape}")
        columns, counts = np.unique(np.asarray(mask, bool).T, axis=0, return_counts=True)
        log_likelihood = np.array([self._log_column(column, layout) for column in columns])
        peaks = log_likelihood.max(1, keepdims=True)
        masses = np.diff(self.allocation.independent_cdfs(bin_ends(_FINE_LOGITS)))
        by_case = counts @ (np.log((np.exp(log_likelihood - peaks) @ masses.T).clip(1e-300)) + peaks)
        return float(logsumexp(by_case) - np.log(len(by_case)))

    def _log_column(self, column: Bool[np.ndarray, " component"], layout: Layout) -> Float[np.ndarray, " prevalence"]:
        """Return log P(one feature's mask | π_k) on the fine grid. Under the hierarchy it is a beta-binomial's."""
        kinds, group_of = groups_of(layout)
        on, off = expit(_FINE_LOGITS), expit(-_FINE_LOGITS)
        held, lacking = np.bincount(group_of, column)[:, None], np.bincount(group_of, ~column)[:, None]
        if self.concentration is None:
            return held.sum() * np.log(on) + lacking.sum() * np.log(off)
        concentration = self._concentrations(kinds)
        by_group = _log_rising(concentration * on, held) + _log_rising(concentration * off, lacking)
        return (by_group - _log_rising(concentration, held + lacking)).sum(0)

    def counts(self, layout: Layout) -> Counts:
        shared = expit(_FINE_LOGITS)
        ends = bin_ends(_FINE_LOGITS)
        taken = -np.expm1(self._log_column(np.zeros(len(layout.components), bool), layout))
        features = self.allocation.features * np.diff(self.allocation.cdf(ends))
        occupied = float(features @ taken)
        dropped = max(self.allocation.untruncated(ends, taken / shared) - occupied, 0.0)
        return Counts(occupied, float(features @ shared), dropped)

    def long_run(self, layout: Layout) -> dict[str, float]:
        """Return the share of edges that are on in the long run, and of those the share kept over a unit interval.

        A sticky prior's terms for other edges and for exposure are left at zero.
        """
        kinds, group_of = groups_of(layout)
        masses = np.diff(self.allocation.cdf(bin_ends(_SUMMARY_LOGITS))) @ self.links(kinds, _SUMMARY_LOGITS)
        weights = torch.from_numpy(np.outer(np.exp(-(_SUMMARY_SCORES**2) / 2), masses[group_of].mean(0)))
        prevalence = torch.from_numpy(expit(_SUMMARY_LOGITS))
        rate = torch.from_numpy(np.exp(self.dynamics.log_rate(_SUMMARY_SCORES)))[:, None]
        on = weights * self.dynamics.stationary(prevalence, rate) / weights.sum()
        kept = on * self.dynamics.persistence(prevalence, rate)
        return {"stationary_prevalence": float(on.sum()), "persistence": float(kept.sum() / on.sum())}

    def describe(self, layout: Layout) -> dict[str, Any]:
        """Gather the prior's numbers, its expected counts and its long run, for a run's summary."""
        derived = {"a": self.allocation.a} if isinstance(self.allocation, Finite) else {}
        return {
            "allocation": self.allocation.name,
            **asdict(self.allocation),
            **derived,
            "concentration": self.concentration,
            **asdict(self.counts(layout)),
            "dynamics": self.dynamics.name,
            **asdict(self.dynamics),
            **self.long_run(layout),
        }


def _log_rising(
    start: Real[np.ndarray, "*#shape"], count: Float[np.ndarray, "*#shape"]
) -> Float[np.ndarray, "*#shape"]:
    """Return the log of start · (start + 1) ⋯, with `count` factors."""
    return gammaln(start + count) - gammaln(start)


@dataclass(frozen=True)
class Family:
    """The form of a prior, whose numbers are learned. docs/priors.md says when each choice misleads.

    `allocation` is a key of `ALLOCATIONS`, and `dynamics` is a key of `DYNAMICS`. With `hierarchy`, each (layer, kind)
    group has its own prevalence of each feature.
    """

    allocation: str = "finite"
    hierarchy: bool = True
    dynamics: str = "markov"

    def __post_init__(self) -> None:
        for name, known in ("allocation", ALLOCATIONS), ("dynamics", DYNAMICS):
            if getattr(self, name) not in known:
                raise InputError(f"{name} must be one of {', '.join(known)}; got {getattr(self, name)!r}")

    def guess(self, layout: Layout, features: int) -> Prior:
        """Return a prior of this form for `learn_prior` to start from."""
        kinds, _ = groups_of(layout)
        concentration = dict.fromkeys(sorted(set(kinds)), _FIRST_CONCENTRATION) if self.hierarchy else None
        return Prior(ALLOCATIONS[self.allocation](features, features / 3), concentration, DYNAMICS[self.dynamics]())
