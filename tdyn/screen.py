"""The effects of all edges at once, from derivatives.

The screen is a second-order expansion, and its curvature has two parts. The metric's own is the Fisher information,
sampled by backward passes. The network's is taken as alike in all directions, and found by Hessian-vector products.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tdyn.examples import LogProbabilities, random_signs
from tdyn.subject import Place
from tdyn.trial import Trial

_FISHER_SAMPLES, _HESSIAN_PROBES = 8, 2
_INTEGRATION_STEPS = 10


@dataclass(frozen=True)
class Screen:
    """Edges are in the order of `np.argwhere(mask)`."""

    first_order: np.ndarray
    """[edge, example]"""
    second_order: np.ndarray
    wholes: np.ndarray
    """[component]: the summed effect of ablating it."""


@dataclass(frozen=True)
class _Derivatives:
    """Of one batch, by place."""

    slopes: dict[Place, Tensor]
    """[1 + sample, row, position, d_model]: the gradient, and then the samples of the Fisher information."""
    bend: dict[Place, Tensor]
    """[row, position]: the mean of the Hessian's diagonal, without the Fisher information."""
    signs: Tensor
    """[row]: of the Fisher information in the Hessian."""


def screen(trial: Trial, seed: int) -> Screen:
    generator, layout = torch.Generator().manual_seed(seed), trial.subject.layout
    batches, wholes = [], np.zeros(len(layout.names))
    for rows in trial.gradient_batches:
        found, orders = _differentiate(trial, rows, generator), []
        for component, (name, columns) in enumerate(zip(layout.names, layout.columns, strict=True)):
            place = trial.subject.places[name]
            slopes, bend = found.slopes[place] @ trial.subject.bases[name].T, found.bend[place]
            directions, code = _edges_of(trial, component, rows)
            along = (torch.einsum("ew,rpw->erp", directions, each) for each in slopes)
            first = -torch.linalg.vecdot(next(along), code)
            fisher = torch.zeros_like(code)
            for sample in along:
                fisher.addcmul_(sample, sample)
            curvature = fisher.mul_(found.signs[:, None] / _FISHER_SAMPLES)
            curvature.addcmul_(directions.square().sum(1)[:, None, None], bend)
            orders.append(torch.stack([first, torch.linalg.vecdot(curvature, code.square_()) / 2]))

            deviation = trial.deviation[rows, :, columns]
            whole = torch.linalg.vecdot(slopes, deviation)
            curved = whole[1:].square().sum(0) * found.signs[:, None] / _FISHER_SAMPLES
            wholes[component] += float(((curved + bend * deviation.square().sum(2)) / 2 - whole[0]).sum())
        batches.append(torch.cat(orders, 1))
    first_order, second_order = trial.examples.by_example(torch.cat(batches, 2))
    return Screen(first_order, second_order, wholes)


def _edges_of(trial: Trial, component: int, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The [edge, coordinate] directions and [edge, row, position] code of its present features."""
    held = torch.from_numpy(np.flatnonzero(trial.dictionary.mask[component]))
    code = trial.code[:, int(rows[0]) : int(rows[-1]) + 1].index_select(0, held.to(trial.code.device))
    return trial.dictionary.decoders[held, trial.subject.layout.columns[component]], code


@torch.enable_grad()
def _differentiate(trial: Trial, rows: Tensor, generator: torch.Generator) -> _Derivatives:
    shape, metric = (len(rows), trial.examples.ids.shape[1], trial.subject.d_model), trial.examples.metric
    places = sorted(set(trial.subject.places.values()))
    inputs = [trial.code.new_zeros(shape, requires_grad=True) for _ in places]
    logits = trial.logits(rows, dict(zip(places, inputs, strict=True)))

    def pull_back(outputs: list[Tensor], vectors: list[Tensor] | None, differentiable: bool = False) -> list[Tensor]:
        options = {"retain_graph": True, "create_graph": differentiable, "materialize_grads": True}
        return list(torch.autograd.grad(outputs, inputs, vectors, **options))

    total = metric(logits, rows).sum()
    if isinstance(metric, LogProbabilities):
        # Held constant, the slope in the logits leaves the Fisher information out of the Hessian.
        gradients = pull_back([logits], list(torch.autograd.grad(total, logits)), differentiable=True)
        signs, draws = metric.curvature(logits, rows, _FISHER_SAMPLES, generator)
    else:
        signs, draws = logits.new_zeros(len(rows)), iter(())
        gradients = pull_back([total], None, differentiable=True)
    samples = [pull_back([logits], [draw]) for draw in draws]
    bend = logits.new_zeros(len(places), *shape[:2])
    for _ in range(_HESSIAN_PROBES):
        probe = random_signs((len(places), *shape), generator).to(logits.device)
        bend += (probe * torch.stack(pull_back(gradients, list(probe)))).mean(3) / _HESSIAN_PROBES
    slopes = {place: torch.stack(each).detach() for place, *each in zip(places, gradients, *samples, strict=True)}
    return _Derivatives(slopes, dict(zip(places, bend, strict=True)), signs)


def indirect_effects(trial: Trial, integrated: bool) -> np.ndarray:
    """[component, feature], to first order or by integrated gradients. An absent edge has none.

    The path takes out one component's present edges together, so their effects add up to that of doing so.
    """
    subject, mask = trial.subject, trial.dictionary.mask
    effects, written = np.zeros(mask.shape), trial.reconstruction()
    for rows in trial.gradient_batches:
        unedited = written.new_zeros(len(rows), written.shape[1], subject.d_model)
        plain = {} if integrated else _gradients(trial, rows, dict.fromkeys(subject.places.values(), unedited))
        for component, (name, columns) in enumerate(zip(subject.layout.names, subject.layout.columns, strict=True)):
            place, removed = subject.places[name], written[rows, :, columns] @ subject.bases[name]
            path = ({place: -(step + 0.5) / _INTEGRATION_STEPS * removed} for step in range(_INTEGRATION_STEPS))
            slopes = [_gradients(trial, rows, point)[place] for point in path] if integrated else [plain[place]]
            slope = torch.stack(slopes).mean(0) @ subject.bases[name].T
            directions, code = _edges_of(trial, component, rows)
            sums = torch.linalg.vecdot(code.flatten(1) @ slope.flatten(0, 1), directions)
            effects[component, mask[component]] -= sums.cpu().numpy()
    return effects / trial.examples.sizes.sum()


@torch.enable_grad()
def _gradients(trial: Trial, rows: Tensor, added: dict[Place, Tensor]) -> dict[Place, Tensor]:
    inputs = {place: change.clone().requires_grad_() for place, change in added.items()}
    total = trial.examples.metric(trial.logits(rows, inputs), rows).sum()
    return dict(zip(inputs, torch.autograd.grad(total, list(inputs.values())), strict=True))
