"""A task's text as the model takes it, and the metric that scores it. Every metric is a loss: lower is better."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int, Real
from torch import Tensor
from torch.nn.functional import pad

from crosscoders import InputError
from tdyn.inputs.probe.encoding import PADDING

_SIGN_PATTERNS = 64
"""Tokens share this many patterns of random signs. More would be nearer to independent draws, and slower."""
_FINGERPRINT_ROWS = 2
"""A user's metric is tried on this many rows at a time, since each row has logits for the whole vocabulary."""

type MetricFunction = Callable[
    [Float[Tensor, "row position vocabulary"], Int[Tensor, "row position"]], Float[Tensor, " row"]
]


@dataclass(frozen=True)
class LogProbabilities:
    """The loss −Σ weight · log p(target), summed over a row's positions and terms.

    A row's weights lean one way or cancel. The methods take the indices of some rows, and the logits at those rows'
    scored positions.
    """

    targets: Int[Tensor, "row position term"]
    weights: Float[Tensor, "row position term"]

    @cached_property
    def scored(self) -> Bool[Tensor, "row position"]:
        """Say where logits are needed."""
        return (self.weights != 0).any(2)

    def __call__(self, logits: Float[Tensor, "token vocabulary"], rows: Int[Tensor, " row"]) -> Float[Tensor, " row"]:
        return self.of_runs([logits], rows)

    def of_runs(
        self, runs: Iterable[Float[Tensor, "_token vocabulary"]], rows: Int[Tensor, " row"]
    ) -> Float[Tensor, " row"]:
        """Give each row's loss, from logits that arrive in consecutive runs."""
        scored = self.scored[rows]
        targets = self.targets[rows][scored]
        weights = self.weights[rows][scored]
        parts = []
        done = 0
        for logits in runs:
            parts.append(logits.log_softmax(1).gather(1, targets[done : done + len(logits)].to(logits.device)))
            done += len(logits)
        terms = (torch.cat(parts) * weights.to(parts[0].device)).sum(1).double()
        return -terms.new_zeros(scored.shape).masked_scatter(scored.to(terms.device), terms).sum(1)

    def curvature(
        self,
        logits: Float[Tensor, "token vocabulary"],
        rows: Int[Tensor, " row"],
        samples: int,
        generator: torch.Generator,
    ) -> tuple[Float[Tensor, " row"], Iterator[Float[Tensor, "token vocabulary"]]]:
        """Give each row's sign, and random u for which sign · E[uuᵀ] is the loss's Hessian in each token's logits.

        That Hessian is w · (diag p − ppᵀ), where w is the token's total weight. If every w is zero, no u is drawn.
        """
        totals = self.weights[rows].sum(2)
        signs = totals.sum(1).sign().to(logits.device)
        totals = totals[self.scored[rows]].to(logits.device)
        probabilities = logits.detach().softmax(1)
        roots = (probabilities * totals.abs()[:, None]).sqrt_()

        def draw() -> Float[Tensor, "token vocabulary"]:
            # Tokens share a few patterns of signs, which is far quicker than drawing one for every logit.
            patterns = random_signs((_SIGN_PATTERNS, logits.shape[1]), generator).to(logits.device)
            choice = torch.randint(2 * _SIGN_PATTERNS, (len(logits),), generator=generator).to(logits.device)
            noise = torch.cat([patterns, -patterns])[choice].mul_(roots)
            return noise.addcmul_(probabilities, noise.sum(1, keepdim=True), value=-1)

        return signs, (draw() for _ in range(samples if totals.any() else 0))


@dataclass(frozen=True)
class UserMetric:
    """A loss that the user's function computes from logits and ids. It is called as `LogProbabilities` is."""

    function: MetricFunction
    ids: Int[Tensor, "row position"]
    name: str
    version: str
    """This is a digest of its file. A function passed in Python may depend on anything, so it always gets a new one."""

    @cached_property
    def scored(self) -> Bool[Tensor, "row position"]:
        return torch.ones_like(self.ids, dtype=torch.bool)

    def __call__(self, logits: Float[Tensor, "token vocabulary"], rows: Int[Tensor, " row"]) -> Float[Tensor, " row"]:
        ids = self.ids[rows].to(logits.device)
        by_row = rearrange(logits, "(row position) vocabulary -> row position vocabulary", row=len(rows))
        try:
            losses = self.function(by_row, ids)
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

    def of_runs(
        self, runs: Iterable[Float[Tensor, "_token vocabulary"]], rows: Int[Tensor, " row"]
    ) -> Float[Tensor, " row"]:
        return self(torch.cat(list(runs)), rows)

    def fingerprint(self, vocabulary: int, count: int, device: torch.device) -> list[str]:
        """Give the first `count` rows' losses on fixed logits, which may show a change in what the function imports."""
        fixed = 3 * torch.randn(self.ids.shape[1], vocabulary, generator=torch.Generator().manual_seed(0))
        losses = []
        with torch.enable_grad():
            for rows in torch.arange(count).split(_FINGERPRINT_ROWS):
                losses += self(fixed.to(device).requires_grad_().repeat(len(rows), 1), rows).tolist()
        return [f"{loss:.4g}" for loss in losses]


@dataclass(frozen=True)
class Examples:
    """Independent examples, each made of one or two rows of tokens."""

    ids: Int[Tensor, "row position"]
    """They are padded on the right."""
    editable: Bool[Tensor, "row position"]
    """It is false on tokens of the kinds that the fit leaves out."""
    owners: Int[Tensor, " row"]
    """Each row belongs to the example with this index."""
    sizes: Real[np.ndarray, " example"]
    """An example's size is the number of its scored tokens, or 1 where the metric is per example."""
    metric: LogProbabilities | UserMetric
    counterfactual: Int[Tensor, "row position"] | None = None
    """These are the ids with the corrupt prompt, position for position."""

    def by_example(self, values: Float[Tensor, "*batch row"]) -> Float[np.ndarray, "*batch example"]:
        """Sum the values of each example's rows."""
        sums = torch.zeros(*values.shape[:-1], len(self.sizes), dtype=torch.float64)
        return sums.index_add_(-1, self.owners, values.cpu().double()).numpy()


def next_token_loss(ids: Int[Tensor, "row position"]) -> LogProbabilities:
    following = pad(ids[:, 1:], (0, 1), value=PADDING)[..., None]
    return LogProbabilities(following.clamp_min(0), (following != PADDING).float())


def against_random_tokens(right: LogProbabilities, vocabulary: int, seed: int) -> LogProbabilities:
    """Make the loss that is the logit of a random token minus that of the right one."""
    rivals = torch.randint(vocabulary, right.targets.shape, generator=torch.Generator().manual_seed(seed))
    return LogProbabilities(torch.cat([right.targets, rivals], 2), torch.cat([right.weights, -right.weights], 2))


def random_signs(shape: tuple[int, ...], generator: torch.Generator) -> Float[Tensor, "*shape"]:
    return torch.randint(2, shape, generator=generator, dtype=torch.float32).mul_(2).sub_(1)
