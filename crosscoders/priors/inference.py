"""Inference over masks, summed on a grid of rates λ_k and prevalences π_gk.

Given those each edge is a chain. So one table of the chains' likelihoods over the grid gives the posterior, and the
marginal likelihood of most hyperparameters, without another pass over time.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from scipy.special import expit, log_softmax
from torch import Tensor

from crosscoders.errors import InputError
from crosscoders.priors.chains import Chain, Filtered, Smoothed, draw_index
from crosscoders.priors.dynamics import Dynamics, Setting, TwoState
from crosscoders.priors.prior import Prior, bin_ends, groups_of

_LOGITS = np.array([-10, -7, -5.3, -4.1, -3.1, -2.3, -1.6, -1, -0.4, 0.2, 0.8, 1.5, 2.3, 3.3, 4.7, 7.5])
"""The grid's prevalences, as logits. They lie closest near a half, and each one adds to the time of every pass."""
_SCORES = np.linspace(-2, 2, 5)
"""The grid's log rates, as normal scores. With the 16 prevalences they make 80 points."""
_MOST_EVIDENCE = 14.0
"""Evidence is clamped to this many nats, so that the chains' products of likelihoods fit in float32."""
_LEAST_LOG = -600
"""Log likelihoods stop this far below their peak, so that their exponentials do not underflow in float64."""
_CHUNK_NUMBERS = {"cpu": 2**18, "cuda": 2**24}
"""The numbers in one step of a chunk's chains: few enough for a CPU's cache, or enough to keep a GPU busy."""
_NUMBERS_OVER_ALL_STEPS = 2**27
"""The backward pass holds every step's state, so this bounds its memory on a long series."""
_EXACT_EDGE_STEPS = 4_000_000
"""By default, more evidence than this is smoothed on a thinned grid, which trades a little accuracy for time."""
_THINNED_POINTS = 12
"""This many points stand for each edge's posterior on a thinned grid."""


@dataclass(frozen=True)
class RateGrid:
    """Evenly spaced values of log λ, `width` apart. With no width there is only the centre."""

    centre: float
    width: float

    @classmethod
    def about(cls, dynamics: Dynamics) -> "RateGrid":
        """Span the dynamics' rates, to two standard deviations either side."""
        low, high = dynamics.log_rate(np.array([-2.0, 2.0]))
        return cls((low + high) / 2, (high - low) / 4)

    @property
    def log_rates(self) -> Float[np.ndarray, " rate"]:
        return self.centre + (self.width * _SCORES if self.width else np.zeros(1))


@dataclass(frozen=True)
class Table:
    """The likelihood of each group's evidence at each point of the grid."""

    scaled: Float[Tensor, "group feature rate prevalence"]
    """It is scaled to a peak of 1 for each group and feature."""
    log_peaks: Float[Tensor, " feature"]
    """The sum of the logs of the groups' peaks."""


