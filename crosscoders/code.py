"""Learning the sparse code: a batch top-k dictionary trained on the sketch.

Three small penalties join the squared error, because it alone leaves the features poorly identified.

- Shrinkage, on Σa², stops features from writing large vectors that cancel and read as strong edges.
- Locality, on Σ_k a_k Σ_c ‖v_ck‖, prefers features that few components hold: it lets the mask shape the code.
- Crowding, on a_k times its relative firing rate, stops a few features from acting as a dense basis.

Gradients are written out so that everything after the encoder touches only the active entries.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from crosscoders.sketch import Sketch
from crosscoders.sparse import Pattern, places_above
from crosscoders.workspace import Workspace, take_rows

_LEARNING_RATE = 0.12
_WARM_UP, _DECAY, _REVIVE_UNTIL = 0.02, 0.5, 0.7
SHRINKAGE, _LOCALITY, _CROWDING = 0.02, 0.22, 0.035
_LOCALITY_EVERY = 25
_REVIVALS = 20
_COPY_COSINE = 0.9
_LEAST_FIRINGS_TO_COMPARE = 10


@dataclass(frozen=True)
class Coder:
    """A dictionary in the sketch's space, which it first divides by `scale`."""

    encoder: Tensor
    encoder_bias: Tensor
    decoder: Tensor
    decoder_bias: Tensor
    scale: float

    def scores(self, inputs: Tensor, fast: torch.dtype) -> Tensor:
        return (inputs.to(fast) @ self.encoder.to(fast).T).float().add_(self.encoder_bias)

    def error(self, inputs: Tensor, pattern: Pattern, values: Tensor) -> Tensor:
        return pattern.times(values, self.decoder).add_(self.decoder_bias).sub_(inputs)


