"""Learning the sparse code: a batch top-k dictionary trained on the sketch.

Three small penalties join the squared error, because it alone leaves the features poorly identified.

- Shrinkage, on Σa², stops features from writing large vectors that cancel and read as strong edges.
- Locality, on Σ_k a_k Σ_c ‖v_ck‖, prefers features that few components hold: it lets the mask shape the code.
- Crowding, on a_k times its relative firing rate, stops a few features from acting as a dense basis.

Gradients are written out so that everything after the encoder touches only the active entries.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from crosscoders.dictionary.autoencoder import SparseAutoencoder, batch_top_k
from crosscoders.dictionary.sketch import Sketch
from crosscoders.runtime.workspace import Workspace, take_rows
from crosscoders.settings import Settings
from crosscoders.sparse import CsrPattern

_LEARNING_RATE = 0.12
_WARM_UP, _DECAY, _REVIVE_UNTIL = 0.02, 0.5, 0.7
SHRINKAGE, _LOCALITY, _CROWDING = 0.02, 0.22, 0.035
_LOCALITY_EVERY = 25
_REVIVALS = 20
_COPY_COSINE = 0.9
_LEAST_FIRINGS_TO_COMPARE = 10


def train_autoencoder(
    sketch: Sketch,
    rows: Tensor,
    settings: Settings,
    generator: torch.Generator,
    workspace: Workspace,
) -> tuple[SparseAutoencoder, list[dict[str, float]]]:
    """Train on the given rows. With the training curve."""
    device, fast = workspace.device, workspace.fast_type
    features, active, steps, batch = settings.features, settings.active, settings.steps, settings.batch

    def draw(count: int) -> Tensor:
        return take_rows(sketch.coordinates, rows[torch.randint(len(rows), (count,), generator=generator)], device)

    autoencoder = _initial_autoencoder(draw(max(features, batch)), features, active, generator)
    parameters = [autoencoder.encoder, autoencoder.encoder_bias, autoencoder.decoder, autoencoder.decoder_bias]
    optimiser = torch.optim.Adam(parameters, betas=(0.9, 0.99), eps=1e-12, fused=True)
    firings = torch.zeros(features, device=device)
    threshold, curve = 0.0, []
    for step in workspace.progress(range(1, steps + 1), "Learning the code"):
        inputs = draw(batch).div_(autoencoder.scale)
        pattern, values, threshold = batch_top_k(autoencoder.scores(inputs, fast), active, threshold)
        error = autoencoder.error(inputs, pattern, values)
        if (step - 1) % _LOCALITY_EVERY == 0:
            locality = _locality_gradient(autoencoder.decoder, sketch.metrics, active)
            curve.append({"step": step, "sketch_fvu": float(error.square().sum() / inputs.square().sum())})
        firings += _set_gradients(autoencoder, inputs, error, pattern, values, locality)
        schedule = min(step / steps / _WARM_UP, 1.0, (1 - (step - 1) / steps) / _DECAY)
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * schedule / inputs.shape[1] ** 0.5
        optimiser.step()
        normalize(autoencoder.decoder, dim=1, out=autoencoder.decoder)
        if step % max(steps // _REVIVALS, 50) == 0 and step < _REVIVE_UNTIL * steps:
            _revive(autoencoder, firings, pattern, values, error, generator)
            firings.zero_()
    return autoencoder, curve


def _initial_autoencoder(sample: Tensor, features: int, active: int, generator: torch.Generator) -> SparseAutoencoder:
    """Start each feature near a token, with an encoder weak enough that the active ones do not overshoot."""
    noise = torch.randn(features, sample.shape[1], generator=generator).to(sample.device)
    decoder = normalize(normalize(sample[:features], dim=1) + normalize(noise, dim=1), dim=1)
    return SparseAutoencoder(
        encoder=decoder / active**0.5,
        encoder_bias=torch.zeros(features, device=sample.device),
        decoder=decoder,
        decoder_bias=torch.zeros_like(sample[0]),
        scale=float(sample.square().sum(1).mean().sqrt()),
    )


def _set_gradients(
    autoencoder: SparseAutoencoder, inputs: Tensor, error: Tensor, pattern: CsrPattern, values: Tensor, locality: Tensor
) -> Tensor:
    """Of the loss summed over the batch. Returns how often each feature fired."""
    by_feature, order = pattern.transposed(len(autoencoder.decoder))
    value_gradient = (
        pattern.sampled_matmul(error, autoencoder.decoder).add_(values, alpha=SHRINKAGE).index_select(0, order)
    )
    values = values.index_select(0, order)
    firings = by_feature.offsets.diff()
    value_gradient += (firings * (_CROWDING * values.mean() / firings.float().mean())).index_select(0, by_feature.rows)
    decoder_gradient = by_feature.matmul(values, error)
    decoder_gradient.addcmul_(locality, by_feature.sums(values)[:, None])
    along = torch.linalg.vecdot(decoder_gradient, autoencoder.decoder)
    autoencoder.decoder.grad = decoder_gradient.addcmul_(along[:, None], autoencoder.decoder, value=-1)
    autoencoder.decoder_bias.grad = error.sum(0)
    autoencoder.encoder.grad = by_feature.matmul(value_gradient, inputs)
    autoencoder.encoder_bias.grad = by_feature.sums(value_gradient)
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
    autoencoder: SparseAutoencoder,
    firings: Tensor,
    pattern: CsrPattern,
    values: Tensor,
    error: Tensor,
    generator: torch.Generator,
) -> None:
    """Point features that have stopped firing, or that copy another, at what is worst explained."""
    code = error.new_zeros(len(error), len(firings)).index_put_((pattern.rows, pattern.columns), values)
    code = normalize(code * ((code > 0).sum(0) >= _LEAST_FIRINGS_TO_COMPARE), dim=0)
    similar = (autoencoder.decoder @ autoencoder.decoder.T > _COPY_COSINE) | (code.T @ code > _COPY_COSINE)
    seniority = firings.argsort(stable=True).argsort()
    redundant = (similar & (seniority[:, None] < seniority)).any(1)
    spare = ((firings < 0.005 * firings.mean()) | redundant).nonzero()[:, 0][: len(error)]
    if len(spare) == 0:
        return
    weights = error.square().sum(1).square().cpu() + 1e-30
    worst = torch.multinomial(weights, len(spare), generator=generator).to(error.device)
    autoencoder.decoder[spare] = normalize(-error[worst], dim=1)
    autoencoder.encoder[spare] = autoencoder.decoder[spare] * autoencoder.encoder.norm(dim=1).median()
    autoencoder.encoder_bias[spare] = 0
