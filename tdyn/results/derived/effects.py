"""What the tables of effects say across checkpoints."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Integer
from scipy.stats import binomtest

from crosscoders import InputError
from tdyn.causal.significance import is_unseen

LEAST_COVERAGE = 0.25
"""Below this coverage a component is not captured. Less would give onsets of effects that are mostly missed."""


def audit_screen(effects: pd.DataFrame) -> pd.DataFrame:
    """Count, by task, the audited edges that the screen called idle but whose exact effect is beyond the floor.

    An edge is `unchecked`, and left out of the rate, if its feature hardly fired in the audit's text and did no harm.
    """
    audited = effects[effects["audit"]]
    wrong = audited["effect"].abs() >= audited["floor"]
    counts = pd.DataFrame({"audited": 1, "wrong": wrong, "unchecked": is_unseen(audited) & ~wrong})
    table = counts.groupby(audited["task"]).sum().reset_index()
    checked = table["audited"] - table["unchecked"]
    trials = zip(table["wrong"], checked, strict=True)
    bounds = [binomtest(failures, count).proportion_ci().high if count else 1.0 for failures, count in trials]
    return table.assign(rate=table["wrong"] / checked, high=bounds)


def measured_steps(losses: pd.DataFrame, mask: xr.DataArray) -> xr.DataArray:
    """Say by (task, step) whether effects were measured. `losses` has a row for each, even where no edge is present."""
    measured = pd.crosstab(losses["task"], losses["step"]).reindex(columns=mask["step"].values, fill_value=0) > 0
    return xr.DataArray(measured.to_numpy(), [("task", measured.index.to_numpy(object)), mask["step"]])


def edge_effects(effects: pd.DataFrame, losses: pd.DataFrame, mask: xr.DataArray, task: str) -> xr.DataArray:
    """Give a task's effects by (step, component, feature): 0 where an edge is absent, and NaN at unmeasured steps."""
    rows = effects[effects["task"] == task].set_index(["step", "component", "feature"])
    by_edge = rows["effect"].to_xarray().reindex_like(mask).fillna(0)
    return by_edge.where(measured_steps(losses, mask).sel(task=task, drop=True))


def feature_timeline(mask: xr.DataArray, effects: pd.DataFrame, feature_effects: pd.DataFrame) -> pd.DataFrame:
    """Find, by task and feature, the steps at which it is first `present`, `matters` and is `used`, and last `idle`.

    Only some edges are ablated at each step, so all that is known is that use began after `idle` and by `used`.
    """
    held = pd.DataFrame(mask.any("component").to_pandas())
    present = held.idxmax().where(held.any()).rename("present").reset_index()
    timeline = pd.DataFrame({"task": effects["task"].unique()}).merge(present, how="cross")
    timeline = timeline.set_index(["task", "feature"])
    keys = ["task", "feature"]
    columns = [*keys, "step", "verdict"]
    verdicts = pd.concat([effects[columns], feature_effects[columns]])
    timeline["used"] = verdicts[verdicts["verdict"] == "used"].groupby(keys)["step"].min()
    timeline["matters"] = effects[effects["low"] > effects["floor"]].groupby(keys)["step"].min()
    all_idle = verdicts.assign(idle=verdicts["verdict"] == "idle").groupby([*keys, "step"])["idle"].all()
    idle = all_idle[all_idle].reset_index("step")[["step"]].join(timeline["used"])
    timeline["idle"] = idle[~(idle["step"] > idle["used"])].groupby(keys)["step"].max()
    return timeline[["present", "idle", "matters", "used"]].astype("Int64").reset_index()


def component_onsets(coverage: pd.DataFrame, steps: Sequence[int]) -> pd.DataFrame:
    """Give each component's last row of coverage, with its onset where one can be claimed.

    `steps` are all those of the fit, measured or not.
    """
    onsets = {key: _onset(history, np.array(steps)) for key, history in coverage.groupby(["task", "component"])}
    final = coverage[coverage["step"] == coverage.groupby("task")["step"].transform("max")]
    final = final.drop(columns="step").reset_index(drop=True)
    final_onsets = [onsets[key] for key in zip(final["task"], final["component"], strict=True)]
    captured = (final["coverage"] >= LEAST_COVERAGE).astype("boolean").mask(final["coverage"].isna())
    return final.assign(captured=captured, onset=pd.array(final_onsets, dtype="Int64"))


def _onset(history: pd.DataFrame, steps: Integer[np.ndarray, " step"]) -> int | None:
    """Find the first checkpoint with half the final effect."""
    final = history.iloc[-1]
    if not final["coverage"] >= LEAST_COVERAGE:
        return None
    onset = history["step"][history["effect"] >= final["effect"] / 2].min()
    if not history["coverage"][history["step"] == onset].item() >= LEAST_COVERAGE:
        return None
    before = history[history["step"] < onset]
    # There is no onset to claim if, earlier, the component went unmeasured or mattered without being captured.
    uncaptured = (before["whole"] >= final["effect"] / 2) & (before["effect"] < LEAST_COVERAGE * before["whole"])
    return None if len(before) < (steps < onset).sum() or uncaptured.any() else int(onset)


def mechanism_use(effects: pd.DataFrame, starts: pd.Series, steps: Sequence[int]) -> pd.DataFrame:
    """For each mechanism, find the first step from its start at which it is `used`, and its leading `task`.

    Its `effect` on that task is the last step's, and `effect_onset` is the interpolated step at which half is reached.
    """
    rows = {}
    for mechanism, own in effects.groupby("mechanism"):
        used = own[(own["verdict"] == "used") & (own["step"] >= starts[mechanism])]
        rows[mechanism] = {"used": used["step"].min()}
        if len(final := used[used["step"] == effects["step"].max()]):
            task, effect = final.loc[final["effect"].idxmax(), ["task", "effect"]]
            history = own[own["task"] == task].set_index("step")["effect"]
            rows[mechanism] |= {"task": task, "effect": effect, "effect_onset": halfway_step(history.reindex(steps))}
    types = {"used": "Int64", "task": "str", "effect": float, "effect_onset": "Int64"}
    return pd.DataFrame(list(rows.values()), list(rows), list(types)).astype(types)


def halfway_step(history: pd.Series, origin: float = 0) -> int | None:
    """Interpolate the step at which a series, indexed by step, is first halfway from `origin` to its last value.

    There is none if it starts beyond that, or was not measured at the step before.
    """
    half = (origin + history.dropna().iloc[-1]) / 2
    after = int((history >= half).to_numpy().argmax())
    around = history.iloc[max(after - 1, 0) : after + 1].dropna()
    return round(float(np.interp(half, around, around.index))) if len(around) == 2 else None


def relative_indirect_effect(effects: xr.DataArray, floor: float | None = None) -> xr.DataArray:
    """Give each checkpoint's share of Σ|effect| over `step` (Bayazit et al., arXiv 2509.05291).

    It is NaN where no checkpoint's effect exceeds the floor, which by default is the task's. A checkpoint whose
    effect is NaN has no share.
    """
    if "step" not in effects.dims:
        raise InputError(f"the effects need a `step` dimension, and have {', '.join(map(str, effects.dims))}")
    size = abs(effects)
    matters = size.max("step") > (effects.attrs.get("floor", 0) if floor is None else floor)
    return (size / size.sum("step").where(matters)).rename("relative_indirect_effect")
