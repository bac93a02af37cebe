"""Columns of the code that are one feature. Lineage merges them first, so that no event depends on how a fit cut it."""

import numpy as np
import torch
from jaxtyping import Float, Int

from crosscoders.data.folds import FOLDS
from crosscoders.dictionary.duplicates import SAME_CODE, SAME_DIRECTION, correlation_of, group_copies
from crosscoders.dictionary.latents import Latents
from crosscoders.lineage.measure import Traces
from crosscoders.strength.moments import LatentMoments
from crosscoders.tensors import reciprocal

_ROUNDING = 1e-3
"""A column is constant if under this share of its mean square is variance, which rounding alone may leave."""
_TWIN_SPREAD = 1.5
"""The ratio of twins' lengths may vary by this factor over the steps. More would merge features that grow apart."""


def find_copies(
    latent_moments: LatentMoments, code: Latents
) -> tuple[Int[np.ndarray, " feature"], Float[np.ndarray, " feature"]]:
    """Find the columns that rise and fall together. Return the column that each goes into, and its weight there.

    One that is constant, or codes a sparser one's absence, has a weight of 0.
    """
    gram = latent_moments.gram
    varies = gram.diagonal() > _ROUNDING * latent_moments.squares[:FOLDS].sum(0)
    correlation = correlation_of(gram).mul_(varies).mul_(varies[:, None])
    into = group_copies((correlation.abs() > SAME_CODE).cpu().numpy(), -code.firings)
    spread = gram.diagonal().clamp_min(0).sqrt().cpu()
    same_sign = correlation[torch.arange(len(into)), torch.from_numpy(into)].cpu() > 0
    return into, (spread[into] * reciprocal(spread) * same_sign).numpy()


def find_twins(
    traces: Traces, code: Latents, threshold: float
) -> tuple[Int[np.ndarray, " feature"], Float[np.ndarray, " feature"]]:
    """Find the columns that every checkpoint writes alike: one feature, with its tokens dealt to two columns.

    Return the column that each goes into, and its weight there.
    """
    pairs = traces.parallel
    features = len(traces.mean)
    held = (traces.strength.value >= threshold).any(1)[:, pairs.members].any(2)
    ratios = pairs.lengths[..., 0] * reciprocal(pairs.lengths[..., 1])
    steady = ratios.where(held, 0).amax(0) <= _TWIN_SPREAD * ratios.where(held, np.inf).amin(0)
    twins = ((pairs.cosine.mean(1) >= SAME_DIRECTION) | ~held).all(0) & held.any(0) & steady
    members = pairs.members[twins].numpy()
    same = np.zeros((features, features), bool)
    same[tuple(members.T)] = True
    norms = np.ones(features)
    norms[members] = (pairs.lengths[:, twins].sum(0) / traces.mean[members]).numpy()
    into = group_copies(same | same.T, code.firings)
    return into, norms / norms[into]
