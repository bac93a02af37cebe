"""Forecasting one view's onset from the moments at which pilots stood as this run stands now.

A moment is a checkpoint at which the role was yet to form. Time is counted as progress: training on the domains that
drive the view. Each moment of a pilot is weighted by its likeness to the cutoff, and gives the progress that it still
needed. One whose pilot ended first gives only a least amount, as in Beran's conditional Kaplan–Meier estimator.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.special import ndtr
from torch import Tensor

from crosscoders.tensors import spread_evenly
from tdyn.forecast.onsets.roles import FORMED, Onset, RoleHistory, RoleRun

_LEAST_DRIVE = 0.25
"""A domain drives a view if the formed role is at least this share as large on it as on the domain where it is most."""
_POWERS = 1.0, 0.75, 0.5
"""A step's progress is its training to one of these powers. Twice the rate or the share is seldom twice as fast."""
_LEAST_ONSETS_FOR_POWER = 5
"""With fewer onsets to compare, the spread that each power leaves is mostly chance, and the first is taken."""
_ROLE_FLOOR = 0.03
"""A role's log flattens out below this, where the measurement is mostly noise."""
_GROWTH_SPAN = 0.15
"""Growth is measured over this share of the progress that the view usually takes."""
_SOON = 0.05
"""This share of the usual progress is added inside each log, since nothing is dated more finely."""
_GROWTH_FLOOR = 0.02
"""A growth's log flattens out below this, which noise alone gives to some component."""
_MOST_MOMENTS, _MOST_REHEARSED = 800, 200
"""Many or long pilots are thinned to about the first, of which the second are forecast to learn the weights."""
_FEEDERS, _LEAST_FEEDING, _LEAST_ONSETS_FOR_FEEDERS = 2, 0.3, 3
"""Up to so many views feed one, if their growth correlates this well with its nearness, over this many onsets."""
_OWN_PREDICTORS = 6
_WEIGHT, _WEIGHT_DOUBT = 2.0, 1.0
"""A predictor's log counts this much in a distance, a priori. More pilots bear a closer likeness."""
_SPREAD, _SPREAD_DOUBT = 0.5, 0.5
"""Like moments differ in their log progress to come with this standard deviation, a priori."""
_FAR = 3.0
"""Pilots whose nearest moment is this many standard deviations away are trusted half."""
_LEARNING_STEPS, _LEARNING_RATE = 30, 0.1


class Moments(NamedTuple):
    """The moments of all pilots, in order of `remaining`."""

    state: Float[Tensor, "moment predictor"]
    remaining: Float[Tensor, " moment"]
    """This is the log of the progress from the moment to the onset, or else to the pilot's end."""
    formed: Bool[Tensor, " moment"]
    pilot: Int[Tensor, " moment"]
    share: Float[Tensor, " moment"]
    """A moment stands for this much progress, so that closely saved stretches count no more than others."""


def first_onset(history: RoleHistory, view: str) -> Onset | None:
    is_open = history.is_open(view)
    return history.onset(view, int(is_open.argmax())) if is_open.any() else None


