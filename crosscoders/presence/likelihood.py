"""What a measured strength says about the true one being over the threshold. Both are in units of the threshold."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import grid_sample

_OCTAVES_BELOW, _OCTAVES_ABOVE = 8, 7
"""The histogram of true strengths reaches this far from the threshold. One more bin holds all that is weaker."""
_BINS_PER_OCTAVE = 2
"""Finer bins would follow the density more closely, with fewer measurements in each."""
_ERROR_OCTAVES = 6
"""Each octave of standard error has a histogram of its own, up to this far either side of the threshold."""
_MEASUREMENTS_FOR_DENSITY = 2**14
"""The histograms are fitted to a sample of this size, which trades their noise against time."""
_EM_STEPS = 60
"""More steps cost time and sharpen the histograms, their noise included."""
_BORROWED = 5
"""Each size of error gets this many measurements' worth of the overall histogram, so that a rare size has a shape."""
_LOGISTIC_WIDTH = 0.62
"""The scale of the logistic noise in standard errors, at which its peak is about as high as a normal's."""
_MOST_EVIDENCE = 12.0
"""Errors from eight folds have heavier tails than a normal's, so no measurement counts for more nats than this."""
_SURE = 1e-6
"""No probability comes nearer to 0 or 1, so that log odds are finite."""

_CHUNK = 2**15
"""This many measurements are integrated at once, which bounds the memory."""
_TABLE_SHAPE = (128, 1024)
"""The numbers of errors and of distances from the threshold in the table that stands in for many integrals."""
_TABLE_ERRORS = (2.0 ** -(_OCTAVES_BELOW + 1), 500.0)
"""The table's least and greatest errors. The least is the floor that the likelihood puts under any error."""
_TABLE_REACH = 9.0
"""The table's greatest distance from the threshold, on the asinh scale of `_interpolate`."""
_MOST_DIRECT = 2**18
"""Above this many measurements, which is twice the table's size, they are read from the table."""


