"""From the states that the LM head takes to the examples' losses: by the whole head, or by a shortlist of its rows."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from crosscoders.sparse import CsrPattern
from tdyn.causal.tasks.metrics import LogProbabilities, UserMetric, log_probabilities, normalised
from tdyn.model.hooked import HookedCheckpoint, at_scored

_SIGNS_DRAWN = 2**20
"""Tokens share patterns of this many random signs in all, which is far quicker than drawing one for every logit."""
_LEAST_PATTERNS, _MOST_PATTERNS = 64, 1024
"""Like tokens that share a pattern share its noise too, so there are this many however wide or narrow they are."""
_LIKELIEST = 64
"""A token's shortlist has this many of its likeliest successors. More would leave less to the sample, and be slower."""
_DRAWN = 128
"""It has this many more, drawn from the rest by their probability. More would send fewer tokens to the whole head."""
_CHECKED_AT_ONCE = 128
"""The whole head takes this many tokens at a time, and at least once a pass. Fewer would agree too often by chance."""
_TOLERANCE = 0.02
"""Checked tokens agree if their error is within this share of their KL divergence. Less would check more of them."""
_ROUNDING = 1e-5
"""In fp32 the whole head itself is off by about this many nats on a token."""
_LARGEST_CHANGE = 60
"""A logit's change is capped here, so that the exponential stays finite. The check then goes on past such a token."""
_LEAST_VOCABULARY = 8192
"""With fewer tokens the whole head is about as quick as a shortlist, whose products are sparse."""
_LEAST_HEAD_SHARE = 0.25
"""Where the head has less than this share of the layers' arithmetic, there is little to save."""
_LEAST_SCORED = 4 * _CHECKED_AT_ONCE
"""On fewer scored tokens, as of minimal pairs, the check would take much of what the shortlist saves."""


class Expansion(NamedTuple):
    """The loss to second order in some `outputs` of the model, which have a row for each scored token."""

    outputs: Float[Tensor, "token output"]
    slope: Float[Tensor, "token output"]
    signs: Float[Tensor, " row"]
    draws: Iterator[Float[Tensor, "token output"]]
    """These are random u, for which its row's sign · E[uuᵀ] is the loss's Hessian in a token's outputs."""


class Scorer:
    """It scores some examples by the whole LM head. `clean` has their final states with nothing edited."""

    takes_copies = True
    """A batch may hold a row several times, under different edits."""

    def __init__(
        self,
        hooked: HookedCheckpoint,
        metric: LogProbabilities | UserMetric,
        clean: Float[Tensor, "row position state"],
    ) -> None:
        self._hooked = hooked
        self._metric = metric
        self._clean = clean

    @cached_property
    @torch.no_grad()
    def unedited(self) -> Float[Tensor, " row"]:
        scored = self._metric.scored
        batches = torch.arange(len(scored)).split(self._hooked.batch_rows(scored.long()))
        return torch.cat([self.losses(self._clean[rows], rows) for rows in batches])

    def losses(self, states: Float[Tensor, "row position state"], rows: Int[Tensor, " row"]) -> Float[Tensor, " row"]:
        """Give the losses of these rows of the examples, from their final states."""
        chosen = at_scored(states, self._metric.scored[rows])
        if torch.is_grad_enabled():
            return self._metric(self._hooked.logits_of(chosen), rows)
        return self._metric.of_runs(self._hooked.runs_of(chosen), rows)

    def expand(
        self, states: Float[Tensor, "row position state"], rows: Int[Tensor, " row"], seeds: Iterable[int]
    ) -> Expansion:
        """Expand a loss of log probabilities about the unedited `states`, with a draw for each seed.

        Its Hessian in a token's logits is w · (diag p − ppᵀ), where w is the token's total weight. If every w is zero,
        nothing is drawn.
        """
        assert isinstance(self._metric, LogProbabilities)
        scored, totals = self._metric.scored[rows], self._metric.weights[rows].sum(2)
        outputs, losses, probabilities = self._outputs(at_scored(states, scored), rows)
        (slope,) = torch.autograd.grad(losses.sum(), outputs)
        roots = (probabilities * totals[scored].abs()[:, None].to(states.device)).sqrt_()
        places = token_places(rows, scored.shape[1])[scored]

        def draw(seed: int) -> Float[Tensor, "token _output"]:
            noise = random_signs(places, roots.shape[1], seed, states.device).mul_(roots)
            return self._centred(noise, probabilities, rows)

        return Expansion(
            outputs, slope, totals.sum(1).sign().to(states.device), map(draw, seeds if totals.any() else ())
        )

    def _outputs(
        self, states: Float[Tensor, "token state"], rows: Int[Tensor, " row"]
    ) -> tuple[Float[Tensor, "token output"], Float[Tensor, " row"], Float[Tensor, "token successor"]]:
        """Give the outputs in which the loss is expanded, the losses, and the probabilities of the successors."""
        logits = self._hooked.logits_of(states)
        return logits, self._metric(logits, rows), logits.detach().softmax(1)

    def _centred(
        self,
        noise: Float[Tensor, "token successor"],
        probabilities: Float[Tensor, "token successor"],
        rows: Int[Tensor, " row"],
    ) -> Float[Tensor, "token output"]:
        """Turn noise whose covariance is diag p into a draw in the outputs."""
        return noise.addcmul_(probabilities, noise.sum(1, keepdim=True), value=-1)


