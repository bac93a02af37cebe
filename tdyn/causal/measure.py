"""What is measured for one task at one checkpoint: screen everything, then ablate exactly on other text."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import pandas as pd
import torch

from tdyn.causal.ablation import AblationRunner, CheckpointDecoders, example_losses
from tdyn.causal.attribution import Screen, screen
from tdyn.causal.significance import Estimate, is_idle, is_removable
from tdyn.causal.tasks import Task
from tdyn.causal.two_stage_test import COLUMNS, TwoStageTest
from tdyn.config.schema import InterveneConfig
from tdyn.model.hooked import HookedCheckpoint

_CURVATURE_DOUBT = 0.5


def measure_task(
    hooked: HookedCheckpoint,
    dictionary: CheckpointDecoders,
    task: Task,
    own_features: np.ndarray,
    followed: list[str],
    config: InterveneConfig,
    seed: int,
) -> dict[str, pd.DataFrame]:
    """The stage's tables. `own_features` are the task's domain's, and `followed` components always get coverage."""
    screening = AblationRunner(hooked, dictionary, task.screen, task.config.to)
    screened = screen(screening, seed)
    edges = tabulate_screen(screened, screening).assign(floor=task.floor)
    test, generator = AblationRunner(hooked, dictionary, task.test, task.config.to), torch.Generator().manual_seed(seed)
    present, two_stage_test = np.argwhere(dictionary.mask), TwoStageTest(test, task, generator)

    def ablate_features(groups: Sequence[np.ndarray]) -> pd.DataFrame:
        sets = [present[np.isin(present[:, 1], group)] for group in groups]
        table = two_stage_test.ablate([each.tolist() for each in sets])
        readable = [float(dictionary.readout.explained[group].median()) for group in groups]
        table = table.assign(method="exact", edges=[len(each) for each in sets], floor=task.floor)
        return table.assign(readable=readable, steady=np.array([test.steady[group].any() for group in groups], bool))

    features = edges.groupby("feature")["low"].sum().nlargest(config.features).index.to_numpy(copy=True)
    leading = np.argsort(-screened.wholes, kind="stable")[: config.components].tolist()
    components = sorted({*leading, *map(hooked.layout.names.index, followed)})
    own = np.intersect1d(own_features, present[:, 1])
    domains = [own] if len(own) else []
    return {
        "effects": _measure_edges(edges, present, two_stage_test, config, generator),
        "feature_effects": ablate_features(list(features[:, None])).assign(feature=features),
        "domain_effects": ablate_features(domains).assign(domain=task.config.domain, features=len(own)),
        "coverage": _measure_coverage(test, components, task.floor),
        "losses": _measure_losses(test, task),
    }


def tabulate_screen(screened: Screen, runner: AblationRunner) -> pd.DataFrame:
    """A row for every present edge. Its interval also allows for the expansion being wrong."""
    components, features = np.nonzero(runner.dictionary.mask)
    found = runner.estimate(screened.first_order + screened.second_order)
    doubt = _CURVATURE_DOUBT * np.abs(screened.second_order).sum(1) / runner.examples.sizes.sum()
    return pd.DataFrame(
        {
            "component": np.array(runner.hooked.layout.names)[components],
            "feature": features,
            "effect": found.effect,
            "low": found.low - doubt,
            "high": found.high + doubt,
            "method": "gradient",
            "readable": runner.dictionary.readout.explained.cpu().numpy()[features],
            "steady": runner.steady[features],
        }
    )


def _measure_edges(
    edges: pd.DataFrame,
    present: np.ndarray,
    two_stage_test: TwoStageTest,
    config: InterveneConfig,
    generator: torch.Generator,
) -> pd.DataFrame:
    idle = is_idle(edges)
    audited = edges.index[idle][torch.randperm(int(idle.sum()), generator=generator)[: config.audit].numpy()]
    decidable = is_removable(edges) | (edges["high"] > edges["floor"])
    promising = edges["low"][decidable].drop(audited).nlargest(config.edges).index
    edges = edges.assign(screened=edges["effect"], p_value=np.nan, audit=edges.index.isin(audited))
    chosen = promising.append(audited)
    edges.loc[chosen, COLUMNS] = two_stage_test.ablate(present[chosen, None].tolist()).to_numpy()
    edges.loc[chosen, "method"] = "exact"
    return edges


def _measure_coverage(test: AblationRunner, chosen: list[int], floor: float) -> pd.DataFrame:
    """Coverage is undefined where ablating the whole component has no clear effect."""
    written = test.reconstruction()
    edges, whole = (_ablate_components(test, chosen, amounts) for amounts in (written, test.deviation))
    matters, error = whole.low > floor, np.full(len(chosen), np.nan)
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


def _ablate_components(test: AblationRunner, components: list[int], amounts: torch.Tensor) -> Estimate:
    return test.estimate(test.ablate([test.components([each], amounts) for each in components]))


def _measure_losses(test: AblationRunner, task: Task) -> pd.DataFrame:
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