def train_coder(
    sketch: Sketch,
    rows: Tensor,
    features: int,
    active: int,
    steps: int,
    generator: torch.Generator,
    workspace: Workspace,
) -> tuple[Coder, list[dict[str, float]]]:
    """Train on the given rows. With the training curve."""
    device, fast = workspace.device, workspace.fast_type
    batch = min(max(features, 1024), 4096)

    def draw(count: int) -> Tensor:
        return take_rows(sketch.coordinates, rows[torch.randint(len(rows), (count,), generator=generator)], device)

    coder = _initial_coder(draw(max(features, batch)), features, active, generator)
    parameters = [coder.encoder, coder.encoder_bias, coder.decoder, coder.decoder_bias]
    optimiser = torch.optim.Adam(parameters, betas=(0.9, 0.99), eps=1e-12, fused=True)
    firings = torch.zeros(features, device=device)
    threshold, curve = 0.0, []
    for step in workspace.progress(range(1, steps + 1), "Learning the code"):
        inputs = draw(batch).div_(coder.scale)
        pattern, values, threshold = batch_top_k(coder.scores(inputs, fast), active, threshold)
        error = coder.error(inputs, pattern, values)
        if (step - 1) % _LOCALITY_EVERY == 0:
            locality = _locality_gradient(coder.decoder, sketch.metrics, active)
            curve.append({"step": step, "sketch_fvu": float(error.square().sum() / inputs.square().sum())})
        firings += _set_gradients(coder, inputs, error, pattern, values, locality)
        schedule = min(step / steps / _WARM_UP, 1.0, (1 - (step - 1) / steps) / _DECAY)
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * schedule / inputs.shape[1] ** 0.5
        optimiser.step()
        normalize(coder.decoder, dim=1, out=coder.decoder)
        if step % max(steps // _REVIVALS, 50) == 0 and step < _REVIVE_UNTIL * steps:
            _revive(coder, firings, pattern, values, error, generator)
            firings.zero_()
    return coder, curve


def _initial_coder(sample: Tensor, features: int, active: int, generator: torch.Generator) -> Coder:
    """Start each feature near a token, with an encoder weak enough that the active ones do not overshoot."""
    noise = torch.randn(features, sample.shape[1], generator=generator).to(sample.device)
    decoder = normalize(normalize(sample[:features], dim=1) + normalize(noise, dim=1), dim=1)
    return Coder(
        encoder=decoder / active**0.5,
        encoder_bias=torch.zeros(features, device=sample.device),
        decoder=decoder,
        decoder_bias=torch.zeros_like(sample[0]),
        scale=float(sample.square().sum(1).mean().sqrt()),
    )


def batch_top_k(scores: Tensor, active: int, hint: float) -> tuple[Pattern, Tensor, float]:
    """The batch's largest positive scores. The last batch's threshold spares sorting nearly all of them."""
    wanted, places = active * len(scores), places_above(scores, 0.9 * hint)
    if len(places) < wanted:
        places = places_above(scores, 0)
    values, threshold = scores.flatten().index_select(0, places), 0.0
    if len(places) > wanted:
        threshold = float(values.kthvalue(len(places) - wanted).values)
        kept = places_above(values, threshold)
        places, values = places.index_select(0, kept), values.index_select(0, kept)
    return Pattern.at(places, scores.shape), values, threshold


def _set_gradients(
    coder: Coder, inputs: Tensor, error: Tensor, pattern: Pattern, values: Tensor, locality: Tensor
) -> Tensor:
    """Of the loss summed over the batch. Returns how often each feature fired."""
    by_feature, order = pattern.transposed(len(coder.decoder))
    value_gradient = pattern.sample(error, coder.decoder).add_(values, alpha=SHRINKAGE).index_select(0, order)
    values = values.index_select(0, order)
    firings = by_feature.offsets.diff()
    value_gradient += (firings * (_CROWDING * values.mean() / firings.float().mean())).index_select(0, by_feature.rows)
    decoder_gradient = by_feature.times(values, error)
    decoder_gradient.addcmul_(locality, by_feature.sums(values)[:, None])
    along = torch.linalg.vecdot(decoder_gradient, coder.decoder)
    coder.decoder.grad = decoder_gradient.addcmul_(along[:, None], coder.decoder, value=-1)
    coder.decoder_bias.grad = error.sum(0)
    coder.encoder.grad = by_feature.times(value_gradient, inputs)
    coder.encoder_bias.grad = by_feature.sums(value_gradient)
    return firings


def _locality_gradient(decoder: Tensor, metrics: Tensor, active: int) -> Tensor:
    """Of Σ_c ‖v_ck‖, per unit of a_k. Its weight allows for how that sum and a_k vary with the sizes."""
    rounded = decoder.to(metrics.dtype)
    gradient = torch.zeros_like(decoder)
    for metric in metrics:
        pulled = (rounded @ metric.to(decoder.device)).float()
        gradient.addcmul_(pulled, (torch.linalg.vecdot(pulled, decoder).clamp_min(0) + 1e-4).rsqrt()[:, None])
    return gradient * (_LOCALITY / (len(metrics) * active) ** 0.5)


def _revive(
    coder: Coder, firings: Tensor, pattern: Pattern, values: Tensor, error: Tensor, generator: torch.Generator
) -> None:
    """Point features that have stopped firing, or that copy another, at what is worst explained."""
    code = error.new_zeros(len(error), len(firings)).index_put_((pattern.rows, pattern.columns), values)
    code = normalize(code * ((code > 0).sum(0) >= _LEAST_FIRINGS_TO_COMPARE), dim=0)
    similar = (coder.decoder @ coder.decoder.T > _COPY_COSINE) | (code.T @ code > _COPY_COSINE)
    seniority = firings.argsort(stable=True).argsort()
    redundant = (similar & (seniority[:, None] < seniority)).any(1)
    spare = ((firings < 0.005 * firings.mean()) | redundant).nonzero()[:, 0][: len(error)]
    if len(spare) == 0:
        return
    weights = error.square().sum(1).square().cpu() + 1e-30
    worst = torch.multinomial(weights, len(spare), generator=generator).to(error.device)
    coder.decoder[spare] = normalize(-error[worst], dim=1)
    coder.encoder[spare] = coder.decoder[spare] * coder.encoder.norm(dim=1).median()
    coder.encoder_bias[spare] = 0
