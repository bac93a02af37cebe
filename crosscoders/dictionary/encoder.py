"""Applying a trained coder. The encoder proposes features, and least squares chooses among them and sizes them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy.sparse import csr_array, vstack
from torch import Tensor

from crosscoders.data.folds import EXCLUDED, is_training
from crosscoders.dictionary.autoencoder import SparseAutoencoder, batch_top_k
from crosscoders.dictionary.training import SHRINKAGE
from crosscoders.runtime.workspace import Workspace, take_rows
from crosscoders.sparse import CsrPattern, places_above
from crosscoders.tensors import cut_spans

_CANDIDATES_PER_ACTIVE = 1.5
_REFINEMENTS = 4
_WITH_TIES = 0.999
"""Where activations take few values, a threshold can fall on one that many tokens share."""
BATCH, _CALIBRATION_BATCHES = 4096, 8


@dataclass(frozen=True)
class Encoder:
    """A coder with fixed thresholds, so that a token's code depends on it alone."""

    autoencoder: SparseAutoencoder
    least_score: float
    """What makes a feature a candidate."""
    least_value: float
    """What a candidate must reach once it is sized."""
    shrinkage: float
    fast: torch.dtype

    @classmethod
    def calibrated(
        cls, autoencoder: SparseAutoencoder, samples: Iterable[Tensor], active: int, shrinkage: float, fast: torch.dtype
    ) -> "Encoder":
        """With the thresholds that leave `active` features on a token of the samples."""
        thresholds = []
        for sample in samples:
            inputs, wanted = sample / autoencoder.scale, active * len(sample)
            candidates = round(_CANDIDATES_PER_ACTIVE * active)
            pattern, values, least_score = batch_top_k(autoencoder.scores(inputs, fast), candidates, 0)
            values = _refine(autoencoder, shrinkage, inputs, pattern, values)
            least_value = float(values.topk(wanted + 1, sorted=False).values.min()) if len(values) > wanted else 0.0
            thresholds.append((least_score, least_value))
        least_score, least_value = (_WITH_TIES * np.mean(thresholds, 0)).tolist()
        return cls(autoencoder, least_score, least_value, shrinkage, fast)

    def __call__(self, inputs: Tensor) -> tuple[CsrPattern, Tensor]:
        inputs = inputs / self.autoencoder.scale
        scores = self.autoencoder.scores(inputs, self.fast)
        places, refine = (
            places_above(scores, self.least_score),
            partial(_refine, self.autoencoder, self.shrinkage, inputs),
        )
        values = refine(CsrPattern.at(places, scores.shape), scores.flatten().index_select(0, places))
        chosen = places_above(values, self.least_value)
        pattern = CsrPattern.at(places.index_select(0, chosen), scores.shape)
        return pattern, refine(pattern, values.index_select(0, chosen))


def calibrate(
    autoencoder: SparseAutoencoder,
    sketch: Tensor,
    folds: Tensor,
    active: int,
    generator: torch.Generator,
    workspace: Workspace,
) -> Encoder:
    training = is_training(folds).nonzero()[:, 0]
    draws = training[torch.randint(len(training), (_CALIBRATION_BATCHES, BATCH), generator=generator)]
    samples = (take_rows(sketch, rows, workspace.device) for rows in draws)
    return Encoder.calibrated(autoencoder, samples, active, SHRINKAGE, workspace.fast_type)


def encode(encoder: Encoder, sketch: Tensor, folds: Tensor, workspace: Workspace) -> csr_array:
    """The [token, feature] code, with empty rows for excluded tokens."""
    blocks, device = [], workspace.device
    for span in workspace.progress(cut_spans(len(sketch), BATCH), "Encoding"):
        pattern, values = encoder(sketch[span].to(device))
        values = values.masked_fill((folds[span] == EXCLUDED).to(device)[pattern.rows], 0)
        arrays = (array.cpu().numpy() for array in (values, pattern.columns.int(), pattern.offsets.int()))
        blocks.append(csr_array(tuple(arrays), shape=(span.stop - span.start, len(encoder.autoencoder.decoder))))
    codes = vstack(blocks, format="csr")
    codes.eliminate_zeros()
    return codes


def _refine(
    autoencoder: SparseAutoencoder, shrinkage: float, inputs: Tensor, pattern: CsrPattern, values: Tensor
) -> Tensor:
    """Projected steepest descent on each token's error, with an exact line search."""
    for _ in range(_REFINEMENTS):
        gradient = pattern.sampled_matmul(autoencoder.error(inputs, pattern, values), autoencoder.decoder)
        gradient.add_(values, alpha=shrinkage)
        gradient *= (values > 0) | (gradient < 0)
        slope = pattern.sums(gradient.square())
        curvature = (
            torch.linalg.vector_norm(pattern.matmul(gradient, autoencoder.decoder), dim=1).square_() + shrinkage * slope
        )
        stride = (slope / curvature.clamp_min(1e-20)).index_select(0, pattern.rows)
        values = values.addcmul(gradient, stride, value=-1).clamp_min_(0)
    return values
