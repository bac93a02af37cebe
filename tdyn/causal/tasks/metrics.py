"""A task's text as the model takes it, and the metric that scores it. Every metric is a loss: lower is better."""

from collections.abc import Callable, Iterable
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
        targets = self.targets[rows][self.scored[rows]].to(logits.device)
        return self.of_terms(logits.log_softmax(1).gather(1, targets), rows)

    def of_runs(
        self, runs: Iterable[Float[Tensor, "_token vocabulary"]], rows: Int[Tensor, " row"]
    ) -> Float[Tensor, " row"]:
        """Give each row's loss, from logits that arrive in consecutive runs, which it may overwrite."""
        return self.of_terms(log_probabilities(runs, self.targets[rows][self.scored[rows]]), rows)

    def of_terms(self, terms: Float[Tensor, "token term"], rows: Int[Tensor, " row"]) -> Float[Tensor, " row"]:
        """Give each row's loss, from the log p(target) at its scored positions."""
        scored = self.scored[rows]
        by_token = (terms * self.weights[rows][scored].to(terms.device)).sum(1).double()
        return -by_token.new_zeros(scored.shape).masked_scatter(scored.to(terms.device), by_token).sum(1)


def log_probabilities(
    runs: Iterable[Float[Tensor, "_token vocabulary"]], targets: Int[Tensor, "token term"]
) -> Float[Tensor, "token term"]:
    """Give each log p(target), from logits that arrive in consecutive runs, which it may overwrite."""
    parts = []
    done = 0
    for logits in runs:
        parts.append(normalised(logits).gather(1, targets[done : done + len(logits)].to(logits.device)))
        done += len(logits)
    return torch.cat(parts)


def normalised(logits: Float[Tensor, "token vocabulary"]) -> Float[Tensor, "token vocabulary"]:
    """Take the log softmax. A CPU does it in place if it can, since fresh memory costs more there than the sums."""
    return torch.log_softmax(logits, 1, out=logits if logits.is_cpu and not logits.requires_grad else None)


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
