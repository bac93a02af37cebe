"""The effects of all edges at once, from derivatives.

The screen is a second-order expansion, and its curvature has two parts. The metric's own is the Fisher information,
sampled by backward passes. The network's is taken as alike in all directions, and found by Hessian-vector products.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor

from tdyn.causal.ablation import AblationRunner
from tdyn.causal.tasks.metrics import LogProbabilities
from tdyn.causal.tasks.scoring import random_signs, token_places
from tdyn.model.hooked import StreamEdits, StreamPosition

_FISHER_SAMPLES = 8
"""Each sample costs a backward pass, and more would make the metric's curvature less noisy."""
_HESSIAN_PROBES = 2
"""Each probe costs a Hessian-vector product. Few are needed, as each is averaged over all of d_model."""
_INTEGRATION_STEPS = 10
"""Each step costs a forward and a backward pass for every component, and more would follow the path more closely."""


@dataclass(frozen=True)
class Screen:
    """The two terms of each present edge's effect. Edges are in the order of `np.argwhere(mask)`."""

    first_order: Float[np.ndarray, "edge example"]
    second_order: Float[np.ndarray, "edge example"]
    wholes: Float[np.ndarray, "2 component example"]
    """These are the same two terms for ablating each whole component."""


@dataclass(frozen=True)
class _Derivatives:
    """The derivatives of one batch's loss at one point in the stream."""

    slopes: Float[Tensor, "slope row position coordinate"]
    """The first is the gradient, and the rest are the samples of the Fisher information."""
    mean_curvature: Float[Tensor, "row position"]
    """This is the mean of the Hessian's diagonal, without the Fisher information."""
    signs: Float[Tensor, " row"]
    """The Fisher information enters each row's Hessian with this sign."""

    def in_basis(self, basis: Float[Tensor, "coordinate d_model"]) -> Self:
        return replace(self, slopes=self.slopes @ basis.T)

    def edge_terms(
        self, directions: Float[Tensor, "edge coordinate"], code: Float[Tensor, "edge row position"]
    ) -> Float[Tensor, "2 edge row"]:
        """Give the first-order and second-order terms of removing each edge. This overwrites `code`."""
        projection = "edge coordinate, row position coordinate -> edge row position"
        along = (einsum(directions, slope, projection) for slope in self.slopes)
        first_order = -torch.linalg.vecdot(next(along), code)
        fisher = torch.zeros_like(code)
        for sample in along:
            fisher.addcmul_(sample, sample)
        curvature = fisher.mul_(self.signs[:, None] / _FISHER_SAMPLES)
        curvature.addcmul_(directions.square().sum(1)[:, None, None], self.mean_curvature)
        return torch.stack([first_order, torch.linalg.vecdot(curvature, code.square_()) / 2])

    def whole_terms(self, removed: Float[Tensor, "row position coordinate"]) -> Float[Tensor, "2 row"]:
        """Give the first-order and second-order terms of taking out any amounts."""
        along = torch.linalg.vecdot(self.slopes, removed)
        fisher = along[1:].square().sum(0) * self.signs[:, None] / _FISHER_SAMPLES
        return torch.stack([-along[0], (fisher + self.mean_curvature * removed.square().sum(2)) / 2]).sum(2)


def screen(runner: AblationRunner, seed: int) -> Screen:
    """Estimate the effect of ablating each present edge, and each whole component, to second order.

    Taking δ out of the stream changes the loss by about the sum over tokens of

        −g·δ + (s · E[(u·δ)²] + h · |δ|²) / 2

    where g is the gradient, the u are samples of the Fisher information, s is its sign, and h is the network's mean
    curvature. For an edge, δ = (â − its baseline) · v. `seed` fixes the samples.
    """
    hooked, layout = runner.hooked, runner.hooked.layout
    edge_batches, whole_batches = [], []
    for rows in runner.gradient_batches:
        by_point = _differentiate(runner, rows, seed)
        terms, wholes = [], []
        for component, (name, columns) in enumerate(zip(layout.names, layout.columns, strict=True)):
            derivatives = by_point[hooked.stream_positions[name]].in_basis(hooked.bases[name])
            terms.append(derivatives.edge_terms(*_edges_of(runner, component, rows)))
            wholes.append(derivatives.whole_terms(runner.deviation[rows, :, columns]))
        edge_batches.append(torch.cat(terms, dim=1))
        whole_batches.append(torch.stack(wholes, dim=1))
    first_order, second_order = runner.examples.by_example(torch.cat(edge_batches, dim=2))
    return Screen(first_order, second_order, runner.examples.by_example(torch.cat(whole_batches, dim=2)))


def _edges_of(
    runner: AblationRunner, component: int, rows: Int[Tensor, " row"]
) -> tuple[Float[Tensor, "edge coordinate"], Float[Tensor, "edge row position"]]:
    """Give the directions of a component's present edges, and a copy of their code on these consecutive rows."""
    features = torch.from_numpy(np.flatnonzero(runner.dictionary.mask[component]))
    code = runner.code[:, int(rows[0]) : int(rows[-1]) + 1].index_select(0, features.to(runner.code.device))
    return runner.dictionary.decoders[features, runner.hooked.layout.columns[component]], code


