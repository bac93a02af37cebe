"""What a measured strength says about the true one being over the threshold."""

from dataclasses import dataclass

import torch
from torch import Tensor

_BINS_PER_OCTAVE = 2
_OCTAVES_BELOW, _OCTAVES_ABOVE = 8, 7
_SAMPLE = 2**14
_EM_STEPS = 60
_CHUNK = 2**15
# Errors from eight folds have heavier tails than a normal's, so no measurement is taken as certain.
_MOST_EVIDENCE = 12.0


@dataclass(frozen=True)
class StrengthDensity:
    """A histogram of true strengths, in units of the threshold, with an edge at 1."""

    edges: Tensor
    masses: Tensor

    @classmethod
    def fit(cls, value: Tensor, error: Tensor, generator: torch.Generator) -> "StrengthDensity":
        """Deconvolve the measurements by EM."""
        octaves = torch.arange(-_OCTAVES_BELOW * _BINS_PER_OCTAVE, _OCTAVES_ABOVE * _BINS_PER_OCTAVE + 1)
        edges = torch.cat([torch.zeros(1), 2 ** (octaves / _BINS_PER_OCTAVE)]).to(value.device).double()
        chosen = torch.randint(value.numel(), (_SAMPLE,), generator=generator).to(value.device)
        likelihood = _bin_likelihood(value.flatten()[chosen], error.flatten()[chosen], edges)
        masses = torch.ones_like(edges[1:])
        for _ in range(_EM_STEPS):
            masses = masses * (likelihood.T @ (1 / (likelihood @ masses))) + 0.1
            masses /= masses.sum()
        return cls(edges, masses)

    def evidence(self, value: Tensor, error: Tensor) -> Tensor:
        """log L₁/L₀, where L_b integrates the measurement's likelihood over side b of the threshold."""
        above = self.edges[:-1] >= 1
        sides = torch.stack([self.masses * ~above, self.masses * above], dim=1)
        sides /= sides.sum(0)
        chunks = zip(value.flatten().split(_CHUNK), error.flatten().split(_CHUNK), strict=True)
        logs = torch.cat([(_bin_likelihood(*chunk, self.edges) @ sides).log().diff().float() for chunk in chunks])
        return logs.clamp(-_MOST_EVIDENCE, _MOST_EVIDENCE).reshape(value.shape)


def _bin_likelihood(value: Tensor, error: Tensor, edges: Tensor) -> Tensor:
    """[measurement, bin]: the normal likelihood, averaged over each bin."""
    error = error.double().clamp_min(float(edges[1]) / 2)
    value = torch.maximum(value.double(), -3 * error).clamp_max(float(edges[-1]))
    return torch.special.ndtr((edges - value[:, None]) / error[:, None]).diff().div_(edges.diff()) + 1e-30
