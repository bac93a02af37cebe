"""What is measured for one task at one checkpoint: screen everything, then ablate exactly on other text."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tdyn.causal.ablation import AblationRunner, Edge, TaskRunners, example_losses
from tdyn.causal.attribution import Screen, screen
from tdyn.causal.significance import Estimate, allow_for_unseen, is_idle, is_rare, is_removable, unseen_effect
from tdyn.causal.tasks.task import Task
from tdyn.causal.two_stage_test import COLUMNS, TwoStageTest
from tdyn.config.schema import InterveneConfig

_CURVATURE_DOUBT = 0.5
"""A screened interval is widened by this share of its second-order term. More would call fewer edges idle."""


def measure_task(
    runners: TaskRunners,
    domain_features: Int[np.ndarray, " chosen"],
    followed: list[str],
    config: InterveneConfig,
    seed: int,
) -> dict[str, pd.DataFrame]:
    """Make the intervene stage's tables for one task at one checkpoint, by name.

    Every present edge is screened on some of the task's examples. The leading edges, features and components, in the
    numbers that `config` gives, are then ablated exactly on others. `domain_features` are those of the task's domain,
    which are ablated together. The `followed` components have their coverage measured even if they do not lead.
    """
    task, screening, test = runners.task, runners.screen, runners.test
    screened = screen(screening, seed)
    edges = tabulate_screen(screened, screening, task.floor)
    generator = torch.Generator().manual_seed(seed)
    two_stage_test = TwoStageTest(runners, generator, _unseen_margin(screened, screening))
    present = np.argwhere(runners.dictionary.mask)

    def ablate_features(groups: Sequence[Int[np.ndarray, " _member"]]) -> pd.DataFrame:
        """Give a row for each group of features, which is taken out of all components at once."""
        edge_sets = [present[np.isin(present[:, 1], group)].tolist() for group in groups]
        return _ablate_sets(two_stage_test, test, task, edge_sets)

    features = _leading_features(edges, config.features)
    leading = _leading_components(screened, config.components)
    components = sorted({*leading, *map(runners.hooked.layout.names.index, followed)})
    in_domain = np.intersect1d(domain_features, present[:, 1])
    domains = [in_domain] if len(in_domain) else []
    return {
        "effects": _measure_edges(edges, present, two_stage_test, config, generator),
        "feature_effects": ablate_features(list(features[:, None])).assign(feature=features),
        "domain_effects": ablate_features(domains).assign(domain=task.config.domain, features=len(in_domain)),
        "coverage": _measure_coverage(test, components, task.floor),
        "losses": _measure_losses(test, task),
    }


def measure_mechanisms(runners: TaskRunners, edge_sets: Mapping[int, list[Edge]], seed: int) -> pd.DataFrame:
    """Ablate each mechanism's edges together, and give a row for each. One with no edges has an effect of 0."""
    task = runners.task
    types = {"mechanism": "int64", "effect": float, "low": float, "high": float, "p_value": float, "rare": "boolean"}
    types |= {"method": "str", "edges": "int64", "floor": float, "readable": float, "steady": bool}
    nothing = {"effect": 0, "low": 0, "high": 0, "p_value": 1, "method": "absent", "edges": 0, "floor": task.floor}
    rows = [nothing | {"mechanism": number, "steady": False} for number, edges in edge_sets.items() if not edges]
    if present := {number: edges for number, edges in edge_sets.items() if edges}:
        two_stage_test = TwoStageTest(runners, torch.Generator().manual_seed(seed), unseen_margin=0)
        ablated = _ablate_sets(two_stage_test, runners.test, task, list(present.values()))
        rows += ablated.assign(mechanism=list(present)).to_dict("records")
    return pd.DataFrame(rows, columns=list(types)).astype(types)


def _ablate_sets(
    two_stage_test: TwoStageTest, test: AblationRunner, task: Task, edge_sets: list[list[Edge]]
) -> pd.DataFrame:
    groups = [np.unique([feature for _, feature in edge_set]) for edge_set in edge_sets]
    return two_stage_test.ablate(edge_sets).assign(
        method="exact",
        edges=[len(edge_set) for edge_set in edge_sets],
        floor=task.floor,
        readable=[float(test.dictionary.readout.explained[group.tolist()].median()) for group in groups],
        steady=np.array([test.steady[group].any() for group in groups], bool),
    )


def _leading_features(edges: pd.DataFrame, count: int) -> Int[np.ndarray, " chosen"]:
    """Choose the feature with the largest edge, and then those whose edges' positive effects add up to most.

    Edges overlap, so the sum alone would put a feature with many of them before a larger one with few.
    """
    sums = edges["effect"].clip(lower=0).groupby(edges["feature"]).sum()
    ranked = np.concatenate([edges.nlargest(1, "effect")["feature"], sums.nlargest(count).index])
    return pd.unique(ranked)[:count]


