"""Inference over masks, summed on a grid of rates λ_k and prevalences π_gk.

Given those each edge is a chain. So one table of the chains' likelihoods over the grid gives the posterior, and the
marginal likelihood of most hyperparameters, without another pass over time.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import expit, log_softmax
from torch import Tensor

from crosscoders.errors import InputError
from crosscoders.priors.chains import Chain, Filtered, Smoothed, draw_index
from crosscoders.priors.dynamics import Dynamics, Setting, TwoState
from crosscoders.priors.prior import Prior, bin_ends, groups_of

_LOGITS = np.array([-10, -7, -5.3, -4.1, -3.1, -2.3, -1.6, -1, -0.4, 0.2, 0.8, 1.5, 2.3, 3.3, 4.7, 7.5])
_SCORES = np.linspace(-2, 2, 5)
_MOST_EVIDENCE, _LEAST_LOG = 14.0, -600
_CHUNK_NUMBERS = {"cpu": 2**18, "cuda": 2**24}
_NUMBERS_OVER_ALL_STEPS = 2**27
_EXACT_EDGE_STEPS, _THINNED_POINTS = 4_000_000, 12


@dataclass(frozen=True)
class RateGrid:
    centre: float
    width: float

    @classmethod
    def about(cls, dynamics: Dynamics) -> "RateGrid":
        low, high = dynamics.log_rate(np.array([-2.0, 2.0]))
        return cls((low + high) / 2, (high - low) / 4)

    @property
    def log_rates(self) -> np.ndarray:
        return self.centre + (self.width * _SCORES if self.width else np.zeros(1))


@dataclass(frozen=True)
class Table:
    """The likelihood of each group's evidence at each point of the grid."""

    scaled: Tensor
    """[group, feature, rate, prevalence], with a peak of 1."""
    log_peaks: Tensor
    """[feature]: the sum of the logs of the groups' peaks."""


