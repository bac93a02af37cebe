"""Learning the sparse code: a batch top-k dictionary trained on the sketch.

Token x has the code a_x, which is the encoder's scores where they are among the batch's largest and 0 elsewhere.
Feature k has the unit decoder d_k. The loss of a batch is

    ½ Σ_x ‖Σ_k a_xk d_k + bias − x‖²                                    squared error
    + ½ shrinkage · Σ_xk a_xk²
    + crowding · Σ_xk stop(mean(a) · n_k / mean(n)) · a_xk
    + locality / √(components · active) · Σ_xk stop(a_xk) · Σ_c √(d_kᵀ M_c d_k + ε).

No gradient passes through stop(·), or through the choice of the largest scores. Feature k fires on n_k tokens of the
batch, mean(a) is over the entries that fire, and d_kᵀ M_c d_k is the part of ‖d_k‖² that lies in component c.

The three penalties are there because the squared error alone leaves the features poorly identified.

- Shrinkage stops features from writing large vectors that cancel and read as strong edges.
- Crowding stops a few features from acting as a dense basis.
- Locality prefers features that few components hold. It turns the decoders, and does not shrink the code.

Gradients are written out so that everything after the encoder touches only the active entries. Each decoder's is
projected on the tangent of the unit sphere, and the gradient of locality's Σ_c is reused for several steps.
"""

from collections.abc import Iterator
from itertools import batched

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from crosscoders.dictionary.autoencoder import SparseAutoencoder, batch_top_k, padded_top_k
from crosscoders.dictionary.sketch import Sketch
from crosscoders.runtime.workspace import Workspace, take_rows
from crosscoders.settings import Settings
from crosscoders.sparse import CsrPattern

SHRINKAGE = 0.02
"""More holds down features that cancel, and biases every value further towards 0."""
_CROWDING = 0.035
"""More spreads the firings over the features, at a cost in squared error."""
_LOCALITY = 0.08
"""More confines each feature to fewer components, at a cost in squared error and in recurrence."""
_LOCALITY_SMOOTHING = 1e-4
"""This is the loss's ε, which keeps the gradient finite where a component has none of a feature."""
_LOCALITY_EVERY = 25
"""Locality's gradient costs a dense product for every component, so it is reused for this many steps."""

_LEARNING_RATE = 0.12
"""Adam's peak rate is this over √rank, so that a step turns a unit decoder about as far at any rank."""
_ADAM_BETAS = (0.9, 0.99)
"""The second is below Adam's default, whose memory of 1,000 steps would be half of a usual training."""
_WARM_UP = 0.02
"""The rate rises over this first share of the steps, while Adam's estimates rest on few batches."""
_DECAY = 0.5
"""The rate falls to 0 over this last share of the steps, which trades progress for less noise."""
_ENCODER_DECAY = 1.5
"""This decoupled weight decay clears the encoder of what its start and the batches' noise have left in it."""
_FULL_DECAY_RANK = 512
"""Below this rank the decay falls as √rank. It holds each weight under 1 / decay, and fewer weights must be larger."""

_FIRST_ACTIVE = 3
"""Training starts with this many features on a token, so that common, distinct ones settle first under any seed."""
_RISE = 0.3
"""The most that a batch may have rises geometrically to the final number over this share of the steps."""
_LEVELS = 12
"""A batch has one of this many numbers, from the first to the most, so that the leading features must stand alone."""
_LEVELS_UNTIL = 0.92
"""After this share of the steps every batch has the final number. Sooner would let the features drift apart again."""

_REVIVALS = 20
"""Features are revived at the ends of this many periods. More would leave fewer firings in each to judge by."""
_LEAST_REVIVAL_PERIOD = 50
"""In a short training, a period still has this many steps for rare features to fire in."""
_REVIVE_UNTIL = 0.7
"""Nothing is revived after this share of the steps, so that the last to be revived have time to settle."""
_DEAD_FIRINGS = 0.005
"""A feature is dead below this share of the mean number of firings. A higher one would lose rare features."""
_COPY_COSINE = 0.9
"""Above this cosine of decoders or codes a feature is revived as a copy. A lower one would lose related features."""
_LEAST_FIRINGS_TO_COMPARE = 10
"""Codes with fewer firings than this in a batch can look alike by chance."""
_STEPS_DRAWN_AT_ONCE = 100
"""The batches of this many steps go to the device together, because the host waits for a GPU at each transfer."""