@torch.enable_grad()
def _differentiate(runner: AblationRunner, rows: Int[Tensor, " row"], seed: int) -> dict[StreamPosition, _Derivatives]:
    points = sorted(set(runner.hooked.stream_positions.values()))
    shape = len(rows), runner.examples.ids.shape[1], runner.hooked.d_model
    inputs = [runner.code.new_zeros(shape, requires_grad=True) for _ in points]
    states = runner.final_states(rows, StreamEdits(dict(zip(points, inputs, strict=True))))

    def pull_back(
        outputs: list[Float[Tensor, "*output"]],
        vectors: list[Float[Tensor, "*output"]] | None,
        differentiable: bool = False,
    ) -> list[Float[Tensor, "row position d_model"]]:
        options = {"retain_graph": True, "create_graph": differentiable, "materialize_grads": True}
        return list(torch.autograd.grad(outputs, inputs, vectors, **options))

    if isinstance(runner.examples.metric, LogProbabilities):
        # Held constant, the slope in the outputs leaves the Fisher information out of the Hessian.
        outputs, slope, signs, draws = runner.scorer.expand(states, rows, range(seed, seed + _FISHER_SAMPLES))
        samples = [pull_back([outputs], [draw]) for draw in draws]
        gradients = pull_back([outputs], [slope], differentiable=True)
    else:
        gradients = pull_back([runner.scorer.losses(states, rows).sum()], None, differentiable=True)
        signs, samples = states.new_zeros(len(rows)), []
    # For random signs r, the mean of r ⊙ Hr is the Hessian's diagonal (Hutchinson's estimator).
    curvatures = states.new_zeros(len(points), *shape[:2])
    places = (token_places(rows, shape[1]) * len(points) + torch.arange(len(points))[:, None, None]).flatten()
    for count in range(_HESSIAN_PROBES):
        probe = random_signs(places, shape[2], seed + _FISHER_SAMPLES + count, states.device).view(-1, *shape)
        curvatures += (probe * torch.stack(pull_back(gradients, list(probe)))).mean(3) / _HESSIAN_PROBES
    return {
        point: _Derivatives(torch.stack(slopes).detach(), curvature, signs)
        for point, curvature, *slopes in zip(points, curvatures, gradients, *samples, strict=True)
    }


def indirect_effects(runner: AblationRunner, integrated: bool) -> Float[np.ndarray, "component feature"]:
    """Estimate each edge's effect as −Σ (â − its baseline) · (g·v) over tokens, per unit of the examples' size.

    g is the gradient of the unedited loss or, if `integrated`, its mean along the path that takes out all of one
    component's present edges. Their effects then add up to that of doing so. An absent edge has no effect.
    """
    hooked, mask = runner.hooked, runner.dictionary.mask
    written = runner.reconstruction()
    effects, points = np.zeros(mask.shape), hooked.stream_positions.values()
    for rows in runner.gradient_batches:
        nothing = written.new_zeros(len(rows), written.shape[1], hooked.d_model)
        plain = {} if integrated else stream_gradients(runner, rows, dict.fromkeys(points, nothing))
        for component, (name, columns) in enumerate(zip(hooked.layout.names, hooked.layout.columns, strict=True)):
            point, basis = hooked.stream_positions[name], hooked.bases[name]
            if integrated:
                gradient = _mean_gradient(runner, rows, point, written[rows, :, columns] @ basis)
            else:
                gradient = plain[point]
            slope = rearrange(gradient @ basis.T, "row position coordinate -> (row position) coordinate")
            directions, code = _edges_of(runner, component, rows)
            sums = torch.linalg.vecdot(rearrange(code, "edge row position -> edge (row position)") @ slope, directions)
            effects[component, mask[component]] -= sums.cpu().numpy()
    return effects / runner.examples.sizes.sum()


def _mean_gradient(
    runner: AblationRunner,
    rows: Int[Tensor, " row"],
    point: StreamPosition,
    removed: Float[Tensor, "row position d_model"],
) -> Float[Tensor, "row position d_model"]:
    """Average the gradient, by the midpoint rule, along the path that takes `removed` out of the stream."""
    shares = ((step + 0.5) / _INTEGRATION_STEPS for step in range(_INTEGRATION_STEPS))
    return torch.stack([stream_gradients(runner, rows, {point: -share * removed})[point] for share in shares]).mean(0)


@torch.enable_grad()
def stream_gradients(
    runner: AblationRunner,
    rows: Int[Tensor, " row"],
    added: dict[StreamPosition, Float[Tensor, "row position d_model"]],
) -> dict[StreamPosition, Float[Tensor, "row position d_model"]]:
    """Give the gradient of these rows' loss at each point, with the given changes added there."""
    inputs = {point: change.clone().requires_grad_() for point, change in added.items()}
    total = runner.losses_with(rows, inputs).sum()
    return dict(zip(inputs, torch.autograd.grad(total, list(inputs.values())), strict=True))
