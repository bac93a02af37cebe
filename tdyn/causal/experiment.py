"""Interventions of the user's own choosing, at one checkpoint."""

from collections.abc import Iterable
from functools import partial
from itertools import product, repeat
from typing import Literal

import numpy as np
import pandas as pd
import torch
import xarray as xr
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from crosscoders import InputError
from crosscoders.runtime import torch_defaults
from tdyn.causal.ablation import Edge, Edit, TaskRunners
from tdyn.causal.attribution import indirect_effects, screen
from tdyn.causal.circuits.circuit import Circuit, find_circuit
from tdyn.causal.circuits.links import confirm_links, leading_links
from tdyn.causal.circuits.paths import Link, PathPatcher
from tdyn.causal.measure import tabulate_screen
from tdyn.causal.significance import Estimate
from tdyn.causal.steering import component_named, edges_named
from tdyn.progress import logger

Method = Literal["gradient", "integrated"]
type NamedEdges = Iterable[tuple[str, int]] | pd.DataFrame
type Names = str | Iterable[str]

_RIDGE = 1e-3
"""This share is added to the diagonal in `downstream`, so that edges which are written alike can be solved for."""


class Experiment:
    """A task's test examples at one checkpoint. An effect is the rise in the task's loss.

    Edges are given as (component name, feature) pairs, or as a table with the columns `component` and `feature`.
    """

    def __init__(self, runners: TaskRunners, seed: int) -> None:
        task, hooked = runners.task, runners.hooked
        self._runners = runners
        self._runner = runners.test
        self._floor = task.floor
        self._seed = seed
        self._layout = hooked.layout
        self._names = hooked.layout.names
        self._mask = runners.dictionary.mask
        self.loss: Estimate = self._runner.loss
        self.ids: Int[Tensor, "row position"] = task.test.ids
        """These are the examples' tokens, with −1 for padding."""

    @torch_defaults()
    def ablate(
        self, edges: NamedEdges = (), features: Iterable[int] = (), components: Names = (), *, within: Names = ()
    ) -> Estimate:
        """Ablate all of these together, and give the effect with its 95% interval.

        `features` go from every component that holds them, or only from those named by `within`. `components` go whole.
        """
        edit = self._edit(edges, features, components, within)
        return self._runner.estimate(self._runner.ablate([edit])[0])

    def _edit(self, edges: NamedEdges, features: Iterable[int], components: Names, within: Names) -> Edit:
        features, components, within = list(features), _listed(components), _listed(within)
        if within and not features:
            raise InputError("`within` says where to ablate `features`, and there are none")
        if features and components and not within:
            logger.warning(
                "Ablating the features in every component, and the whole of %s. For the features in those alone, "
                "give `within` in place of `components`.",
                ", ".join(components),
            )
        targets = list(product(within, features)) if within else features
        chosen = {
            *self._edges(edges),
            *(edge for each in targets for edge in edges_named(each, self._layout, self._mask)),
        }
        whole = [component_named(name, self._layout) for name in components]
        return {**self._runner.edges(sorted(chosen)), **self._runner.components(whole)}

    @torch_defaults()
    @torch.no_grad()
    def logits(
        self, edges: NamedEdges = (), features: Iterable[int] = (), components: Names = (), *, within: Names = ()
    ) -> Float[Tensor, "row position vocabulary"]:
        """Give the logits of `ids` under an ablation, which is named as for `ablate`. By default there is none."""
        runner, edit = self._runner, self._edit(edges, features, components, within)
        everywhere = torch.ones_like(self.ids, dtype=torch.bool)
        batches = [
            runner.hooked.logits(self.ids[rows], everywhere[rows], runner.stream_edits(edit, rows)).cpu()
            for rows in runner.batches
        ]
        return rearrange(torch.cat(batches), "(row position) vocabulary -> row position vocabulary", row=len(self.ids))

    @torch_defaults()
    @torch.no_grad()
    def downstream(
        self, edges: NamedEdges = (), features: Iterable[int] = (), components: Names = (), *, within: Names = ()
    ) -> pd.DataFrame:
        """Say what an ablation, named as for `ablate`, does to the features that later components write.

        The `change` of each later edge is the m in the least-squares fit of Σ m · â · v to the change in its
        component's write, so −1 means that it is gone. `size` is its share of the component's variance on this text.
        The rows are in order of `size` · `change`², and leave out the ablated components and the features that do not
        fire here.
        """
        runner, hooked = self._runner, self._runner.hooked
        if not (edit := self._edit(edges, features, components, within)):
            raise InputError("there is nothing to ablate, so nothing lies downstream")
        changes = []
        for rows in runner.batches:
            edited = hooked.writes_in(partial(hooked.final_states, self.ids[rows], runner.stream_edits(edit, rows)))
            changes.append(edited - runner.writes[rows].flatten(0, 1))
        change, first = torch.cat(changes), min(hooked.stream_positions[self._names[each]] for each in edit)
        later = [index for index, name in enumerate(self._names) if hooked.stream_positions[name] > first]
        rows = [row for component in later if component not in edit for row in self._explain(component, change)]
        table = pd.DataFrame(rows, columns=["component", "feature", "change", "size"])
        return table.iloc[np.argsort(-table["size"] * table["change"] ** 2)].reset_index(drop=True)

    def _explain(self, component: int, change: Float[Tensor, "token width"]) -> Iterable[tuple[str, int, float, float]]:
        runner, columns = self._runner, self._layout.columns[component]
        features = np.flatnonzero(self._mask[component] & runner.fires.any(1)).tolist()
        code, decoders = runner.code[features].flatten(1), runner.dictionary.decoders[features, columns]
        gram = ((code @ code.T) * (decoders @ decoders.T)).double()
        along = torch.linalg.vecdot(code @ change[:, columns], decoders).double()
        factors = torch.linalg.solve(gram + torch.diag(_RIDGE * gram.diagonal() + 1e-30), along)
        sizes = gram.diagonal() / runner.deviation[..., columns].square().sum()
        return zip(repeat(self._names[component]), features, factors.tolist(), sizes.tolist(), strict=False)

    @torch_defaults()
    def patch(self, source: str, target: str, via: str, features: Iterable[int] | None = None) -> Estimate:
        """Ablate the source, or only these of its features, on the path into one input of the target.

        `via` is `q`, `k` or `v` for a head, and `mlp` for an MLP.
        """
        patcher, link = PathPatcher(self._runner), Link(source, target, via)
        patcher.check(link)
        held = None if features is None else [each for _, each in self._edges(product([source], set(features)))]
        if held == []:
            raise InputError("`features` is empty: leave it out to patch the whole source")
        return self._runner.estimate(patcher.patch([(link, patcher.removal(source, held))])[0])

    @torch_defaults()
    def links(self, count: int = 10) -> pd.DataFrame:
        """Screen every link on other text, and patch the leading `count` between heads and as many others."""
        screened = PathPatcher(self._runners.screen).screen()
        return confirm_links(screened, PathPatcher(self._runner), leading_links(screened, count), self._floor)

    @torch_defaults()
    def circuit(self, faithfulness: float = 0.8) -> Circuit:
        """Find few edges that keep this share of what all the present ones give, and the links among them."""
        if not 0 < faithfulness <= 1:
            raise InputError(f"`faithfulness` must be above 0 and at most 1, and is {faithfulness}")
        sizing = self._runners.screen
        ranking = self._runners.reserve if self._runners.task.reserve else sizing
        return find_circuit(ranking, sizing, self._runner, faithfulness, self._floor, self._seed)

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
        return [edge for pair in pairs for edge in edges_named(tuple(pair), self._layout, self._mask)]


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