def _leading_components(screened: Screen, count: int) -> list[int]:
    """Choose the components whose terms are largest, whatever their signs.

    A whole component is far too large a step for the expansion, so its terms may cancel where its effect is greatest.
    """
    return np.argsort(-np.abs(screened.wholes).sum((0, 2)), kind="stable")[:count].tolist()


def _unseen_margin(screened: Screen, runner: AblationRunner) -> float:
    return unseen_effect(screened.first_order + screened.second_order, runner.examples.sizes)


def tabulate_screen(screened: Screen, runner: AblationRunner, floor: float) -> pd.DataFrame:
    """Make a table with a row for every present edge.

    Its interval also allows for the expansion being wrong, and for what the examples miss of a rare feature.
    """
    components, features = np.nonzero(runner.dictionary.mask)
    estimates = runner.estimate(screened.first_order + screened.second_order)
    doubt = _CURVATURE_DOUBT * np.abs(screened.second_order).sum(1) / runner.examples.sizes.sum()
    table = pd.DataFrame(
        {
            "component": np.array(runner.hooked.layout.names)[components],
            "feature": features,
            "effect": estimates.effect,
            "low": estimates.low - doubt,
            "high": estimates.high + doubt,
            "method": "gradient",
            "readable": runner.dictionary.readout.explained.cpu().numpy()[features],
            "steady": runner.steady[features],
            "rare": pd.array(is_rare(runner.fires)[features], "boolean"),
            "floor": floor,
        }
    )
    return allow_for_unseen(table, _unseen_margin(screened, runner))


def _measure_edges(
    edges: pd.DataFrame,
    present: Int[np.ndarray, "edge 2"],
    two_stage_test: TwoStageTest,
    config: InterveneConfig,
    generator: torch.Generator,
) -> pd.DataFrame:
    """Replace the screen's figures by exact ones for its largest edges, and for a random audit of its idle ones."""
    idle = is_idle(edges)
    audited = edges.index[idle][torch.randperm(int(idle.sum()), generator=generator)[: config.audit].numpy()]
    decidable = is_removable(edges) | (edges["high"] > edges["floor"])
    # An interval's low end would not do, because the doubt about the expansion is greatest for the largest effects.
    promising = edges["effect"][decidable].drop(audited).nlargest(config.edges).index
    edges = edges.assign(screened=edges["effect"], p_value=np.nan, audit=edges.index.isin(audited))
    chosen = promising.append(audited)
    edges.loc[chosen, COLUMNS] = two_stage_test.ablate(present[chosen, None].tolist()).set_axis(chosen)
    edges.loc[chosen, "method"] = "exact"
    return edges


def _measure_coverage(test: AblationRunner, chosen: list[int], floor: float) -> pd.DataFrame:
    """Divide the effect of each component's present edges together by that of the whole component.

    That is its coverage, which is undefined where ablating the whole component has no clear effect.
    """
    written = test.reconstruction()
    edges = _ablate_components(test, chosen, written)
    whole = _ablate_components(test, chosen, test.deviation)
    matters = whole.low > floor
    error = np.full(len(chosen), np.nan)
    error[matters] = _ablate_components(test, list(compress(chosen, matters)), test.deviation - written).effect
    return pd.DataFrame(
        {
            "component": np.array(test.hooked.layout.names)[chosen],
            "effect": edges.effect,
            "low": edges.low,
            "high": edges.high,
            "whole": whole.effect,
            "error": error,
            "coverage": edges.effect / np.where(matters, whole.effect, np.nan),
        }
    )


def _ablate_components(
    test: AblationRunner, components: list[int], amounts: Float[Tensor, "row position width"]
) -> Estimate:
    return test.estimate(test.ablate([test.components([component], amounts) for component in components]))


def _measure_losses(test: AblationRunner, task: Task) -> pd.DataFrame:
    """Measure the task's loss, and how much of it the masked reconstruction recovers from the components' means."""
    spliced, blank = map(test.estimate, test.ablate(test.splices()))
    row = {
        "loss": test.loss.effect,
        "low": test.loss.low,
        "high": test.loss.high,
        "spliced": test.loss.effect + spliced.effect,
        "recovered": 1 - spliced.effect / blank.effect if blank.low > task.floor else np.nan,
        "accuracy": (example_losses(test.hooked, task.all_pairs) < 0).mean() if task.all_pairs else np.nan,
    }
    return pd.DataFrame([row])