@dataclass(frozen=True)
class Evidence:
    """What measurements say about the chain's hidden state Z, and about the mask B given that state."""

    log_ratio: Float[Tensor, "*shape"]
    """log L₁/L₀: how much likelier the measurement is if the chain is on."""
    above_if_off: Float[Tensor, "*shape"]
    """The probability that the true strength reaches the threshold, if the chain is off."""
    above_if_on: Float[Tensor, "*shape"]
    base_log_odds: float
    """The log odds that the chain is on, among all edges."""

    def log_odds(self, on: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """Return the log odds of B = 1, from the probability that the chain is on."""
        return torch.lerp(self.above_if_off, self.above_if_on, on).logit_(eps=_SURE)

    @property
    def alone(self) -> Float[Tensor, "*shape"]:
        """The log odds of B = 1 from each measurement alone."""
        return self.log_odds((self.log_ratio + self.base_log_odds).sigmoid_())


@dataclass(frozen=True)
class StrengthDensity:
    """Histograms of true strengths, one for each size of standard error. One bin ends at the threshold.

    A stronger edge has a larger error. One histogram for all would pull every noisy edge toward the many weak ones.
    """

    bin_ends: Float[Tensor, " end"]
    masses: Float[Tensor, "error_size bin"]
    """They sum to 1 over both axes."""

    @classmethod
    def fit(
        cls, value: Float[Tensor, "*shape"], error: Float[Tensor, "*shape"], generator: torch.Generator
    ) -> "StrengthDensity":
        """Deconvolve a random sample of the measurements by expectation-maximisation."""
        indices = torch.arange(-_OCTAVES_BELOW * _BINS_PER_OCTAVE, _OCTAVES_ABOVE * _BINS_PER_OCTAVE + 1)
        bin_ends = torch.cat([torch.zeros(1), 2 ** (indices / _BINS_PER_OCTAVE)]).to(value.device).double()
        chosen = torch.randint(value.numel(), (_MEASUREMENTS_FOR_DENSITY,), generator=generator).to(value.device)
        value, error = value.flatten()[chosen], error.flatten()[chosen]
        likelihood = _bin_likelihood(value, error, bin_ends)
        sizes = _error_sizes(error)
        masses = torch.ones(sizes.shape[1], len(bin_ends) - 1).to(bin_ends)
        for _ in range(_EM_STEPS):
            posterior = likelihood * (sizes @ (masses / masses.sum(1, keepdim=True)))
            masses = sizes.T @ (posterior / posterior.sum(1, keepdim=True))
            masses += _BORROWED * (masses.sum(0) + 1) / (masses.sum() + masses.shape[1])
        return cls(bin_ends, masses / masses.sum())

    def evidence(
        self, value: Float[Tensor, "*shape"], error: Float[Tensor, "*shape"], overlap: float = 0.0
    ) -> Evidence:
        """Integrate each measurement's likelihood over the strengths that each state of the chain gives.

        With no overlap, a state gives only its own side of the threshold. But real strengths drift across it,
        so a precise measurement just over must outweigh neighbours that were under. The states therefore share
        the strengths within about `overlap` octaves of the threshold.
        """
        octaves = ((self.bin_ends[1:] + self.bin_ends[:-1]) / 2).log2()
        above = (octaves > 0).double()
        on = torch.sigmoid(octaves / overlap) if overlap else above
        states = torch.stack([1 - on, on], dim=1)
        shares = self.masses.sum(0) @ states
        states /= shares
        weights = torch.cat([states, states * above[:, None]], dim=1)

        integrate = partial(self._integrate, weights)
        log_ratio, above_if_off, above_if_on = (
            _interpolate(integrate, value, error) if value.numel() > _MOST_DIRECT else integrate(value, error)
        )
        return Evidence(log_ratio, above_if_off, above_if_on, float(shares.log().diff()))

    def _integrate(
        self, weights: Float[Tensor, "bin 4"], value: Float[Tensor, "*shape"], error: Float[Tensor, "*shape"]
    ) -> Float[Tensor, " 3 *shape"]:
        """Return the arrays of `Evidence`. The weights are for off and on, then for their parts above the threshold."""
        chunks = []
        for values, errors in zip(value.flatten().split(_CHUNK), error.flatten().split(_CHUNK), strict=True):
            integrals = _bin_likelihood(values, errors, self.bin_ends) * (_error_sizes(errors) @ self.masses) @ weights
            likelihood, part_above = integrals.split(2, dim=1)
            log_ratio = likelihood.log().diff().clamp(-_MOST_EVIDENCE, _MOST_EVIDENCE)
            chunks.append(torch.cat([log_ratio, part_above / likelihood], dim=1).float())
        return torch.cat(chunks).T.reshape(3, *value.shape)


def _interpolate(
    integrate: Callable[[Float[Tensor, "*table"], Float[Tensor, "*table"]], Float[Tensor, " 3 *table"]],
    value: Float[Tensor, "*shape"],
    error: Float[Tensor, "*shape"],
) -> Float[Tensor, " 3 *shape"]:
    """Read the integrals from a table over log error and a distance that is finest near the threshold and near zero.

    distance = asinh((asinh(value / error) − origin) / unit), where the origin is at the threshold.
    """
    low, high = map(math.log, _TABLE_ERRORS)
    errors = torch.linspace(low, high, _TABLE_SHAPE[0]).to(value).exp()[:, None].expand(_TABLE_SHAPE)
    distances = _TABLE_REACH * torch.linspace(-1, 1, _TABLE_SHAPE[1]).to(value)
    origin, unit = _origin_and_unit(errors)
    table = integrate(errors * (origin + unit * distances.sinh()).clamp(-30, 30).sinh(), errors)[None]

    chunks = []
    for values, errors in zip(value.flatten().split(4 * _CHUNK), error.flatten().split(4 * _CHUNK), strict=True):
        errors = errors.clamp(*_TABLE_ERRORS)
        origin, unit = _origin_and_unit(errors)
        column = (((values / errors).asinh_() - origin) / unit).asinh_() / _TABLE_REACH
        row = (errors.log() - low) * (2 / (high - low)) - 1
        coordinates = torch.stack([column, row], dim=1).float()
        chunks.append(grid_sample(table, coordinates[None, None], padding_mode="border", align_corners=True)[0, :, 0])
    return torch.cat(chunks, dim=1).view(3, *value.shape)


def _origin_and_unit(error: Float[Tensor, "*shape"]) -> tuple[Float[Tensor, "*shape"], Float[Tensor, "*shape"]]:
    """Return where the threshold lies on the scale asinh(value / error), and the length of one error there."""
    return error.reciprocal().asinh(), error / (1 + error.square()).sqrt()


def _error_sizes(error: Float[Tensor, " measurement"]) -> Float[Tensor, "measurement error_size"]:
    """Share each error between the two sizes that are nearest to it."""
    octaves = error.double().clamp(2.0**-_ERROR_OCTAVES, 2.0**_ERROR_OCTAVES).log2()
    return (1 - (octaves[:, None] - torch.arange(-_ERROR_OCTAVES, _ERROR_OCTAVES + 1).to(octaves)).abs()).clamp_min(0)


def _bin_likelihood(
    value: Float[Tensor, " measurement"], error: Float[Tensor, " measurement"], bin_ends: Float[Tensor, " end"]
) -> Float[Tensor, "measurement bin"]:
    """Average each measurement's likelihood over the true strengths in each bin.

    A strength is a square, so its error grows with its root. The error is itself estimated from eight folds, which
    gives tails like a logistic's.
    """
    error = error.double().clamp_min(float(bin_ends[1]) / 2)[:, None]
    value = torch.maximum(value.double()[:, None], -3 * error).clamp_max(float(bin_ends[-1]))
    clipped = value.clamp_min(0)
    distance = 2 * (((bin_ends + error) * (clipped + error)).sqrt() - clipped - error) + clipped - value
    return torch.sigmoid(distance / (_LOGISTIC_WIDTH * error)).diff().div_(bin_ends.diff()) + 1e-30