class Analogues:
    """What the pilots teach of one view, which forms in at least one of them.

    `mix_known` says whether the run to be forecast has a mix. The `feeders` are those of the `other` views whose
    growth comes before the onset. How much each predictor counts is learned by forecasting each pilot from the others.
    """

    def __init__(self, view: str, pilots: Sequence[RoleRun], other: Sequence[str], mix_known: bool) -> None:
        self._view = view
        self.feeders = list(other)
        self._pilots = pilots
        onsets = [first_onset(pilot.history, view) for pilot in pilots]
        self.formed = [(pilot, onset) for pilot, onset in zip(pilots, onsets, strict=True) if onset]
        self.shown_on = _driving_domains(view, self.formed)
        mixed = mix_known and all(pilot.course.clock_by_domain for pilot in pilots)
        self.drive = self.shown_on if mixed and self._totals(self.shown_on, 1).all() else None
        powers = _POWERS if len(self.formed) >= _LEAST_ONSETS_FOR_POWER else _POWERS[:1]
        self._power = min(powers, key=lambda power: float(np.log(self._totals(self.drive, power) + 1e-300).std()))
        self._usual = max(float(np.median(self._totals(self.drive, self._power))), 1e-300)
        moments = self._gather()
        feeding = _feeding(moments) if len(self.formed) >= _LEAST_ONSETS_FOR_FEEDERS else []
        self.feeders = [other[index] for index in feeding]
        columns = [*range(_OWN_PREDICTORS), *(_OWN_PREDICTORS + index for index in feeding)]
        self._moments = moments._replace(state=moments.state[:, columns])
        self._weights, self._spread = _learn(self._moments)

    def _totals(self, drive: Mapping[str, float] | None, power: float) -> Float[np.ndarray, " pilot"]:
        """Give the progress by which the role formed in each pilot in which it did."""
        return np.array(
            [np.interp(onset.step, run.course.steps, run.course.progress(drive, power)) for run, onset in self.formed]
        )

    def _progress(self, run: RoleRun, steps: np.ndarray | float) -> np.ndarray:
        """It is in units of what the view usually takes."""
        return np.interp(steps, run.course.steps, run.course.progress(self.drive, self._power)) / self._usual

    def _state(self, run: RoleRun) -> Float[np.ndarray, " predictor"]:
        """Describe the last checkpoint: depth, rate, progress, the role in two ways, its growth and the feeders'."""
        history, progress = run.history, self._progress(run, run.history.steps)
        sizes = history.of(self._view), history.where_driven(self._view, self.shown_on)
        rate = np.interp(history.steps[-1] + 1, run.course.steps, run.course.clock) / (history.steps[-1] + 1)
        state = [history.layout.components[-1].layer + 1, rate + 1e-30, progress[-1] + 2 * _SOON]
        state += [size[-1].max() + _ROLE_FLOOR for size in sizes]
        # Before the driving text joins there is no progress, and so no growth.
        since = np.interp(max(progress[-1] - _GROWTH_SPAN, 0), progress, np.arange(len(progress)))
        blend = (1 - np.abs(np.arange(len(progress)) - since)).clip(0)
        for view in self._view, *self.feeders:
            roles = history.where_driven(view, self.shown_on)
            state.append(max((roles[-1] - blend @ roles).max(), 0) + _GROWTH_FLOOR)
        return np.log(state, dtype=np.float32)

    def _gather(self) -> Moments:
        rows = []
        for number, run in enumerate(self._pilots):
            history, progress = run.history, self._progress(run, run.history.steps)
            chosen = np.flatnonzero(history.is_open(self._view)[:-1])
            chosen = chosen[spread_evenly(len(chosen), max(_MOST_MOMENTS // len(self._pilots), 8))]
            shares = np.diff(progress[chosen], append=progress[chosen[-1:] + 1]).clip(_SOON / 5, 4 * _SOON)
            for index, share in zip(chosen.tolist(), shares, strict=True):
                onset = history.onset(self._view, index)
                end = self._progress(run, onset.step) if onset else progress[-1]
                state = self._state(RoleRun(history.up_to(index + 1), run.course))
                remaining = np.log(end - progress[index] + _SOON, dtype=np.float32)
                rows.append((state, remaining, bool(onset), number, np.float32(share)))
        rows.sort(key=lambda row: row[1])
        return Moments(*(torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True)))

    def forecast(self, run: RoleRun, steps: Float[np.ndarray, " point"]) -> tuple[Float[np.ndarray, " point"], float]:
        """Give the chance that the role has formed by each step, the first of which is the cutoff, and the trust in it.

        The trust is low with few pilots, and if none of them ever stood near where this run stands.
        """
        moments = self._moments
        distance = _distances(torch.from_numpy(self._state(run))[None], moments.state, self._weights)
        mass = _onset_mass(_likeness(distance, moments), moments.formed)[0].numpy()
        progress = self._progress(run, steps)
        reached = ndtr((np.log(progress - progress[0] + _SOON)[:, None] - moments.remaining.numpy()) / self._spread)
        chance = (reached - reached[0]) / (1 - reached[0]).clip(1e-9) @ mass
        near = 1 / (1 + (float(distance.min()) / _FAR**2) ** 2)
        return chance, near * (len(self._pilots) + 1) / (len(self._pilots) + 1.25)


def _driving_domains(view: str, formed: Sequence[tuple[RoleRun, Onset]]) -> dict[str, float]:
    """Weight each domain by the role that the first component has on it, just after the onset."""
    sizes: dict[str, list[float]] = {}
    for (history, _), onset in formed:
        roles = history.by_domain[onset.checkpoint, :, onset.component, history.views.index(view)]
        for domain, role in zip(history.domains, roles, strict=True):
            sizes.setdefault(domain, []).append(role / max(roles.max(), FORMED))
    means = {domain: float(np.mean(values)) for domain, values in sizes.items()}
    return {domain: mean / max(means.values()) for domain, mean in means.items() if mean >= _LEAST_DRIVE}


def _feeding(moments: Moments) -> list[int]:
    """Choose, by index, the other views whose growth goes most with an onset that is near but not upon us."""
    remaining = moments.remaining.numpy()
    formed = moments.formed.numpy()
    # What grows only at the onset itself gives no warning of it.
    early = remaining > np.log(_SOON + _GROWTH_SPAN / 2)
    near = formed & (remaining < np.log(_SOON + 2 * _GROWTH_SPAN))
    if not early.any():
        return []
    growth = moments.state.numpy()[early, _OWN_PREDICTORS:]
    growth, near = growth - growth.mean(0), near[early] - near[early].mean()
    correlation = near @ growth / (np.linalg.norm(near) * np.linalg.norm(growth, axis=0) + 1e-9)
    return [int(index) for index in np.argsort(-correlation)[:_FEEDERS] if correlation[index] >= _LEAST_FEEDING]


def _distances(
    states: Float[Tensor, "query predictor"],
    others: Float[Tensor, "moment predictor"],
    weights: Float[Tensor, " predictor"],
) -> Float[Tensor, "query moment"]:
    """Give the squared distances, with each predictor scaled by its weight."""
    centre = others.mean(0)  # or the squares would lose the differences to rounding
    states, others = (states - centre) * weights, (others - centre) * weights
    return (states.square().sum(1, keepdim=True) + others.square().sum(1) - 2 * states @ others.T).clamp_min(0)


def _likeness(distance: Float[Tensor, "query moment"], moments: Moments) -> Float[Tensor, "query moment"]:
    """Give weights that add up to 1. They are kept from the subnormal numbers, on which a CPU is very slow."""
    beyond_nearest = distance - distance.amin(1, keepdim=True)
    return (moments.share.log() - beyond_nearest.clamp_max(40) / 2).softmax(1)


def _onset_mass(
    likeness: Float[Tensor, "query moment"], formed: Bool[Tensor, " moment"]
) -> Float[Tensor, "query moment"]:
    """Give the chance that the onset comes at each moment's remaining progress. What is left over never comes."""
    at_risk = likeness.flip(1).cumsum(1).flip(1)
    # A little of the weight stays at risk, so that a faint analogue cannot take all that the near ones left open.
    hazard = likeness * formed / (at_risk + 1e-2)
    log_survival = torch.log1p(-hazard)
    return hazard * (log_survival.cumsum(1) - log_survival).exp()


def _learn(moments: Moments) -> tuple[Float[Tensor, " predictor"], float]:
    """Find the predictors' weights and the spread that best forecast each pilot from the others, under their priors."""
    prior = torch.tensor([_WEIGHT] * moments.state.shape[1] + [_SPREAD]).log()
    doubt = torch.tensor([_WEIGHT_DOUBT] * (len(prior) - 1) + [_SPREAD_DOUBT])
    logs = prior.clone().requires_grad_()
    optimiser = torch.optim.Adam([logs], lr=_LEARNING_RATE)
    chosen = spread_evenly(len(moments.pilot), _MOST_REHEARSED)
    rehearsed = Moments(*(column[chosen] for column in moments))
    own = rehearsed.pilot[:, None] == moments.pilot
    apart = rehearsed.remaining[:, None] - moments.remaining
    # A pilot's moments foresee one and the same onset, so together they weigh as little as three.
    weight = 3 * rehearsed.share / (own[:, chosen] * rehearsed.share).sum(1)
    with torch.enable_grad():
        for _ in range(0 if own.all() else _LEARNING_STEPS):
            distance = _distances(rehearsed.state, moments.state, logs[:-1].exp())
            mass = _onset_mass(_likeness(distance.masked_fill(own, torch.inf), moments), moments.formed)
            miss = (apart / logs[-1].exp()).clamp(-6, 6)
            density = (mass * (-miss.square() / 2 - logs[-1]).exp()).sum(1) / (2 * np.pi) ** 0.5
            survival = 1 - (mass * torch.special.ndtr(miss)).sum(1)
            likelihood = torch.where(rehearsed.formed, density, survival) + 1e-2  # no one surprise may decide
            (((logs - prior) / doubt).square().sum() / 2 - weight @ likelihood.log()).backward()
            optimiser.step()
            optimiser.zero_grad()
    return logs[:-1].detach().exp(), float(logs[-1].detach().exp())