class _Shortlists(NamedTuple):
    """What is kept of each scored token's unedited prediction."""

    states: Float[Tensor, "token state"]
    mean_row: Float[Tensor, "token state"]
    """This is the mean of the LM head's rows under the whole prediction."""
    ids: Int[Tensor, "token listed"]
    """The likeliest successors come first, and then those that were drawn."""
    shares: Float[Tensor, "token listed"]
    """Each of the likeliest has its probability, and the drawn ones share the rest equally."""
    targets: Int[Tensor, "token term"]
    terms: Float[Tensor, "token term"]
    """These are the log p(target)."""

    def pattern(self) -> CsrPattern:
        count, listed = self.ids.shape
        return CsrPattern.of(torch.arange(count).repeat_interleave(listed), self.ids.flatten(), count)


class ShortlistScorer(Scorer):
    """It spares most of a large, linear LM head on a CPU.

    Let an edit change a token's logits by c, less their mean change under the unedited prediction p. A target's log
    probability then changes by its own c, less the KL divergence

        log(1 + Σ p · (exp(c) − 1 − c)).

    All of that is exact but the sum, which is of second order in c. It is taken exactly over the likeliest successors,
    and sampled over the rest. Then the whole head takes over the tokens whose sample is most in doubt, a run at a time,
    until a run agrees with its estimate. Gradients, which only rank, are those of the estimate.
    """

    takes_copies = False
    """Each edit needs a check of its own."""
    _metric: LogProbabilities

    @cached_property
    @torch.no_grad()
    def _all(self) -> _Shortlists:
        scored = self._metric.scored
        states, targets = at_scored(self._clean, scored), self._metric.targets[scored]
        offsets = 1 - torch.rand(len(states), 1, generator=torch.Generator().manual_seed(0))
        runs = zip(*(each.split(_CHECKED_AT_ONCE) for each in (states, targets, offsets)), strict=True)
        return _Shortlists(*map(torch.cat, zip(*(self._shortlist(*run) for run in runs), strict=True)))

    def _shortlist(
        self,
        states: Float[Tensor, "token state"],
        targets: Int[Tensor, "token term"],
        offsets: Float[Tensor, "token 1"],
    ) -> _Shortlists:
        logs = normalised(self._hooked.logits_of(states))
        terms, probabilities = logs.gather(1, targets), logs.exp_()
        mean_row = probabilities @ self._hooked.head.weight
        likeliest = probabilities.topk(_LIKELIEST, sorted=False)
        # Evenly spaced draws vary less than independent ones.
        cumulative = probabilities.scatter_(1, likeliest.indices, 0).cumsum_(1)
        share = cumulative[:, -1:] / _DRAWN
        drawn = torch.searchsorted(cumulative, (torch.arange(_DRAWN) + offsets) * share).clamp_max(logs.shape[1] - 1)
        shares = torch.cat([likeliest.values, share.expand_as(drawn)], 1)
        return _Shortlists(states, mean_row, torch.cat([likeliest.indices, drawn], 1), shares, targets, terms)

    def _of_rows(self, rows: Int[Tensor, " row"]) -> _Shortlists:
        scored = self._metric.scored
        tokens = (scored.flatten().cumsum(0).view_as(scored) - 1)[rows][scored[rows]]
        return _Shortlists(*(each.index_select(0, tokens) for each in self._all))

    @cached_property
    def unedited(self) -> Float[Tensor, " row"]:
        return self._metric.of_terms(self._all.terms, torch.arange(len(self._clean)))

    def losses(self, states: Float[Tensor, "row position state"], rows: Int[Tensor, " row"]) -> Float[Tensor, " row"]:
        scored, lists = self._metric.scored[rows], self._of_rows(rows)
        chosen = at_scored(states, scored)
        terms, divergence, doubt = self._estimate(chosen, lists)
        if not torch.is_grad_enabled():
            weights = self._metric.weights[rows][scored]
            for run in doubt.argsort(descending=True).split(_CHECKED_AT_ONCE):
                exact = log_probabilities(self._hooked.runs_of(chosen[run]), lists.targets[run])
                errors = torch.linalg.vecdot(exact - terms[run], weights[run])
                # The estimate's error is alike in all of a token's terms, so this is the true divergence.
                true_divergence = divergence[run] + terms[run, 0] - exact[:, 0]
                allowed = _TOLERANCE * true_divergence @ weights[run].sum(1).abs() + _ROUNDING * len(run)
                terms[run] = exact
                if errors.sum().abs() + errors.norm() <= allowed:
                    break
        return self._metric.of_terms(terms, rows)

    def _estimate(
        self, states: Float[Tensor, "token state"], lists: _Shortlists
    ) -> tuple[Float[Tensor, "token term"], Float[Tensor, " token"], Float[Tensor, " token"]]:
        """Give each log p(target), each token's KL divergence, and a measure of the sample's error there."""
        head, moved = self._hooked.head.weight, states - lists.states
        mean = torch.linalg.vecdot(moved, lists.mean_row)[:, None]
        changes = lists.pattern().sampled_matmul(moved, head).view_as(lists.shares) - mean
        changes = changes.clamp_max(_LARGEST_CHANGE)
        remainders = lists.shares * (changes.expm1() - changes)
        divergence = remainders.sum(1).log1p()
        terms = lists.terms + torch.linalg.vecdot(head[lists.targets], moved[:, None]) - mean - divergence[:, None]
        # The error is as if the changes in the tail were normal, so a sample that missed the largest is in doubt too.
        variance, centre = torch.var_mean(changes.detach()[:, _LIKELIEST:], dim=1)
        error = lists.shares[:, -1].log() + centre + variance + (-(-variance).expm1()).log() / 2
        return terms, divergence, error - remainders.detach()[:, :_LIKELIEST].sum(1).log1p()

    def _outputs(
        self, states: Float[Tensor, "token state"], rows: Int[Tensor, " row"]
    ) -> tuple[Float[Tensor, "token output"], Float[Tensor, " row"], Float[Tensor, "token successor"]]:
        lists = self._of_rows(rows)
        return states, self._metric.of_terms(self._estimate(states, lists)[0], rows), lists.shares

    def _centred(
        self,
        noise: Float[Tensor, "token successor"],
        probabilities: Float[Tensor, "token successor"],
        rows: Int[Tensor, " row"],
    ) -> Float[Tensor, "token output"]:
        lists = self._of_rows(rows)
        draw = lists.pattern().matmul(noise.flatten(), self._hooked.head.weight)
        return draw.addcmul_(lists.mean_row, noise.sum(1, keepdim=True), value=-1)


