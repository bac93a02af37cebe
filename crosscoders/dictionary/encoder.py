"""Applying a trained autoencoder. Its encoder proposes features, and least squares picks and sizes them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.sparse import csr_array, vstack
from torch import Tensor

from crosscoders.data.folds import EXCLUDED, is_training
from crosscoders.dictionary.autoencoder import SparseAutoencoder, batch_top_k
from crosscoders.dictionary.training import SHRINKAGE
from crosscoders.footprint import ENCODED_AT_ONCE
from crosscoders.runtime.workspace import Workspace, take_rows
from crosscoders.sparse import CsrPattern, kth_largest, places_above
from crosscoders.tensors import cut_spans

_CANDIDATES_PER_ACTIVE = 1.5
"""Proposing half as many features again as are kept lowers held-out FVU for less time than longer training does."""
_REFINEMENTS = 4
"""Each step of descent brings the values nearer to least squares, and costs three sparse products."""
_WITH_TIES = 0.999
"""Thresholds are lowered a little, because where activations take few values many tokens can tie with one."""
_CALIBRATION_BATCHES = 8
"""The thresholds are means over this many batches. More would steady them, and take longer."""


@dataclass(frozen=True)
class Encoder:
    """An encoder is an autoencoder with fixed thresholds, so that a token's code depends on that token alone.

    The features that score above `least_score` are candidates, and non-negative ridge regression sizes them, with the
    penalty `shrinkage`. Those that are then above `least_value` are kept, and sized again without the others.
    """

    autoencoder: SparseAutoencoder
    least_score: float
    least_value: float
    shrinkage: float
    fast: torch.dtype
    """The scores' product is taken in this type."""

    @classmethod
    def calibrated(
        cls,
        autoencoder: SparseAutoencoder,
        samples: Iterable[Float[Tensor, "token rank"]],
        active: int,
        shrinkage: float,
        fast: torch.dtype,
    ) -> "Encoder":
        """Choose the thresholds that leave `active` features on a token of the samples, on average."""
        candidates = round(_CANDIDATES_PER_ACTIVE * active)
        thresholds = []
        for sample in samples:
            inputs = sample / autoencoder.scale
            wanted = active * len(sample)
            pattern, values, least_score = batch_top_k(autoencoder.scores(inputs, fast), candidates, 0)
            values = _refine(autoencoder, shrinkage, inputs, pattern, values)
            least_value = kth_largest(values, wanted + 1) if len(values) > wanted else 0.0
            thresholds.append((least_score, least_value))
        least_score, least_value = (_WITH_TIES * np.mean(thresholds, 0)).tolist()
        return cls(autoencoder, least_score, least_value, shrinkage, fast)

    def __call__(self, inputs: Float[Tensor, "token rank"]) -> tuple[CsrPattern, Float[Tensor, " entry"]]:
        """Return the pattern and values of the sparse [token, feature] code."""
        inputs = inputs / self.autoencoder.scale
        scores = self.autoencoder.scores(inputs, self.fast)
        places = places_above(scores, self.least_score)
        values = scores.flatten().index_select(0, places)
        values = _refine(self.autoencoder, self.shrinkage, inputs, CsrPattern.at(places, scores.shape), values)
        chosen = places_above(values, self.least_value)
        pattern = CsrPattern.at(places.index_select(0, chosen), scores.shape)
        return pattern, _refine(self.autoencoder, self.shrinkage, inputs, pattern, values.index_select(0, chosen))


def calibrate(
    autoencoder: SparseAutoencoder,
    sketch: Float[Tensor, "token rank"],
    folds: Int[Tensor, " token"],
    active: int,
    generator: torch.Generator,
    workspace: Workspace,
) -> Encoder:
    """Fix the autoencoder's thresholds on random batches of training tokens."""
    training = is_training(folds).nonzero()[:, 0]
    draws = training[torch.randint(len(training), (_CALIBRATION_BATCHES, ENCODED_AT_ONCE), generator=generator)]
    samples = (take_rows(sketch, rows, workspace.device).float() for rows in draws)
    return Encoder.calibrated(autoencoder, samples, active, SHRINKAGE, workspace.fast_type)


def encode(
    encoder: Encoder, sketch: Float[Tensor, "token rank"], folds: Int[Tensor, " token"], workspace: Workspace
) -> csr_array:
    """Return the [token, feature] code, with empty rows for excluded tokens."""
    device = workspace.device
    blocks = []
    for span in workspace.progress(cut_spans(len(sketch), ENCODED_AT_ONCE), "Encoding"):
        pattern, values = encoder(sketch[span].to(device).float())
        values = values.masked_fill((folds[span] == EXCLUDED).to(device)[pattern.rows], 0)
        arrays = (array.cpu().numpy() for array in (values, pattern.columns.int(), pattern.offsets.int()))
        blocks.append(csr_array(tuple(arrays), shape=(span.stop - span.start, len(encoder.autoencoder.decoder))))
    codes = vstack(blocks, format="csr")
    codes.eliminate_zeros()
    return codes


def _refine(
    autoencoder: SparseAutoencoder,
    shrinkage: float,
    inputs: Float[Tensor, "token rank"],
    pattern: CsrPattern,
    values: Float[Tensor, " entry"],
) -> Float[Tensor, " entry"]:
    """Move each token's values a towards the minimum, over a ≥ 0 on the pattern, of

        ½‖a · decoder + decoder_bias − x‖² + ½ shrinkage · ‖a‖².

    A step of steepest descent holds still the values that are 0 and would fall, goes to the exact minimum along its
    line, and then clips at 0.
    """
    for _ in range(_REFINEMENTS):
        gradient = pattern.sampled_matmul(autoencoder.error(inputs, pattern, values), autoencoder.decoder)
        gradient.add_(values, alpha=shrinkage)
        gradient *= (values > 0) | (gradient < 0)
        slope = pattern.sums(gradient.square())
        error_curvature = torch.linalg.vector_norm(pattern.matmul(gradient, autoencoder.decoder), dim=1).square_()
        curvature = error_curvature + shrinkage * slope
        stride = (slope / curvature.clamp_min(1e-20)).index_select(0, pattern.rows)
        values = values.addcmul(gradient, stride, value=-1).clamp_min_(0)
    return values