class MaskModel:
    """A prior on one series, which infers the mask from evidence.

    `evidence` is log L₁/L₀, the log of how much likelier each measurement is if its edge is on, on any device. Every
    result averages over the posterior of the rates λ_k and the prevalences π_k and π_gk. By default the grid of rates
    spans those of the prior's dynamics.
    """

    def __init__(self, prior: Prior, setting: Setting, grid: RateGrid | None = None) -> None:
        self.prior = prior
        self.setting = setting
        kinds, group_of = groups_of(setting.layout)
        self._group_of = torch.from_numpy(group_of)
        self._log_rates = (grid or RateGrid.about(prior.dynamics)).log_rates
        prevalence_masses = np.diff(prior.allocation.cdf(bin_ends(_LOGITS))).clip(1e-30)
        log_rate_masses = log_softmax(prior.dynamics.log_rate_density(self._log_rates))
        self._log_prior = torch.from_numpy(log_rate_masses[:, None] + np.log(prevalence_masses))
        self._links = torch.from_numpy(prior.links(kinds, _LOGITS))

    def log_likelihood(self, evidence: Float[Tensor, "step component feature"]) -> Float[Tensor, " feature"]:
        """Return the log marginal likelihood, relative to a mask that is always off.

        With evidence of ±14 it scores a known mask.
        """
        return self.log_likelihood_of(self.pooled(self.table(evidence)))

    def table(self, evidence: Float[Tensor, "step component feature"]) -> Table:
        """Run the chains at every point of the grid. This is the only part of the likelihood that passes over time."""
        tables = [
            self._table(self._chain(setting, ratio).log_likelihood(ratio)) for setting, ratio in self._chunks(evidence)
        ]
        return Table(torch.cat([table.scaled for table in tables], 1), torch.cat([table.log_peaks for table in tables]))

    def pooled(self, table: Table) -> Table:
        """Sum out each group's own prevalence, which leaves one group. The result depends on the concentrations."""
        logs = self._messages(table).log_().sum(0, keepdim=True)
        peaks = logs.amax((0, 2, 3))
        return Table((logs - peaks[:, None, None]).clamp_min_(_LEAST_LOG).exp_(), table.log_peaks + peaks)

    def log_likelihood_of(self, pooled: Table) -> Float[Tensor, " feature"]:
        """Sum a pooled table over the prior of λ_k and π_k."""
        prior = self._log_prior.to(pooled.scaled).exp().flatten()
        likelihood = rearrange(pooled.scaled, "1 feature rate prevalence -> feature (rate prevalence)")
        return (likelihood @ prior).log_() + pooled.log_peaks

    def filter(self, evidence: Float[Tensor, "step component feature"]) -> Filtered:
        """Return the probability that each edge is on, given the evidence so far. π and λ too read no later step."""
        return Filtered(self._filter(evidence, first=0))

    def _filter(
        self, evidence: Float[Tensor, "step component feature"], first: int
    ) -> Float[Tensor, "later_step component feature"]:
        """Run the forward filter. Summing over the grid is its costliest part, so that is done only from `first` on."""
        chunks = []
        for setting, ratio in self._chunks(evidence):
            log_likelihood = ratio.new_zeros(())
            by_step = []
            for step, (on, likelihood) in enumerate(self._chain(setting, ratio).filter(ratio)):
                log_likelihood = log_likelihood + likelihood.log()
                if step >= first:
                    by_step.append((on * self._posterior(log_likelihood)).sum(0))
            chunks.append(torch.stack(by_step))
        return torch.cat(chunks, 2).clamp_(0, 1)

    def predict(
        self,
        evidence: Float[Tensor, "step component feature"],
        interval: float,
        exposure: Float[Tensor, " feature"] | None = None,
    ) -> Float[Tensor, "component feature"]:
        """Return the probability that each edge is on after one more interval, whose exposure is 0 by default."""
        exposures = self.setting.exposure
        if exposures is not None:
            coming = exposures.new_zeros(1, exposures.shape[1]) if exposure is None else exposure[None]
            exposures = torch.cat([exposures, coming])
        longer = replace(self.setting, intervals=[*self.setting.intervals, interval], exposure=exposures)
        padded = torch.cat([evidence, torch.zeros_like(evidence[:1])])
        return MaskModel(self.prior, longer)._filter(padded, first=len(evidence))[0]

    def smooth(self, evidence: Float[Tensor, "step component feature"], exact: bool | None = None) -> Smoothed:
        """Return the probability that each edge is on, given the evidence of all steps.

        Unless `exact`, each edge is smoothed at a dozen points that stand for its posterior on the grid. By default
        that is done only above 4 million edge-steps. The dependent buffet always uses the whole grid.
        """
        exact = evidence.numel() <= _EXACT_EDGE_STEPS if exact is None else exact
        chunks = []
        for setting, ratio in self._chunks(evidence):
            chain = self._chain(setting, ratio)
            weights = self._posterior(chain.log_likelihood(ratio))
            if not exact and isinstance(self.prior.dynamics, TwoState):
                points, weights = _thin(weights)
                chain = self._chain(setting, ratio, points)
            chunks.append(torch.stack([(on * weights).sum(0) for on in chain.backward(ratio)][::-1]))
        return Smoothed(torch.cat(chunks, 2).clamp_(0, 1))

    def sample(
        self, evidence: Float[Tensor, "step component feature"], count: int, generator: torch.Generator
    ) -> Bool[Tensor, "sample step component feature"]:
        """Draw `count` whole masks from the posterior. Each has its own draw of π and λ."""
        chunks = []
        for setting, ratio in self._chunks(evidence):
            whole_grid = self._chain(setting, ratio)
            table = self._table(whole_grid.log_likelihood(ratio))
            log_joint = self._log_joint(self._messages(table))
            shared = rearrange(log_joint, "feature rate prevalence -> feature (rate prevalence)").softmax(1)
            masks = []
            for _ in range(count):
                points = self._draw_points(table, shared, generator)
                if isinstance(self.prior.dynamics, TwoState):
                    path = list(self._chain(setting, ratio, points).backward(ratio, generator))
                else:
                    path = [on.gather(0, points) for on in whole_grid.backward(ratio, generator)]
                masks.append(torch.cat(path[::-1]) > 0.5)
            chunks.append(torch.stack(masks))
        return torch.cat(chunks, 3)

    def _draw_points(
        self, table: Table, shared: Float[Tensor, "feature point"], generator: torch.Generator
    ) -> Int[Tensor, "1 component feature"]:
        """Draw each feature's λ_k and π_k from their posterior `shared`, and then each group's π_gk."""
        drawn = draw_index(shared, generator)
        rate, prevalence = drawn // len(_LOGITS), drawn % len(_LOGITS)
        features = torch.arange(len(shared), device=shared.device)
        by_group = draw_index(table.scaled[:, features, rate] * self._links.to(shared)[:, prevalence], generator)
        return (rate * len(_LOGITS) + by_group)[self._group_of][None]

    def _chunks(
        self, evidence: Float[Tensor, "step component feature"]
    ) -> Iterator[tuple[Setting, Float[Tensor, "step component chunk"]]]:
        """Yield the setting and the likelihood ratios of as many features as keep one step's work in the cache."""
        expected = len(self.setting.intervals) + 1, len(self._group_of)
        if evidence.ndim != 3 or evidence.shape[:2] != expected:
            raise InputError(f"evidence must be [step, component, feature], from {expected}; got {evidence.shape}")
        per_feature = evidence.shape[1] * self._log_prior.numel()
        per_feature *= 1 if isinstance(self.prior.dynamics, TwoState) else len(_LOGITS) // 2
        numbers = _CHUNK_NUMBERS.get(evidence.device.type, _CHUNK_NUMBERS["cpu"])
        size = max(min(numbers, _NUMBERS_OVER_ALL_STEPS // len(evidence)) // per_feature, 1)
        for features in (slice(start, start + size) for start in range(0, evidence.shape[2], size)):
            yield self.setting.of(features), evidence[..., features].clamp(-_MOST_EVIDENCE, _MOST_EVIDENCE).exp_()

    def _chain(
        self,
        setting: Setting,
        ratio: Float[Tensor, "step component feature"],
        points: Int[Tensor, "point component feature"] | None = None,
    ) -> Chain:
        """Build the chains at every point of the grid, or at each edge's own `points`."""
        mesh = torch.from_numpy(np.stack(np.meshgrid(expit(_LOGITS), np.exp(self._log_rates))))
        grid = rearrange(mesh, "parameter rate prevalence -> parameter (rate prevalence)").to(ratio)
        prevalence, rate = grid[..., None, None] if points is None else grid[:, points]
        return self.prior.dynamics.chain(setting, prevalence, rate, ratio)

    def _table(self, log_likelihood: Float[Tensor, "point component feature"]) -> Table:
        """Sum the edges' log likelihoods within each group."""
        members = (self._group_of == torch.arange(len(self._links))[:, None]).to(log_likelihood.device, torch.float64)
        logs = rearrange(members @ log_likelihood.double(), "point group feature -> group feature point").contiguous()
        peaks = logs.amax(2, keepdim=True)
        scaled = rearrange(
            (logs - peaks).clamp_min_(_LEAST_LOG).exp_(),
            "group feature (rate prevalence) -> group feature rate prevalence",
            prevalence=len(_LOGITS),
        )
        return Table(scaled, peaks.sum((0, 2)))

    def _messages(self, table: Table) -> Float[Tensor, "group feature rate prevalence"]:
        """Return each group's likelihood at each λ_k and π_k, with its own π_gk summed out."""
        return _apply_links(table.scaled, self._links.to(table.scaled).mT).clamp_min_(1e-280)

    def _log_joint(
        self, messages: Float[Tensor, "group feature rate prevalence"]
    ) -> Float[Tensor, "feature rate prevalence"]:
        """Return log P(evidence, λ_k, π_k), but for the table's peaks."""
        return messages.log().sum(0) + self._log_prior.to(messages)

    def _posterior(
        self, log_likelihood: Float[Tensor, "point component feature"]
    ) -> Float[Tensor, "point component feature"]:
        """Return the posterior of each edge's λ_k and π_gk, from the edges' log likelihoods."""
        table = self._table(log_likelihood)
        messages = self._messages(table)
        log_joint = self._log_joint(messages)
        shared = (log_joint - log_joint.logsumexp((1, 2), keepdim=True)).exp_()
        # Dividing by a group's own message leaves what the prior and the other groups say.
        by_group = (table.scaled * _apply_links(shared / messages, self._links.to(shared))).to(log_likelihood)
        by_group = rearrange(by_group, "group feature rate prevalence -> (rate prevalence) group feature")
        return by_group[:, self._group_of].contiguous()


def _apply_links(
    weights: Float[Tensor, "group feature rate prevalence"], links: Float[Tensor, "group prevalence prevalence"]
) -> Float[Tensor, "group feature rate prevalence"]:
    rows = rearrange(weights, "group feature rate prevalence -> group (feature rate) prevalence")
    return (rows @ links).view_as(weights)


def _thin(
    weights: Float[Tensor, "point component feature"],
) -> tuple[Int[Tensor, "chosen component feature"], Float[Tensor, "chosen component feature"]]:
    """Choose a few points for each edge, and return them with their weights.

    They are evenly spaced quantiles of the root of the weights, so that unlikely points still count.
    """
    roots = weights.sqrt()
    totals = rearrange(roots.cumsum(0), "point component feature -> component feature point").contiguous()
    quantiles = (torch.arange(_THINNED_POINTS).to(totals) + 0.5) / _THINNED_POINTS
    points = torch.searchsorted(totals, totals[..., -1:] * quantiles)
    points = rearrange(points, "component feature chosen -> chosen component feature").contiguous()
    chosen = roots.gather(0, points)
    return points, chosen / chosen.sum(0)
