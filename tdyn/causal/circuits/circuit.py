"""A task's circuit: a few of the present edges that keep most of what all of them give, and the links among them.

With E(X) the rise in loss when the edges X are ablated together, the faithfulness of a set S of edges is

    1 − E(all present edges outside S) / E(all present edges).

What the dictionary does not reconstruct is no edge, and stays in place in both terms.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from crosscoders import InputError
from tdyn.causal.ablation import AblationRunner
from tdyn.causal.circuits.links import between_heads, leading_links, patch_links
from tdyn.causal.circuits.paths import PathPatcher
from tdyn.causal.significance import Estimate, estimate

_SHARES = (1, 0.5, 0.3, 0.2, 0.15, 0.1, 0.07, 0.05, 0.03, 0.02, 0.01, 0.005)
"""Edges are pruned to each of these shares in turn. What matters changes as others go, so each step ranks them anew."""
_INTEGRATION_STEPS = 4
"""Each costs a forward and a backward pass at every share, and more would follow the path more closely."""
_RANDOM_DRAWS = 3
"""A random circuit's faithfulness is the mean of this many draws."""
_LINKS = 8
"""This many links of each sort are patched."""
_HEAD_LINKS_NAMED = 4
INPUT_WORDS = {"q": "query", "k": "key", "v": "value", "mlp": "input"}


@dataclass(frozen=True)
class Circuit:
    """Its figures are from other text than chose it."""

    edges: pd.DataFrame
    """A row has a `component` and a `feature`, with the most needed first."""
    links: pd.DataFrame
    """These confirmed links run between its components. Each source is restricted to the circuit's edges."""
    faithfulness: Estimate
    random: float
    """This is the faithfulness of as many present edges, drawn at random."""
    curve: pd.DataFrame
    """A row per size has its `edges`, their `share` of all, `faithfulness`, `low`, `high` and `random`."""

    def __str__(self) -> str:
        kept, present = self.faithfulness, self.curve["edges"].max()
        text = (
            f"{len(self.edges):,} of the {present:,} present edges keep {kept.effect:.0%} ({kept.low:.0%} to "
            f"{kept.high:.0%}) of what all of them give. As many random ones keep {self.random:.0%}."
        )
        for link in self.links[between_heads(self.links)][:_HEAD_LINKS_NAMED].itertuples():
            text += f" {link.source} passes to the {INPUT_WORDS[link.via]} of {link.target} ({link.effect:.2g})."
        return text


def find_circuit(
    ranking: AblationRunner, sizing: AblationRunner, test: AblationRunner, wanted: float, floor: float, seed: int
) -> Circuit:
    """Rank edges on `ranking`, take the fewest that are surely this faithful on `sizing`, and measure on `test`."""
    present = np.argwhere(test.dictionary.mask)
    if not test.estimate(test.ablate([test.edges(present)])[0]).low > floor:
        raise InputError("the task has no circuit at this step: ablating all the present edges has no clear effect")
    sizes = sorted({max(round(share * len(present)), 1) for share in _SHARES})
    ranked = present[_rank(ranking, present, sizes)]
    enough = _faithfulness(sizing, ranked, sizes).low >= wanted
    chosen = int(enough.argmax()) if enough.any() else len(sizes) - 1
    kept, rng = _faithfulness(test, ranked, sizes), np.random.default_rng(seed)
    random = np.mean([_faithfulness(test, rng.permutation(present), sizes).effect for _ in range(_RANDOM_DRAWS)], 0)
    curve = pd.DataFrame({"edges": sizes, "share": np.divide(sizes, len(present)), "faithfulness": kept.effect})
    own = ranked[: sizes[chosen]]
    edges = pd.DataFrame({"component": np.array(test.hooked.layout.names)[own[:, 0]], "feature": own[:, 1]})
    return Circuit(
        edges,
        _links_among(edges, own, sizing, test, floor),
        Estimate(float(kept.effect[chosen]), float(kept.error[chosen]), kept.examples),
        float(random[chosen]),
        curve.assign(low=kept.low, high=kept.high, random=random),
    )


def _faithfulness(runner: AblationRunner, ranked: Int[np.ndarray, "edge 2"], sizes: list[int]) -> Estimate:
    """Measure the first so many of the ranked edges, for each size."""
    everything, *outside = runner.ablate([runner.edges(ranked[size:]) for size in [0, *sizes]])
    return estimate(everything - np.array(outside), everything)


def _rank(runner: AblationRunner, present: Int[np.ndarray, "edge 2"], sizes: list[int]) -> Int[np.ndarray, " edge"]:
    """Order the edges so that the first so many are the circuit of each size."""
    order = np.arange(len(present))
    for size in sizes[:0:-1]:
        kept = order[:size]
        order[:size] = kept[np.argsort(-_needs(runner, present, kept)[kept], kind="stable")]
    return order


@torch.enable_grad()
def _needs(
    runner: AblationRunner, present: Int[np.ndarray, "edge 2"], kept: Int[np.ndarray, " kept"]
) -> Float[np.ndarray, " edge"]:
    """Integrate the loss's gradient along the path that removes the `kept` edges, the others being gone already."""
    total = runner.code.new_zeros(len(present))
    for step in range(_INTEGRATION_STEPS):
        removed = torch.ones_like(total)
        removed[torch.from_numpy(kept)] = (step + 0.5) / _INTEGRATION_STEPS
        removed.requires_grad_()
        batches = runner.gradient_batches
        for rows in batches[step % 2 :: 2] if len(batches) > 1 else batches:  # more text ranks better than more steps
            loss = runner.losses_under([runner.edges(present, shares=removed)], rows).sum()
            total += torch.autograd.grad(loss, removed)[0]
    return total.cpu().numpy()


def _links_among(
    edges: pd.DataFrame,
    indexed: Int[np.ndarray, "edge 2"],
    screening: AblationRunner,
    test: AblationRunner,
    floor: float,
) -> pd.DataFrame:
    written, rows = torch.zeros_like(screening.deviation), torch.arange(len(screening.deviation))
    for component, removal in screening.edges(indexed).items():
        written[..., screening.hooked.layout.columns[component]] = removal.amount(rows)
    screened, patcher = PathPatcher(screening).screen(written), PathPatcher(test)
    features = edges.groupby("component")["feature"].agg(list)
    inside = screened[screened["source"].isin(features.index) & screened["target"].isin(features.index)]
    links = leading_links(inside, _LINKS)
    table = patch_links(patcher, [(link, patcher.removal(link.source, features[link.source])) for link in links], floor)
    table = table[table["confirmed"]].drop(columns="confirmed")
    return table.sort_values("effect", ascending=False, ignore_index=True)
