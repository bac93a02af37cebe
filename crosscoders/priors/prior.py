"""A whole prior: an allocation, the layer hierarchy, and dynamics.

π_k ~ the allocation      π_gk ~ Beta(c π_k, c (1 − π_k)) for g = (layer, kind)      B_0ck ~ Bernoulli(π_gk)
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from scipy.special import betainc, expit, gammaln, logsumexp
from torch import Tensor

from crosscoders.data.layout import Layout
from crosscoders.errors import InputError
from crosscoders.priors.allocation import Allocation, Finite, OneParameter, StickBreaking, require_positive
from crosscoders.priors.dynamics import DependentBuffet, Dynamics, MarkovBuffet, Refresh, Setting, Sticky

ALLOCATIONS = {each.name: each for each in (Finite, OneParameter, StickBreaking)}
DYNAMICS: dict[str, type[Dynamics]] = {each.name: each for each in (Refresh, MarkovBuffet, DependentBuffet, Sticky)}
_FINE_LOGITS = np.linspace(-20, 20, 2001)
_SUMMARY_LOGITS = np.linspace(-20, 12, 161)
_SUMMARY_SCORES = np.linspace(-4, 4, 33)


def bin_ends(logits: np.ndarray) -> np.ndarray:
    """Of the bins of prevalence about a grid."""
    return np.r_[0, expit((logits[1:] + logits[:-1]) / 2), 1]


def groups_of(layout: Layout) -> tuple[list[str], np.ndarray]:
    """Each (layer, kind) group's kind, and each component's group."""
    groups = sorted({(component.layer, component.kind) for component in layout.components})
    return [kind for _, kind in groups], np.array([groups.index((c.layer, c.kind)) for c in layout.components])


@dataclass(frozen=True)
class Counts:
    """Expected at the first step."""

    occupied: float
    """Features that some component holds."""
    per_component: float
    dropped: float
    """How many more would be occupied without the truncation."""


@dataclass(frozen=True)
class Prior:
    allocation: Allocation
    concentration: Mapping[str, float] | None = None
    """c for each kind of component. None is the flat prior, in which π_gk = π_k."""
    dynamics: Dynamics = field(default_factory=Refresh)

    def __post_init__(self) -> None:
        require_positive(**{f"the concentration of {kind}": c for kind, c in (self.concentration or {}).items()})

    def _concentrations(self, kinds: list[str]) -> np.ndarray:
        assert self.concentration is not None
        if missing := set(kinds) - set(self.concentration):
            raise InputError(f"the prior has no concentration for the kind {missing.pop()!r}")
        return np.array([self.concentration[kind] for kind in kinds])[:, None]

    def links(self, kinds: list[str], logits: np.ndarray) -> np.ndarray:
        """[group, π_k, π_gk]: P(π_gk | π_k) on a grid."""
        if self.concentration is None:
            return np.stack([np.eye(len(logits))] * len(kinds))
        c, shared = self._concentrations(kinds)[..., None], expit(logits)[:, None]
        return np.diff(betainc(c * shared, c * (1 - shared), bin_ends(logits))).clip(1e-12)

    def sample_prevalences(self, layout: Layout, rng: np.random.Generator) -> np.ndarray:
        """[component, feature]: each one's group's π_gk."""
        (kinds, group_of), shared = groups_of(layout), self.allocation.sample(rng).clip(1e-300, 1 - 1e-15)
        if self.concentration is None:
            return np.tile(shared, (len(group_of), 1))
        c = self._concentrations(kinds)
        return rng.beta(c * shared, c * (1 - shared))[group_of]

    def sample(self, setting: Setting, rng: np.random.Generator) -> Tensor:
        """A [step, component, feature] mask."""
        prevalence = self.sample_prevalences(setting.layout, rng)
        rate = np.exp(self.dynamics.log_rate(rng.standard_normal(self.allocation.features)))
        return self.dynamics.sample(setting, torch.from_numpy(prevalence), torch.from_numpy(rate), rng)

    def log_probability(self, mask: np.ndarray, layout: Layout) -> float:
        """Of a first step's [component, feature] mask, with its features in random order."""
        if mask.shape != (shape := (len(layout.components), self.allocation.features)):
            raise InputError(f"the mask must be [component, feature], {shape}; got {mask.shape}")
        columns, counts = np.unique(np.asarray(mask, bool).T, axis=0, return_counts=True)
        likelihood = np.array([self._log_column(column, layout) for column in columns])
        peaks, masses = (
            likelihood.max(1, keepdims=True),
            np.diff(self.allocation.independent_cdfs(bin_ends(_FINE_LOGITS))),
        )
        by_case = counts @ (np.log((np.exp(likelihood - peaks) @ masses.T).clip(1e-300)) + peaks)
        return float(logsumexp(by_case) - np.log(len(by_case)))

    def _log_column(self, column: np.ndarray, layout: Layout) -> np.ndarray:
        """log P(one feature's [component] mask | π_k), on the fine grid."""
        (kinds, group_of), on, off = groups_of(layout), expit(_FINE_LOGITS), expit(-_FINE_LOGITS)
        held, lacking = (np.bincount(group_of, each)[:, None] for each in (column, ~column))
        if self.concentration is None:
            return held.sum() * np.log(on) + lacking.sum() * np.log(off)
        c = self._concentrations(kinds)
        return (_log_rising(c * on, held) + _log_rising(c * off, lacking) - _log_rising(c, held + lacking)).sum(0)

    def counts(self, layout: Layout) -> Counts:
        shared, ends = expit(_FINE_LOGITS), bin_ends(_FINE_LOGITS)
        taken = -np.expm1(self._log_column(np.zeros(len(layout.components), bool), layout))
        features = self.allocation.features * np.diff(self.allocation.cdf(ends))
        occupied = float(features @ taken)
        dropped = max(self.allocation.untruncated(ends, taken / shared) - occupied, 0.0)
        return Counts(occupied, float(features @ shared), dropped)

    def long_run(self, layout: Layout) -> dict[str, float]:
        """The share of edges that are on in the long run, and of those the share kept over a unit interval.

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
        own = {"a": self.allocation.a} if isinstance(self.allocation, Finite) else {}
        return {
            **{"allocation": self.allocation.name, **asdict(self.allocation), **own},
            **{"concentration": self.concentration, **asdict(self.counts(layout))},
            **{"dynamics": self.dynamics.name, **asdict(self.dynamics), **self.long_run(layout)},
        }


def _log_rising(start: np.ndarray, count: np.ndarray) -> np.ndarray:
    """log start (start + 1) ⋯, with `count` factors."""
    return gammaln(start + count) - gammaln(start)


@dataclass(frozen=True)
class Family:
    """The form of a prior. Its numbers are learned."""

    allocation: str = "finite"
    hierarchy: bool = True
    dynamics: str = "markov"

    def __post_init__(self) -> None:
        for name, known in ("allocation", ALLOCATIONS), ("dynamics", DYNAMICS):
            if getattr(self, name) not in known:
                raise InputError(f"{name} must be one of {', '.join(known)}; got {getattr(self, name)!r}")

    def guess(self, layout: Layout, features: int) -> Prior:
        """A place to start learning from."""
        concentration = dict.fromkeys(sorted(set(groups_of(layout)[0])), 5.0) if self.hierarchy else None
        return Prior(ALLOCATIONS[self.allocation](features, features / 3), concentration, DYNAMICS[self.dynamics]())