class MaskModel:
    """A prior on one series. `evidence` is log L₁/L₀ as [step, component, feature], on any device."""

    def __init__(self, prior: Prior, setting: Setting, grid: RateGrid | None = None) -> None:
        self.prior, self.setting = prior, setting
        kinds, group_of = groups_of(setting.layout)
        self._group_of = torch.from_numpy(group_of)
        self._log_rates = (grid or RateGrid.about(prior.dynamics)).log_rates
        shared = np.diff(prior.allocation.cdf(bin_ends(_LOGITS))).clip(1e-30)
        rates = log_softmax(prior.dynamics.log_rate_density(self._log_rates))
        self._log_prior = torch.from_numpy(rates[:, None] + np.log(shared))
        self._links = torch.from_numpy(prior.links(kinds, _LOGITS))

    def log_likelihood(self, evidence: Tensor) -> Tensor:
        """[feature], relative to a mask that is always off. With evidence of ±14 it scores a known mask."""
        return self.log_likelihood_of(self.pooled(self.table(evidence)))

    def table(self, evidence: Tensor) -> Table:
        tables = [self._table(self._chain(*each).log_likelihood(each[1])) for each in self._chunks(evidence)]
        return Table(torch.cat([each.scaled for each in tables], 1), torch.cat([each.log_peaks for each in tables]))

    def pooled(self, table: Table) -> Table:
        """With each group's own prevalence summed out, which leaves one group. It depends on the concentrations."""
        logs = self._messages(table).log_().sum(0, keepdim=True)
        peaks = logs.amax((0, 2, 3))
        return Table((logs - peaks[:, None, None]).clamp_min_(_LEAST_LOG).exp_(), table.log_peaks + peaks)

    def log_likelihood_of(self, pooled: Table) -> Tensor:
        prior = self._log_prior.to(pooled.scaled).exp().flatten()
        return (pooled.scaled[0].flatten(1) @ prior).log_() + pooled.log_peaks

    def filter(self, evidence: Tensor) -> Filtered:
        """π and λ too are inferred from each step's past alone."""
        return Filtered(self._filter(evidence, first=0))

    def _filter(self, evidence: Tensor, first: int) -> Tensor:
        """The forward filter. Summing over the grid is its costliest part, so that is done only from `first` on."""
        results = []
        for setting, ratio in self._chunks(evidence):
            total, steps = ratio.new_zeros(()), []
            for step, (on, likelihood) in enumerate(self._chain(setting, ratio).filter(ratio)):
                total = total + likelihood.log()
                if step >= first:
                    steps.append((on * self._weights(total)).sum(0))
            results.append(torch.stack(steps))
        return torch.cat(results, 2).clamp_(0, 1)

    def predict(self, evidence: Tensor, interval: float, exposure: Tensor | None = None) -> Tensor:
        """[component, feature] after one more interval, with its [feature] exposure."""
        known = self.setting.exposure
        if known is not None:
            known = torch.cat([known, known.new_zeros(1, known.shape[1]) if exposure is None else exposure[None]])
        onward = MaskModel(
            self.prior, replace(self.setting, intervals=[*self.setting.intervals, interval], exposure=known)
        )
        return onward._filter(torch.cat([evidence, torch.zeros_like(evidence[:1])]), first=len(evidence))[0]

    def smooth(self, evidence: Tensor, exact: bool | None = None) -> Smoothed:
        """Unless `exact`, each edge is smoothed at a dozen points that stand for its posterior on the grid.

        By default that is done only where there is much evidence.
        """
        exact = evidence.numel() <= _EXACT_EDGE_STEPS if exact is None else exact
        results = []
        for setting, ratio in self._chunks(evidence):
            chain = self._chain(setting, ratio)
            weights = self._weights(chain.log_likelihood(ratio))
            if not exact and isinstance(self.prior.dynamics, TwoState):
                points, weights = _thin(weights)
                chain = self._chain(setting, ratio, points)
            results.append(torch.stack([(on * weights).sum(0) for on in chain.backward(ratio)][::-1]))
        return Smoothed(torch.cat(results, 2).clamp_(0, 1))

    def sample(self, evidence: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """[sample, step, component, feature] whole masks from the posterior. Each has its own draw of π and λ."""
        results = []
        for setting, ratio in self._chunks(evidence):
            whole = self._chain(setting, ratio)
            table, masks = self._table(whole.log_likelihood(ratio)), []
            shared, features = (
                self._joint(table)[0].flatten(1).softmax(1),
                torch.arange(ratio.shape[2]).to(ratio.device),
            )
            for _ in range(count):
                drawn = draw_index(shared, generator)
                rate, prevalence = drawn // len(_LOGITS), drawn % len(_LOGITS)
                own = draw_index(table.scaled[:, features, rate] * self._links.to(shared)[:, prevalence], generator)
                points = (rate * len(_LOGITS) + own)[self._group_of][None]
                if isinstance(self.prior.dynamics, TwoState):
                    path = list(self._chain(setting, ratio, points).backward(ratio, generator))
                else:
                    path = [on.gather(0, points) for on in whole.backward(ratio, generator)]
                masks.append(torch.cat(path[::-1]) > 0.5)
            results.append(torch.stack(masks))
        return torch.cat(results, 3)

    def _chunks(self, evidence: Tensor) -> Iterator[tuple[Setting, Tensor]]:
        """Likelihood ratios for as many features as keep one step's work in the cache."""
        expected = len(self.setting.intervals) + 1, len(self._group_of)
        if evidence.ndim != 3 or evidence.shape[:2] != expected:
            raise InputError(f"evidence must be [step, component, feature], from {expected}; got {evidence.shape}")
        per_feature = evidence.shape[1] * self._log_prior.numel()
        per_feature *= 1 if isinstance(self.prior.dynamics, TwoState) else len(_LOGITS) // 2
        numbers = _CHUNK_NUMBERS.get(evidence.device.type, _CHUNK_NUMBERS["cpu"])
        size = max(min(numbers, _NUMBERS_OVER_ALL_STEPS // len(evidence)) // per_feature, 1)
        for features in (slice(start, start + size) for start in range(0, evidence.shape[2], size)):
            yield self.setting.of(features), evidence[..., features].clamp(-_MOST_EVIDENCE, _MOST_EVIDENCE).exp_()

    def _chain(self, setting: Setting, ratio: Tensor, points: Tensor | None = None) -> Chain:
        """At every point of the grid, or at each edge's own [point, component, feature] ones."""
        grid = torch.from_numpy(np.stack(np.meshgrid(expit(_LOGITS), np.exp(self._log_rates)))).flatten(1).to(ratio)
        prevalence, rate = grid[..., None, None] if points is None else grid[:, points]
        return self.prior.dynamics.chain(setting, prevalence, rate, ratio)

    def _table(self, by_edge: Tensor) -> Table:
        """From [point, component, feature] log likelihoods."""
        members = (self._group_of == torch.arange(len(self._links))[:, None]).to(by_edge.device, torch.float64)
        logs = (members @ by_edge.double()).permute(1, 2, 0).contiguous()
        peaks = logs.amax(2, keepdim=True)
        return Table(
            (logs - peaks).clamp_min_(_LEAST_LOG).exp_().unflatten(2, self._log_prior.shape), peaks.sum((0, 2))
        )

    def _joint(self, table: Table) -> tuple[Tensor, Tensor]:
        """log P(evidence, λ_k, π_k) as [feature, rate, π_k] but for the peaks, and each group's factor in it."""
        messages = self._messages(table)
        return messages.log().sum(0) + self._log_prior.to(messages), messages

    def _messages(self, table: Table) -> Tensor:
        links = self._links.to(table.scaled)
        return (table.scaled.flatten(1, 2) @ links.mT).view_as(table.scaled).clamp_min_(1e-280)

    def _weights(self, by_edge: Tensor) -> Tensor:
        """[point, component, feature]: the posterior of each edge's λ_k and π_gk, from their log likelihoods."""
        table = self._table(by_edge)
        joint, messages = self._joint(table)
        shared = (joint - joint.logsumexp((1, 2), keepdim=True)).exp_()
        own = table.scaled * ((shared / messages).flatten(1, 2) @ self._links.to(shared)).view_as(messages)
        return own.flatten(2).to(by_edge).permute(2, 0, 1)[:, self._group_of].contiguous()


def _thin(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Evenly spaced quantiles of the root of the weights, so that unlikely points still count, and their weights."""
    roots = weights.sqrt()
    totals = roots.cumsum(0).permute(1, 2, 0).contiguous()
    quantiles = (torch.arange(_THINNED_POINTS).to(totals) + 0.5) / _THINNED_POINTS
    points = torch.searchsorted(totals, totals[..., -1:] * quantiles).permute(2, 0, 1).contiguous()
    chosen = roots.gather(0, points)
    return points, chosen / chosen.sum(0)