def train_autoencoder(
    sketch: Sketch,
    rows: Int[Tensor, " row"],
    settings: Settings,
    generator: torch.Generator,
    workspace: Workspace,
) -> tuple[SparseAutoencoder, list[dict[str, float]]]:
    """Minimise this module's loss with Adam, on batches drawn with replacement from the given rows of the sketch.

    Return the autoencoder and its training curve, whose points have a `step` and that batch's `sketch_fvu`. Those
    batches, and the ones by which features are revived, have the most features that the step allows.
    """
    steps = settings.steps
    revival_period = max(steps // _REVIVALS, _LEAST_REVIVAL_PERIOD)

    def take(drawn: Int[Tensor, " token"]) -> Float[Tensor, "token rank"]:
        return take_rows(sketch.coordinates, drawn, workspace.device).float()

    first_rows = _draw(rows, max(settings.features, settings.batch), generator)
    autoencoder = _initial_autoencoder(take(first_rows), settings, generator)
    decay = _ENCODER_DECAY * min(sketch.coordinates.shape[1] / _FULL_DECAY_RANK, 1) ** 0.5
    groups = [
        {"params": [autoencoder.encoder], "weight_decay": decay},
        {"params": [autoencoder.encoder_bias, autoencoder.decoder, autoencoder.decoder_bias], "weight_decay": 0},
    ]
    optimiser = torch.optim.AdamW(groups, betas=_ADAM_BETAS, eps=1e-12, fused=True)
    firings = torch.zeros(settings.features, device=workspace.device)
    thresholds = [0.0] * _LEVELS
    fvus = {}
    batches = _draw_batches(rows, settings, revival_period, generator, sketch.coordinates.device)
    for step in workspace.progress(range(1, steps + 1), "Learning the code"):
        drawn, level = next(batches)
        inputs = take(drawn).div_(autoencoder.scale)
        active = _active_at(step / steps, level, settings.active)
        scores = autoencoder.scores(inputs, workspace.fast_type)
        if scores.is_cpu:
            pattern, values, thresholds[level] = batch_top_k(scores, active, thresholds[level])
        else:
            pattern, values = padded_top_k(scores, active)
        del scores  # or two batches' would be held at once
        error = autoencoder.error(inputs, pattern, values)
        if _is_reported(step):
            locality = _locality_gradient(autoencoder.decoder, sketch.metrics, settings.active)
            fvus[step] = error.square().sum() / inputs.square().sum()
        firings += _set_gradients(autoencoder, inputs, error, pattern, values, locality)
        schedule = min(step / steps / _WARM_UP, 1.0, (1 - (step - 1) / steps) / _DECAY)
        for group in optimiser.param_groups:
            group["lr"] = _LEARNING_RATE * schedule / inputs.shape[1] ** 0.5
        optimiser.step()
        normalize(autoencoder.decoder, dim=1, out=autoencoder.decoder)
        if step % revival_period == 0 and step < _REVIVE_UNTIL * steps:
            _revive(autoencoder, firings, pattern, values, error, generator)
            firings.zero_()
    curve = zip(fvus, torch.stack(list(fvus.values())).tolist(), strict=True)
    return autoencoder, [{"step": step, "sketch_fvu": fvu} for step, fvu in curve]


def _is_reported(step: int) -> bool:
    return (step - 1) % _LOCALITY_EVERY == 0


def _draw(rows: Int[Tensor, " row"], count: int, generator: torch.Generator) -> Int[Tensor, " token"]:
    return rows[torch.randint(len(rows), (count,), generator=generator)]


def _draw_batches(
    rows: Int[Tensor, " row"], settings: Settings, revival_period: int, generator: torch.Generator, device: torch.device
) -> Iterator[tuple[Int[Tensor, " token"], int]]:
    """Yield each step's rows, on the device, and its level. None is drawn ahead of a revival, which draws too."""
    for period in batched(range(1, settings.steps + 1), revival_period):
        for steps in batched(period, _STEPS_DRAWN_AT_ONCE):
            batches, levels = [], []
            for step in steps:
                batches.append(_draw(rows, settings.batch, generator))
                varies = step / settings.steps <= _LEVELS_UNTIL and not _is_reported(step) and step % revival_period
                levels.append(int(torch.randint(_LEVELS, (), generator=generator)) if varies else _LEVELS - 1)
            yield from zip(torch.stack(batches).to(device), levels, strict=True)


def _active_at(progress: float, level: int, final: int) -> float:
    """Return the mean number of features on a token at this level, once this share of the steps is done."""
    first = min(_FIRST_ACTIVE, final)
    return first * (final / first) ** (min(progress / _RISE, 1) * level / (_LEVELS - 1))


def _initial_autoencoder(
    sample: Float[Tensor, "token rank"], settings: Settings, generator: torch.Generator
) -> SparseAutoencoder:
    """Start each feature near a token, with an encoder weak enough that the active ones do not overshoot."""
    features = settings.features
    noise = torch.randn(features, sample.shape[1], generator=generator).to(sample.device)
    decoder = normalize(normalize(sample[:features], dim=1) + normalize(noise, dim=1), dim=1)
    return SparseAutoencoder(
        encoder=decoder / settings.active**0.5,
        encoder_bias=torch.zeros(features, device=sample.device),
        decoder=decoder,
        decoder_bias=torch.zeros_like(sample[0]),
        scale=float(sample.square().sum(1).mean().sqrt()),
    )


def _set_gradients(
    autoencoder: SparseAutoencoder,
    inputs: Float[Tensor, "token rank"],
    error: Float[Tensor, "token rank"],
    pattern: CsrPattern,
    values: Float[Tensor, " entry"],
    locality: Float[Tensor, "feature rank"],
) -> Float[Tensor, " feature"]:
    """Set each parameter's `grad` to that of this module's loss, and return how often each feature fired.

    `locality` is the result of `_locality_gradient`. An entry whose value is 0 is padding, and does not fire.
    """
    by_feature, order = pattern.transposed(len(autoencoder.decoder))
    value_gradient = pattern.sampled_matmul(error, autoencoder.decoder).add_(values, alpha=SHRINKAGE)
    value_gradient = value_gradient.index_select(0, order)
    values = values.index_select(0, order)
    fires = values.sign()
    firings = by_feature.sums(fires)
    crowding = firings * (_CROWDING * (values.sum() / fires.sum()) / firings.mean()).nan_to_num_(0)
    value_gradient.add_(crowding.index_select(0, by_feature.rows)).mul_(fires)
    decoder_gradient = by_feature.matmul(values, error)
    decoder_gradient.addcmul_(locality, by_feature.sums(values)[:, None])
    along = torch.linalg.vecdot(decoder_gradient, autoencoder.decoder)
    autoencoder.decoder.grad = decoder_gradient.addcmul_(along[:, None], autoencoder.decoder, value=-1)
    autoencoder.decoder_bias.grad = error.sum(0)
    autoencoder.encoder.grad = by_feature.matmul(value_gradient, inputs)
    autoencoder.encoder_bias.grad = by_feature.sums(value_gradient)
    return firings


def _locality_gradient(
    decoder: Float[Tensor, "feature rank"], metrics: Float[Tensor, "component rank rank"], active: int
) -> Float[Tensor, "feature rank"]:
    """Return the gradient of the locality penalty for each decoder d_k, per unit of Σ_x a_xk.

    The weight is divided by √(components · active), to allow for how the sum over components and a vary with them.
    """
    rounded = decoder.to(metrics.dtype)
    gradient = torch.zeros_like(decoder)
    for metric in metrics:
        pulled = (rounded @ metric.to(decoder.device)).float()
        square_norm = torch.linalg.vecdot(pulled, decoder).clamp_min(0)
        gradient.addcmul_(pulled, (square_norm + _LOCALITY_SMOOTHING).rsqrt()[:, None])
    return gradient * (_LOCALITY / (len(metrics) * active) ** 0.5)


def _revive(
    autoencoder: SparseAutoencoder,
    firings: Float[Tensor, " feature"],
    pattern: CsrPattern,
    values: Float[Tensor, " entry"],
    error: Float[Tensor, "token rank"],
    generator: torch.Generator,
) -> None:
    """Point features that have stopped firing, or that copy another, at what is worst explained."""
    code = pattern.to_dense(values, len(firings))
    code = normalize(code * ((code > 0).sum(0) >= _LEAST_FIRINGS_TO_COMPARE), dim=0)
    similar = (autoencoder.decoder @ autoencoder.decoder.T > _COPY_COSINE) | (code.T @ code > _COPY_COSINE)
    seniority = firings.argsort(stable=True).argsort()
    redundant = (similar & (seniority[:, None] < seniority)).any(1)
    spare = ((firings < _DEAD_FIRINGS * firings.mean()) | redundant).nonzero()[:, 0][: len(error)]
    if len(spare) == 0:
        return
    weights = error.square().sum(1).square().cpu() + 1e-30
    worst = torch.multinomial(weights, len(spare), generator=generator).to(error.device)
    autoencoder.decoder[spare] = normalize(-error[worst], dim=1)
    autoencoder.encoder[spare] = autoencoder.decoder[spare] * autoencoder.encoder.norm(dim=1).median()
    autoencoder.encoder_bias[spare] = 0
