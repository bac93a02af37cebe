"""Applying a trained coder. The encoder proposes features, and least squares chooses among them and sizes them."""

import numpy as np
import torch
from scipy.sparse import csr_array, vstack
from torch import Tensor

from crosscoders.code import SHRINKAGE, Coder, batch_top_k
from crosscoders.folds import EXCLUDED, is_training
from crosscoders.source import cut_spans
from crosscoders.sparse import Pattern
from crosscoders.workspace import Workspace, take_rows

_CANDIDATES_PER_ACTIVE = 1.5
_REFINEMENTS = 4
_BATCH, _CALIBRATION_BATCHES = 4096, 8


def encode(
    coder: Coder, sketch: Tensor, folds: Tensor, active: int, generator: torch.Generator, workspace: Workspace
) -> csr_array:
    """The [token, feature] code, with empty rows for excluded tokens. A token's code depends on it alone."""
    training = is_training(folds).nonzero()[:, 0]
    draws = training[torch.randint(len(training), (_CALIBRATION_BATCHES, _BATCH), generator=generator)]
    samples = (take_rows(sketch, rows, workspace.device) / coder.scale for rows in draws)
    least_score, least_value = np.mean([_thresholds(coder, each, active, workspace) for each in samples], 0).tolist()

    blocks = []
    for span in workspace.progress(cut_spans(len(sketch), _BATCH), "Encoding"):
        inputs = sketch[span].to(workspace.device) / coder.scale
        scores = coder.scores(inputs, workspace.fast_type)
        proposed = (scores > least_score) & (folds[span, None] != EXCLUDED).to(workspace.device)
        rows, columns = proposed.nonzero().T.contiguous()
        values = _refine(coder, inputs, Pattern.of(rows, columns, len(inputs)), scores[rows, columns])
        chosen = values > least_value
        pattern = Pattern.of(rows[chosen], columns[chosen], len(inputs))
        arrays = _refine(coder, inputs, pattern, values[chosen]), pattern.columns.int(), pattern.offsets.int()
        blocks.append(csr_array(tuple(array.cpu().numpy() for array in arrays), shape=scores.shape))
    codes = vstack(blocks, format="csr")
    codes.eliminate_zeros()
    return codes


def _thresholds(coder: Coder, inputs: Tensor, active: int, workspace: Workspace) -> tuple[float, float]:
    """The score that makes a candidate, and the refined value that leaves `active` of them per token."""
    scores = coder.scores(inputs, workspace.fast_type)
    pattern, values, least_score = batch_top_k(scores, round(_CANDIDATES_PER_ACTIVE * active), 0)
    values, wanted = _refine(coder, inputs, pattern, values), active * len(inputs)
    return least_score, float(values.topk(wanted + 1, sorted=False).values.min()) if len(values) > wanted else 0.0


def _refine(coder: Coder, inputs: Tensor, pattern: Pattern, values: Tensor) -> Tensor:
    """Projected steepest descent on each token's error, with an exact line search."""
    for _ in range(_REFINEMENTS):
        gradient = pattern.sample(coder.error(inputs, pattern, values), coder.decoder)
        gradient.add_(values, alpha=SHRINKAGE)
        gradient *= (values > 0) | (gradient < 0)
        slope = pattern.sums(gradient.square())
        curvature = pattern.times(gradient, coder.decoder).square_().sum(1) + SHRINKAGE * slope
        values = (values - gradient * (slope / curvature.clamp_min(1e-20))[pattern.rows]).clamp_min_(0)
    return values
