"""The effects of all edges at once, from derivatives.

The screen is a second-order expansion, and its curvature has two parts. The metric's own is the Fisher information,
sampled by backward passes. The network's is taken as alike in all directions, and found by Hessian-vector products.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tdyn.causal.ablation import AblationRunner
from tdyn.causal.metrics import LogProbabilities, random_signs
from tdyn.model.hooked import StreamPosition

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

    slopes: dict[StreamPosition, Tensor]
    """[1 + sample, row, position, d_model]: the gradient, and then the samples of the Fisher information."""
    bend: dict[StreamPosition, Tensor]
    """[row, position]: the mean of the Hessian's diagonal, without the Fisher information."""
    signs: Tensor
    """[row]: of the Fisher information in the Hessian."""


def screen(runner: AblationRunner, seed: int) -> Screen:
    generator, layout = torch.Generator().manual_seed(seed), runner.hooked.layout
    batches, wholes = [], np.zeros(len(layout.names))
    for rows in runner.gradient_batches:
        found, orders = _differentiate(runner, rows, generator), []
        for component, (name, columns) in enumerate(zip(layout.names, layout.columns, strict=True)):
            place = runner.hooked.places[name]
            slopes, bend = found.slopes[place] @ runner.hooked.bases[name].T, found.bend[place]
            directions, code = _edges_of(runner, component, rows)
            along = (torch.einsum("ew,rpw->erp", directions, each) for each in slopes)
            first = -torch.linalg.vecdot(next(along), code)
            fisher = torch.zeros_like(code)
            for sample in along:
                fisher.addcmul_(sample, sample)
            curvature = fisher.mul_(found.signs[:, None] / _FISHER_SAMPLES)
            curvature.addcmul_(directions.square().sum(1)[:, None, None], bend)
            orders.append(torch.stack([first, torch.linalg.vecdot(curvature, code.square_()) / 2]))

            deviation = runner.deviation[rows, :, columns]
            whole = torch.linalg.vecdot(slopes, deviation)
            curved = whole[1:].square().sum(0) * found.signs[:, None] / _FISHER_SAMPLES
            wholes[component] += float(((curved + bend * deviation.square().sum(2)) / 2 - whole[0]).sum())
        batches.append(torch.cat(orders, 1))
    first_order, second_order = runner.examples.by_example(torch.cat(batches, 2))
    return Screen(first_order, second_order, wholes)


def _edges_of(runner: AblationRunner, component: int, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The [edge, coordinate] directions and [edge, row, position] code of its present features."""
    held = torch.from_numpy(np.flatnonzero(runner.dictionary.mask[component]))
    code = runner.code[:, int(rows[0]) : int(rows[-1]) + 1].index_select(0, held.to(runner.code.device))
    return runner.dictionary.decoders[held, runner.hooked.layout.columns[component]], code


@torch.enable_grad()
def _differentiate(runner: AblationRunner, rows: Tensor, generator: torch.Generator) -> _Derivatives:
    shape, metric = (len(rows), runner.examples.ids.shape[1], runner.hooked.d_model), runner.examples.metric
    places = sorted(set(runner.hooked.places.values()))
    inputs = [runner.code.new_zeros(shape, requires_grad=True) for _ in places]
    logits = runner.logits(rows, dict(zip(places, inputs, strict=True)))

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


def indirect_effects(runner: AblationRunner, integrated: bool) -> np.ndarray:
    """[component, feature], to first order or by integrated gradients. An absent edge has none.

    The path takes out one component's present edges together, so their effects add up to that of doing so.
    """
    hooked, mask = runner.hooked, runner.dictionary.mask
    effects, written = np.zeros(mask.shape), runner.reconstruction()
    for rows in runner.gradient_batches:
        unedited = written.new_zeros(len(rows), written.shape[1], hooked.d_model)
        plain = {} if integrated else _gradients(runner, rows, dict.fromkeys(hooked.places.values(), unedited))
        for component, (name, columns) in enumerate(zip(hooked.layout.names, hooked.layout.columns, strict=True)):
            place, removed = hooked.places[name], written[rows, :, columns] @ hooked.bases[name]
            path = ({place: -(step + 0.5) / _INTEGRATION_STEPS * removed} for step in range(_INTEGRATION_STEPS))
            slopes = [_gradients(runner, rows, point)[place] for point in path] if integrated else [plain[place]]
            slope = torch.stack(slopes).mean(0) @ hooked.bases[name].T
            directions, code = _edges_of(runner, component, rows)
            sums = torch.linalg.vecdot(code.flatten(1) @ slope.flatten(0, 1), directions)
            effects[component, mask[component]] -= sums.cpu().numpy()
    return effects / runner.examples.sizes.sum()


@torch.enable_grad()
def _gradients(
    runner: AblationRunner, rows: Tensor, added: dict[StreamPosition, Tensor]
) -> dict[StreamPosition, Tensor]:
    inputs = {place: change.clone().requires_grad_() for place, change in added.items()}
    total = runner.examples.metric(runner.logits(rows, inputs), rows).sum()
    return dict(zip(inputs, torch.autograd.grad(total, list(inputs.values())), strict=True))
