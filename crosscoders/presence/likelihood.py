"""What a measured strength says about the true one being over the threshold."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

_BINS_PER_OCTAVE = 2
_OCTAVES_BELOW, _OCTAVES_ABOVE = 8, 7
_SAMPLE = 2**14
_EM_STEPS = 60
_SURE = 1e-6
_ERROR_OCTAVES = 6
_LOGISTIC_WIDTH = 0.62
_BORROWED = 5
"""Measurements' worth of the overall histogram that each size of error gets."""
_CHUNK = 2**15
_TABLE_SHAPE, _TABLE_ERRORS, _TABLE_REACH = (128, 1024), (2.0 ** -(_OCTAVES_BELOW + 1), 500.0), 9.0
_MOST_DIRECT = 2**18
# Errors from eight folds have heavier tails than a normal's, so no measurement is taken as certain.
_MOST_EVIDENCE = 12.0


@dataclass(frozen=True)
class Evidence:
    log_ratio: Tensor
    """log L₁/L₀ for the chain's state."""
    above_if_off: Tensor
    """The probability that the true strength reaches the threshold, given the state."""
    above_if_on: Tensor
    odds: float
    """The log odds of the chain's state among all edges."""

    def log_odds(self, on: Tensor) -> Tensor:
        """Of B = 1, from the probability that the chain is on."""
        return torch.lerp(self.above_if_off, self.above_if_on, on).logit_(eps=_SURE)

    @property
    def alone(self) -> Tensor:
        """The log odds of B = 1 from each measurement alone."""
        return self.log_odds((self.log_ratio + self.odds).sigmoid_())


@dataclass(frozen=True)
class StrengthDensity:
    """Histograms of true strengths, in units of the threshold and with an edge at 1, for each size of standard error.

    A stronger edge has a larger error. One histogram for all would pull every noisy edge toward the many weak ones.
    """

    edges: Tensor
    masses: Tensor
    """[size of error, bin], summing to 1."""

    @classmethod
    def fit(cls, value: Tensor, error: Tensor, generator: torch.Generator) -> "StrengthDensity":
        """Deconvolve the measurements by EM."""
        octaves = torch.arange(-_OCTAVES_BELOW * _BINS_PER_OCTAVE, _OCTAVES_ABOVE * _BINS_PER_OCTAVE + 1)
        edges = torch.cat([torch.zeros(1), 2 ** (octaves / _BINS_PER_OCTAVE)]).to(value.device).double()
        chosen = torch.randint(value.numel(), (_SAMPLE,), generator=generator).to(value.device)
        value, error = value.flatten()[chosen], error.flatten()[chosen]
        likelihood, sizes = _bin_likelihood(value, error, edges), _sizes(error)
        masses = torch.ones(sizes.shape[1], len(edges) - 1).to(edges)
        for _ in range(_EM_STEPS):
            posterior = likelihood * (sizes @ (masses / masses.sum(1, keepdim=True)))
            masses = sizes.T @ (posterior / posterior.sum(1, keepdim=True))
            masses += _BORROWED * (masses.sum(0) + 1) / (masses.sum() + masses.shape[1])
        return cls(edges, masses / masses.sum())

    def evidence(self, value: Tensor, error: Tensor, overlap: float = 0.0) -> Evidence:
        """Integrate each measurement's likelihood over the strengths that each state of the chain gives.

        With no overlap, a state gives only its own side of the threshold. But real strengths drift across it,
        so a precise measurement just over must outweigh neighbours that were under. The states therefore share
        the strengths within about `overlap` octaves of the threshold.
        """
        octaves = ((self.edges[1:] + self.edges[:-1]) / 2).log2()
        above = (octaves > 0).double()
        on = torch.sigmoid(octaves / overlap) if overlap else above
        states = torch.stack([1 - on, on], dim=1)
        shares = self.masses.sum(0) @ states
        states /= shares
        weights = torch.cat([states, states * above[:, None]], dim=1)

        def integrate(values: Tensor, errors: Tensor) -> Tensor:
            results = []
            for chunk in zip(values.flatten().split(_CHUNK), errors.flatten().split(_CHUNK), strict=True):
                likelihood, part_above = (
                    _bin_likelihood(*chunk, self.edges) * (_sizes(chunk[1]) @ self.masses) @ weights
                ).split(2, dim=1)
                log_ratio = likelihood.log().diff().clamp(-_MOST_EVIDENCE, _MOST_EVIDENCE)
                results.append(torch.cat([log_ratio, part_above / likelihood], dim=1).float())
            return torch.cat(results).T.reshape(3, *values.shape)

        log_ratio, if_off, if_on = (
            _interpolate(integrate, value, error) if value.numel() > _MOST_DIRECT else integrate(value, error)
        )
        return Evidence(log_ratio, if_off, if_on, float(shares.log().diff()))


def _interpolate(function: Callable[[Tensor, Tensor], Tensor], value: Tensor, error: Tensor) -> Tensor:
    """From a table over log error and a distance from the threshold that is finest near it and near zero."""
    low, high = (math.log(each) for each in _TABLE_ERRORS)

    def origin_and_unit(errors: Tensor) -> tuple[Tensor, Tensor]:
        return errors.reciprocal().asinh(), errors / (1 + errors.square()).sqrt()

    errors = torch.linspace(low, high, _TABLE_SHAPE[0]).to(value).exp()[:, None].expand(_TABLE_SHAPE)
    distances, (origin, unit) = torch.linspace(-1, 1, _TABLE_SHAPE[1]).to(value), origin_and_unit(errors)
    table = function(errors * (origin + unit * (_TABLE_REACH * distances).sinh()).clamp(-30, 30).sinh(), errors)[None]
    results = []
    for values, errors in zip(value.flatten().split(4 * _CHUNK), error.flatten().split(4 * _CHUNK), strict=True):
        errors = errors.clamp(*_TABLE_ERRORS)
        origin, unit = origin_and_unit(errors)
        distance = (((values / errors).asinh_() - origin) / unit).asinh_() / _TABLE_REACH
        places = torch.stack([distance, (errors.log() - low) * (2 / (high - low)) - 1], dim=1).float()
        results.append(grid_sample(table, places[None, None], padding_mode="border", align_corners=True)[0, :, 0])
    return torch.cat(results, dim=1).view(3, *value.shape)


def _sizes(error: Tensor) -> Tensor:
    """[measurement, size]: each error's share in the two sizes nearest to it."""
    octaves = error.double().clamp(2.0**-_ERROR_OCTAVES, 2.0**_ERROR_OCTAVES).log2()
    return (1 - (octaves[:, None] - torch.arange(-_ERROR_OCTAVES, _ERROR_OCTAVES + 1).to(octaves)).abs()).clamp_min(0)


def _bin_likelihood(value: Tensor, error: Tensor, edges: Tensor) -> Tensor:
    """[measurement, bin]: the likelihood, averaged over each bin.

    A strength is a square, so its error grows with its root. The error is itself estimated from eight folds, which
    gives tails like a logistic's.
    """
    error = error.double().clamp_min(float(edges[1]) / 2)[:, None]
    value = torch.maximum(value.double()[:, None], -3 * error).clamp_max(float(edges[-1]))
    clipped = value.clamp_min(0)
    distance = 2 * (((edges + error) * (clipped + error)).sqrt() - clipped - error) + clipped - value
    return torch.sigmoid(distance / (_LOGISTIC_WIDTH * error)).diff().div_(edges.diff()) + 1e-30
