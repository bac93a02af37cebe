"""The layer-indexed hierarchical prior over masks, summed exactly on grids.

    π_k ~ Beta(a, b)      π_gk ~ Beta(c π_k, c (1 − π_k)) for g = (layer, kind)      log λ_k ~ Normal

Given π_gk and λ_k each edge is a refresh chain. So one table of the chains' likelihoods over
(λ, π_gk) gives the marginal likelihood of any hyperparameters without another pass over time.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import betainc, expit
from torch import Tensor

from crosscoders.chain import filter_chain, smooth_chain
from crosscoders.layout import Layout

_LOGITS = np.linspace(-6.4, 5.6, 16)
_PREVALENCES = expit(_LOGITS)
_PREVALENCE_EDGES = np.concatenate([[0], expit((_LOGITS[1:] + _LOGITS[:-1]) / 2), [1]])
_LOG_RATES = np.linspace(np.log(0.004), np.log(4), 7)
_CHUNK_NUMBERS = {"cpu": 2**21, "cuda": 2**26}


@dataclass(frozen=True)
class Prior:
    a: float
    b: float
    concentration: dict[str, float] | None
    """c for each kind of component. None is the flat prior, in which π_gk = π_k."""
    rate: float
    """The median λ, per mean interval between checkpoints."""
    rate_spread: float
    """The standard deviation of log λ."""


class MaskModel:
    """The prior's structure for one layout and one spacing of checkpoints."""

    def __init__(self, layout: Layout, intervals: Tensor, device: torch.device) -> None:
        groups = sorted({(component.layer, component.kind) for component in layout.components})
        self._kinds = [kind for _, kind in groups]
        self._group_of = torch.tensor([groups.index((c.layer, c.kind)) for c in layout.components], device=device)
        self._usual_interval = float(intervals.double().sum()) / max(len(intervals), 1)
        relative = intervals.double() / max(self._usual_interval, 1e-300)
        keep = torch.exp(-relative[:, None] * torch.from_numpy(_LOG_RATES).exp())
        # Inside, the axes are [step, rate, prevalence, component, feature].
        self._keep = keep.float().clamp_max(1 - 1e-6).to(device)[:, :, None, None, None]
        self._prevalence = torch.from_numpy(_PREVALENCES).float().to(device)[:, None, None]

    def learn(self, evidence: Tensor, hierarchy: bool = True) -> tuple[Prior, float]:
        """The prior that best explains [step, component, feature] evidence, and its log likelihood per feature."""
        table, peaks = (
            torch.cat(parts, dim=1) for parts in zip(*map(self._table, self._chunks(evidence)), strict=True)
        )
        kinds = sorted(set(self._kinds)) if hierarchy else []

        def unpack(logs: np.ndarray) -> Prior:
            a, b, rate, spread, *concentrations = np.exp(logs).tolist()
            return Prior(a, b, dict(zip(kinds, concentrations, strict=True)) or None, rate, spread)

        def loss(logs: np.ndarray) -> float:
            joint, _, _ = self._joint(table, unpack(logs))
            return -float(joint.logsumexp((1, 2)).mean())

        start = np.log([1, 3, 0.1, 1] + [5] * len(kinds))
        bounds = np.log([(0.02, 200), (0.02, 200), (0.002, 8), (0.3, 4)] + [(0.05, 500)] * len(kinds))
        best = minimize(loss, start, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-6})
        return unpack(best.x), float(peaks.sum(0).mean()) - best.fun

    def smooth(self, evidence: Tensor, prior: Prior) -> Tensor:
        """The probability that each chain is on, given all steps, as [step, component, feature]."""
        results = []
        for chunk in self._chunks(evidence):
            smoothed = smooth_chain(chunk[:, None, None], self._keep, self._prevalence)
            results.append(smoothed.probability.mul_(self._posterior(chunk, prior)).sum((1, 2)))
        return torch.cat(results, dim=2).clamp(0, 1)

    def predict(self, evidence: Tensor, prior: Prior, interval: float) -> Tensor:
        """[component, feature]: the probability that each chain is on, this long after the last step.

        With no interval in the past to measure it by, any counts as a usual one.
        """
        relative = interval / self._usual_interval if self._usual_interval else float(interval > 0)
        keep = torch.from_numpy(np.exp(-relative * np.exp(_LOG_RATES))).to(evidence)[:, None, None, None]
        results = []
        for chunk in self._chunks(evidence):
            odds = filter_chain(chunk[:, None, None], self._keep, self._prevalence).odds[-1]
            on = torch.lerp(self._prevalence, odds / (1 + odds), keep)
            results.append(on.mul_(self._posterior(chunk, prior)).sum((0, 1)))
        return torch.cat(results, dim=1).clamp(0, 1)

    def _posterior(self, evidence: Tensor, prior: Prior) -> Tensor:
        """[rate, prevalence, component, feature]: the weight of each point of an edge's grid."""
        table, _ = self._table(evidence)
        joint, messages, links = self._joint(table, prior)
        shared = (joint - joint.logsumexp((1, 2), keepdim=True)).exp()
        own = table * torch.einsum("gkrq,gqp->gkrp", shared / messages, links)
        return own.float()[self._group_of].permute(2, 3, 0, 1).contiguous()

    def _chunks(self, evidence: Tensor) -> Iterator[Tensor]:
        per_feature = evidence[..., 0].numel() * len(_LOG_RATES) * len(_PREVALENCES)
        size = _CHUNK_NUMBERS.get(evidence.device.type, _CHUNK_NUMBERS["cpu"]) // per_feature
        return (chunk.contiguous() for chunk in evidence.split(max(size, 1), dim=2))

    def _table(self, evidence: Tensor) -> tuple[Tensor, Tensor]:
        """[group, feature, rate, prevalence] likelihoods scaled to a peak of 1, and the logs of those peaks."""
        by_edge = filter_chain(evidence[:, None, None], self._keep, self._prevalence).log_likelihood
        groups = torch.arange(len(self._kinds), device=evidence.device)
        logs = torch.einsum("rpck,cg->gkrp", by_edge.double(), (self._group_of[:, None] == groups).double())
        peaks = logs.amax((2, 3), keepdim=True)
        return (logs - peaks).clamp_min(-600).exp().contiguous(), peaks

    def _joint(self, table: Tensor, prior: Prior) -> tuple[Tensor, Tensor, Tensor]:
        """log P(evidence, λ_k, π_k) as [feature, rate, π_k]; each group's factor in it; and P(π_gk | π_k)."""
        if prior.concentration is None:
            link = np.stack([np.eye(len(_PREVALENCES))] * len(self._kinds))
        else:
            c = np.array([prior.concentration[kind] for kind in self._kinds])[:, None, None]
            link = _beta_masses(c * _PREVALENCES[:, None], c * (1 - _PREVALENCES[:, None]))
        rates = -0.5 * ((_LOG_RATES - np.log(prior.rate)) / prior.rate_spread) ** 2
        log_prior = (rates - np.logaddexp.reduce(rates))[:, None] + np.log(_beta_masses(prior.a, prior.b))
        links = torch.from_numpy(link).to(table.device)
        messages = torch.einsum("gkrp,gqp->gkrq", table, links).clamp_min(1e-280)
        return messages.log().sum(0) + torch.from_numpy(log_prior).to(table.device), messages, links


def _beta_masses(a: np.ndarray | float, b: np.ndarray | float) -> np.ndarray:
    return np.maximum(np.diff(betainc(a, b, _PREVALENCE_EDGES)), 1e-12)
