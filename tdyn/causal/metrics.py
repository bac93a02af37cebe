"""A task's text as the model takes it, and the metric that scores it. Every metric is a loss: lower is better."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from crosscoders import InputError
from tdyn.inputs.probe.tokenization import PADDING

_SIGN_PATTERNS = 64


@dataclass(frozen=True)
class LogProbabilities:
    """−Σ weight · log p(target), with both as [row, position, term]. A row's weights lean one way or cancel."""

    targets: Tensor
    weights: Tensor

    @cached_property
    def scored(self) -> Tensor:
        """[row, position]: where logits are needed."""
        return (self.weights != 0).any(2)

    def __call__(self, logits: Tensor, rows: Tensor) -> Tensor:
        """Each row's loss, from the [token, vocabulary] logits at its scored positions."""
        return self.of_runs([logits], rows)

    def of_runs(self, runs: Iterable[Tensor], rows: Tensor) -> Tensor:
        """The same, from those logits in consecutive runs."""
        scored, done, parts = self.scored[rows], 0, []
        targets, weights = self.targets[rows][scored], self.weights[rows][scored]
        for logits in runs:
            parts.append(logits.log_softmax(1).gather(1, targets[done : done + len(logits)].to(logits.device)))
            done += len(logits)
        terms = (torch.cat(parts) * weights.to(parts[0].device)).sum(1).double()
        return -terms.new_zeros(scored.shape).masked_scatter(scored.to(terms.device), terms).sum(1)

    def curvature(
        self, logits: Tensor, rows: Tensor, samples: int, generator: torch.Generator
    ) -> tuple[Tensor, Iterator[Tensor]]:
        """Each row's sign, and random u for which sign · E[uuᵀ] is the loss's Hessian in each token's logits."""
        totals = self.weights[rows].sum(2)
        signs, totals = totals.sum(1).sign().to(logits.device), totals[self.scored[rows]].to(logits.device)
        probabilities = logits.detach().softmax(1)
        roots = (probabilities * totals.abs()[:, None]).sqrt_()

        def draw() -> Tensor:
            # Tokens share a few patterns of signs, which is far quicker than drawing one for every logit.
            patterns = random_signs((_SIGN_PATTERNS, logits.shape[1]), generator).to(logits.device)
            choice = torch.randint(2 * _SIGN_PATTERNS, (len(logits),), generator=generator).to(logits.device)
            noise = torch.cat([patterns, -patterns])[choice].mul_(roots)
            return noise.addcmul_(probabilities, noise.sum(1, keepdim=True), value=-1)

        return signs, (draw() for _ in range(samples if totals.any() else 0))


@dataclass(frozen=True)
class UserMetric:
    """The user's function of [sequence, position, vocabulary] logits and [sequence, position] ids."""

    function: Callable[[Tensor, Tensor], Tensor]
    ids: Tensor
    name: str
    version: str
    """A digest of its file. A function passed in Python may depend on anything, so it gets a new one each time."""

    @cached_property
    def scored(self) -> Tensor:
        return torch.ones_like(self.ids, dtype=torch.bool)

    def __call__(self, logits: Tensor, rows: Tensor) -> Tensor:
        ids = self.ids[rows].to(logits.device)
        try:
            losses = self.function(logits.view(*ids.shape, -1), ids)
        except (IndexError, RuntimeError, TypeError) as error:
            raise InputError(
                f"the metric of {self.name} failed on (logits, ids), whose padding is -1: {error}"
            ) from error
        if not isinstance(losses, Tensor) or losses.shape != (len(ids),):
            got = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise InputError(f"the metric of {self.name} must give a tensor with a loss for each sequence, not {got}")
        if not losses.isfinite().all():
            raise InputError(f"the metric of {self.name} gave NaN or an infinite value")
        if logits.requires_grad and not losses.requires_grad:
            raise InputError(f"the metric of {self.name} must be differentiable in the logits")
        return losses.double()

    def of_runs(self, runs: Iterable[Tensor], rows: Tensor) -> Tensor:
        return self(torch.cat(list(runs)), rows)

    def fingerprint(self, vocabulary: int, count: int, device: torch.device) -> list[str]:
        """What it makes of fixed logits on the first rows, which may show a change in what it imports."""
        fixed = 3 * torch.randn(self.ids.shape[1], vocabulary, generator=torch.Generator().manual_seed(0))
        with torch.enable_grad():
            losses = (
                self(fixed.to(device).requires_grad_().repeat(len(r), 1), r) for r in torch.arange(count).split(2)
            )
            return [f"{loss:.4g}" for each in losses for loss in each.tolist()]


@dataclass(frozen=True)
class Examples:
    """Independent examples, each made of one or two rows of tokens."""

    ids: Tensor
    """[row, position], padded on the right."""
    editable: Tensor
    """[row, position]: false on tokens of the kinds that the fit leaves out."""
    owners: Tensor
    """[row]: its example."""
    sizes: np.ndarray
    """[example]: the tokens scored, or 1 where the metric is per example."""
    metric: LogProbabilities | UserMetric
    counterfactual: Tensor | None = None
    """Other ids, position for position."""

    def by_example(self, values: Tensor) -> np.ndarray:
        """Sum [..., row] into [..., example]."""
        sums = torch.zeros(*values.shape[:-1], len(self.sizes), dtype=torch.float64)
        return sums.index_add_(-1, self.owners, values.cpu().double()).numpy()


def next_token_loss(ids: Tensor) -> LogProbabilities:
    following = pad(ids[:, 1:], (0, 1), value=PADDING)[..., None]
    return LogProbabilities(following.clamp_min(0), (following != PADDING).float())


def against_random_tokens(right: LogProbabilities, vocabulary: int, seed: int) -> LogProbabilities:
    """The logit of a random token minus that of the right one."""
    rivals = torch.randint(vocabulary, right.targets.shape, generator=torch.Generator().manual_seed(seed))
    return LogProbabilities(torch.cat([right.targets, rivals], 2), torch.cat([right.weights, -right.weights], 2))


def random_signs(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randint(2, shape, generator=generator, dtype=torch.float32).mul_(2).sub_(1)
