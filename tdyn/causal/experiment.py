"""Interventions of the user's own choosing, at one checkpoint."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr

from crosscoders import InputError
from crosscoders.runtime import torch_defaults
from tdyn.causal.ablation import AblationRunner, Edge
from tdyn.causal.attribution import indirect_effects, screen
from tdyn.causal.measure import tabulate_screen
from tdyn.causal.significance import Estimate

Method = Literal["gradient", "integrated"]
type NamedEdges = Iterable[tuple[str, int]] | pd.DataFrame


class Experiment:
    """A task's test examples at one checkpoint. An effect is the rise in the task's loss.

    Edges are given as (component name, feature) pairs, or as a table with the columns `component` and `feature`.
    """

    def __init__(self, runner: AblationRunner, floor: float, seed: int) -> None:
        self._runner = runner
        self._floor = floor
        self._seed = seed
        self._names = runner.hooked.layout.names
        self._mask = runner.dictionary.mask
        self.loss: Estimate = runner.loss

    @torch_defaults()
    def ablate(self, edges: NamedEdges = (), features: Iterable[int] = (), components: Iterable[str] = ()) -> Estimate:
        """Ablate all of these together, and give the effect with its 95% interval.

        A feature goes from every component that holds it.
        """
        chosen = set(self._edges(edges))
        for feature in map(self._feature, features):
            chosen |= {(component, feature) for component in np.flatnonzero(self._mask[:, feature]).tolist()}
        names = [components] if isinstance(components, str) else components
        edit = {**self._runner.edges(sorted(chosen)), **self._runner.components(map(self._component, names))}
        return self._runner.estimate(self._runner.ablate([edit])[0])

    @torch_defaults()
    def ablate_each(self, edges: NamedEdges) -> pd.DataFrame:
        """Ablate each edge alone, and give a row for each, with its `effect` and the interval's `low` and `high`."""
        chosen = self._edges(edges)
        estimates = self._runner.estimate(self._runner.ablate([self._runner.edges([edge]) for edge in chosen]))
        named = [(self._names[component], feature) for component, feature in chosen]
        table = pd.DataFrame(named, columns=["component", "feature"])
        return table.assign(effect=estimates.effect, low=estimates.low, high=estimates.high)

    @torch_defaults()
    def screen(self) -> pd.DataFrame:
        """Estimate the effect of every present edge to second order, without ablating any."""
        table = tabulate_screen(screen(self._runner, self._seed), self._runner, self._floor)
        return table.drop(columns=["rare", "floor"])

    @torch_defaults()
    def indirect_effects(self, method: Method = "integrated") -> xr.DataArray:
        """Attribute an effect to each (component, feature). It is zero where the edge is absent.

        "gradient" is first order. "integrated", the default, follows the path that removes one component's present
        edges, so that their effects add up to the effect of that removal.
        """
        if method not in ("gradient", "integrated"):
            raise InputError(f"there is no method {method!r}: choose gradient or integrated")
        effects = indirect_effects(self._runner, integrated=method == "integrated")
        coordinates = [("component", self._names), ("feature", np.arange(effects.shape[1]))]
        return xr.DataArray(effects, coordinates, name="indirect_effect", attrs={"floor": self._floor})

    def _edges(self, edges: NamedEdges) -> list[Edge]:
        pairs = zip(edges["component"], edges["feature"], strict=True) if isinstance(edges, pd.DataFrame) else edges
        indexed = [(self._component(name), self._feature(feature)) for name, feature in pairs]
        for component, feature in indexed:
            if not self._mask[component, feature]:
                raise InputError(f"{self._names[component]} does not hold feature {feature} at this step")
        return indexed

    def _component(self, name: str) -> int:
        if name not in self._names:
            raise InputError(f"there is no component {name!r}: the fit has {', '.join(self._names)}")
        return self._names.index(name)

    def _feature(self, feature: int) -> int:
        if feature not in range(self._mask.shape[1]):
            raise InputError(f"there is no feature {feature!r}: they are 0 to {self._mask.shape[1] - 1}")
        return int(feature)