def choose_scorer(
    hooked: HookedCheckpoint, metric: LogProbabilities | UserMetric, clean: Float[Tensor, "row position state"]
) -> Scorer:
    """Take the shortlist where it applies and saves much. On a GPU its check would keep waiting for the host."""
    large = hooked.vocabulary >= _LEAST_VOCABULARY and metric.scored.sum() >= _LEAST_SCORED
    costly = hooked.vocabulary * hooked.d_model >= _LEAST_HEAD_SHARE * hooked.operations(clean.shape[1])
    applies = large and costly and clean.is_cpu and isinstance(metric, LogProbabilities) and hooked.head_is_linear
    return (ShortlistScorer if applies else Scorer)(hooked, metric, clean)


def token_places(rows: Int[Tensor, " row"], length: int) -> Int[Tensor, "row position"]:
    """Number these rows' tokens among those of all the examples."""
    return rows[:, None] * length + torch.arange(length)


def random_signs(
    places: Int[Tensor, " token"], width: int, seed: int, device: torch.device
) -> Float[Tensor, "token width"]:
    """Draw a row of ±1 for each place. It does not depend on the other places, so the size of a batch changes none."""
    generator = torch.Generator().manual_seed(seed)
    count = min(max(_SIGNS_DRAWN // width, _LEAST_PATTERNS), _MOST_PATTERNS)
    patterns = torch.randint(2, (count, width), generator=generator, dtype=torch.int8)
    choices = torch.randint(2 * count, (int(places.max()) + 1,), generator=generator)[places]
    patterns = patterns.to(device).float().mul_(2).sub_(1)
    return torch.cat([patterns, -patterns]).index_select(0, choices.to(device))
