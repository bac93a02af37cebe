"""All that an onset forecaster is given: the roles so far, and the course of training."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Real

from crosscoders import Layout

FORMED = 0.1
"""A role has formed once its view explains this share of some component's write. Noise stays under a third of it."""
ROLE_MEMORY = 4
"""A forecast reads the roles at this many of the latest checkpoints. More would show slower trends, at more cost."""


@dataclass(frozen=True)
class Course:
    """The training done by each of some rising steps, in all and on each domain of the mix, where that is known."""

    steps: Real[np.ndarray, " point"]
    clock: Float[np.ndarray, " point"]
    clock_by_domain: Mapping[str, Float[np.ndarray, " point"]]
    unit: str

    def progress(self, drive: Mapping[str, float] | None, power: float) -> Float[np.ndarray, " point"]:
        """Sum over the steps (the step's training, with each domain weighted by its `drive`) ^ power.

        With no drive, all training counts alike.
        """
        driving = (weight * self.clock_by_domain.get(domain, 0.0) for domain, weight in (drive or {}).items())
        clock = sum(driving, np.zeros(len(self.steps))) if drive else self.clock
        widths = np.diff(self.steps)
        return np.r_[0, (widths * (np.diff(clock).clip(0) / widths) ** power).cumsum()]

    def in_steps(self) -> "Course":
        """Count every step alike, for a comparison with a run whose training is known in another unit."""
        per_unit = np.diff(self.steps) / np.diff(self.clock).clip(1e-300)
        by_domain = {
            domain: np.r_[0, (np.diff(clock) * per_unit).cumsum()] for domain, clock in self.clock_by_domain.items()
        }
        return Course(self.steps, np.array(self.steps, float), by_domain, "steps")


class Onset(NamedTuple):
    step: float
    component: int
    """Its role reached `FORMED` first."""
    checkpoint: int
    """This is the index of the first checkpoint at or after the step."""


def find_onset(steps: Real[np.ndarray, " step"], roles: Float[np.ndarray, "step component"]) -> Onset | None:
    """Interpolate when a view's largest role first reaches `FORMED`, if it starts below that."""
    size = roles.max(1)
    if size[0] >= FORMED or size.max() < FORMED:
        return None
    first = int((size >= FORMED).argmax())
    step = np.interp(FORMED, size[first - 1 : first + 1], steps[first - 1 : first + 1])
    return Onset(float(step), int(roles[first].argmax()), first)


@dataclass(frozen=True)
class RoleHistory:
    """The roles at some checkpoints, on the whole probe and on each of its domains alone."""

    layout: Layout
    views: list[str]
    domains: list[str]
    steps: Real[np.ndarray, " step"]
    roles: Float[np.ndarray, "step component view"]
    by_domain: Float[np.ndarray, "step domain component view"]

    def up_to(self, count: int) -> "RoleHistory":
        """Keep what a forecast from the first `count` checkpoints reads."""
        kept = slice(max(count - ROLE_MEMORY, 0), count)
        return replace(self, steps=self.steps[kept], roles=self.roles[kept], by_domain=self.by_domain[kept])

    def of(self, view: str) -> Float[np.ndarray, "step component"]:
        return self.roles[:, :, self.views.index(view)]

    def where_driven(self, view: str, drive: Mapping[str, float] | None) -> Float[np.ndarray, "step component"]:
        """Average the view's roles over the domains that drive it, where they show long before they do on the whole."""
        weights = np.array([(drive or {}).get(domain, 0.0) for domain in self.domains])
        if not weights.any():
            return self.of(view)
        return np.average(self.by_domain[..., self.views.index(view)], axis=1, weights=weights)

    def is_open(self, view: str) -> Bool[np.ndarray, " step"]:
        """Say at which checkpoints the role is yet to form.

        One that has stood at over half of `FORMED` for as long as a forecast looks back has no onset to come.
        """
        size = self.of(view).max(1)
        recent = [size[max(index + 1 - ROLE_MEMORY, 0) : index + 1] for index in range(len(size))]
        return np.array([sizes.max() < FORMED and sizes.min() < FORMED / 2 for sizes in recent])

    def onset(self, view: str, after: int = 0) -> Onset | None:
        """Find when the role next forms after a checkpoint, which is given by its index."""
        onset = find_onset(self.steps[after:], self.of(view)[after:])
        return onset and onset._replace(checkpoint=after + onset.checkpoint)

    def without(self, components: Collection[str]) -> "RoleHistory":
        """Set the roles of these components to 0, as they can learn nothing."""
        free = np.array([name not in components for name in self.layout.names])[:, None]
        return replace(self, roles=self.roles * free, by_domain=self.by_domain * free)


class RoleRun(NamedTuple):
    """A run's roles, and its training from step 0. That of the run to be forecast goes on as a plan says."""

    history: RoleHistory
    course: Course
