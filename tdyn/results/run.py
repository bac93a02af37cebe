"""Reading a run folder. Nothing here needs the checkpoints or the probe."""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from scipy.sparse import csr_array

from crosscoders import Layout
from crosscoders.presence import to_mask
from crosscoders.strength import total_fvu
from tdyn.causal.significance import add_verdicts
from tdyn.results.base import check_known, with_tuples
from tdyn.results.derived.description import as_html, as_text
from tdyn.results.derived.effects import (
    audit_screen,
    component_onsets,
    edge_effects,
    feature_timeline,
    relative_indirect_effect,
)
from tdyn.results.derived.refinement import refine_events
from tdyn.results.derived.removals import feature_removals
from tdyn.results.forecasts import ForecastResults
from tdyn.results.interpretation import InterpretationResults
from tdyn.results.judgements import Judgement
from tdyn.run_folder import names
from tdyn.run_folder.pieces.tables import TracedSteps, load_traced_steps

_EDGE = ("step", "component", "feature")
_LISTS_OF_EVENTS = ("components", "gained", "lost", "related")
_ABLATED = ("effects", "feature_effects", "domain_effects")


class Run(InterpretationResults, ForecastResults):
    """The results in a run folder. Asking for one that is not there names the stage that makes it."""

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)

    @property
    def layout(self) -> Layout:
        """This names the components, and gives the columns of each when they lie side by side."""
        return self._fit.layout

    def _labelled(self, name: str) -> xr.DataArray:
        return _label(self._fit.arrays[name], name, self.about["steps"], self.layout.names)

    @property
    def presence(self) -> xr.DataArray:
        """This is the probability that a component holds a feature, by (step, component, feature)."""
        return self._labelled("presence")

    @cached_property
    def mask(self) -> xr.DataArray:
        """An edge is present where its `presence` is over a half."""
        return to_mask(self.presence)

    @property
    def strength(self) -> xr.DataArray:
        """An edge's strength is the share of its component's energy that its feature writes where it fires."""
        return self._labelled("strength")

    @property
    def strength_error(self) -> xr.DataArray:
        """This is the standard error of `strength`, by (step, component, feature)."""
        return self._labelled("strength_error")

    @property
    def held_out(self) -> xr.Dataset:
        """These sums of squares in the scaled space are `variance`, `error` and `masked_error` by (step, component)."""
        return xr.Dataset({name: self._labelled(name) for name in ("variance", "error", "masked_error")})

    @property
    def fvu(self) -> float:
        """This is the fraction of held-out variance that is unexplained, over all steps and components."""
        return total_fvu(self._fit.arrays["error"], self._fit.arrays["variance"])

    @property
    def fvu_masked(self) -> float:
        """This is `fvu` with only the edges that are present."""
        return total_fvu(self._fit.arrays["masked_error"], self._fit.arrays["variance"])

    @property
    def fvu_by_step(self) -> pd.DataFrame:
        """This gives `fvu` and `fvu_masked` with a row per step."""
        sums = self.held_out.sum("component").to_dataframe()
        return pd.DataFrame({"fvu": sums["error"], "fvu_masked": sums["masked_error"]}).div(sums["variance"], axis=0)

    @property
    def fvu_by_component(self) -> xr.DataArray:
        """This is the held-out FVU by (step, component), and NaN where a component never varies."""
        sums = self.held_out
        return sums["error"] / sums["variance"].where(sums["variance"] > 0)

    @property
    def unidentified(self) -> pd.DataFrame:
        """Each row is a group of `features` whose edges the data cannot settle, and the `kind` of reason."""
        rows = [(group["kind"], tuple(group["features"])) for group in self.about["unidentified"]]
        return pd.DataFrame(rows, columns=["kind", "features"])

    @property
    def codes(self) -> csr_array:
        """This sparse [token, feature] matrix holds each feature's value on each of `tokens`."""
        return self.code.codes

    @property
    def tokens(self) -> pd.DataFrame:
        """This describes the probe's tokens, row for row with `codes`."""
        return self.code.tokens

    @cached_property
    def firing_rate(self) -> Float[np.ndarray, " feature"]:
        """Each feature fires on this share of the tokens."""
        return self.code.latents.firing_rate

    @property
    def domain_shares(self) -> pd.DataFrame:
        """A row per feature gives each domain's share of the feature's firing rates."""
        return self.code.domain_shares

    def directions(
        self, step: int, component: str, *, masked: bool = True, residual: bool = True
    ) -> Float[np.ndarray, "feature dimension"]:
        """Give the direction v that each feature writes in a component at a step.

        With `masked`, v is solved on the mask, and an absent feature's row is zero. With `residual`, it is in the
        residual stream's coordinates where there is a model, and otherwise in the component's own.
        """
        check_known("step", [step], self.about["steps"])
        check_known("component", [component], self.layout.names)
        return self._fit.directions(int(step), component, masked=masked, residual=residual)

    @cached_property
    def promoted(self) -> pd.DataFrame:
        """Each feature held at the last checkpoint promotes these tokens there. With no model, the table is empty."""
        return self._fit.promoted

    @cached_property
    def exposure(self) -> pd.DataFrame:
        """A row per step gives the mean learning rate and each domain's share since the row before, where known."""
        return self._fit.exposure

    @cached_property
    def training(self) -> pd.DataFrame:
        """This is the code's error on the sketch while it was learned."""
        return self._fit.code.training

    def mean_and_scale(self, step: int) -> tuple[Float[np.ndarray, " width"], Float[np.ndarray, " component"]]:
        """Give the mean in `layout`'s columns, and each component's standard deviation per dimension."""
        return self._fit.mean_and_scale(step)

    @cached_property
    def _judged_events(self) -> list[Judgement]:
        """There is one for each step, in order, which rests on lineage and on the effects either side of its events."""

        @cache
        def refined() -> pd.DataFrame:
            events = with_tuples(self._table("lineage", "events", ["step", "feature"]), *_LISTS_OF_EVENTS)
            return refine_events(events, self.effects, self.removals) if self.has("intervene") else events

        def judge(step: int) -> dict[str, pd.DataFrame]:
            return {"events": refined().query(f"step == {step}")}

        lineage, records, steps = (
            self._finished("lineage")[names.LINEAGE],
            self._records("intervene"),
            self.about["steps"],
        )
        ablations = [records.get(names.interventions(step), {}).get("id") for step in steps]
        judgements = []
        for index, step in enumerate(steps):
            basis = lineage["id"], step in self.untraced, bool(records), ablations[max(index - 1, 0) : index + 1]
            judgements.append(Judgement.of(self._store, f"events/step-{step}", basis, partial(judge, step)))
        return judgements

    @cached_property
    def events(self) -> pd.DataFrame:
        """A row per event says what happened to a feature, refined by the effects where there are any."""
        events = pd.concat([judged["events"] for judged in self._judged_events], ignore_index=True)
        events = with_tuples(events, *_LISTS_OF_EVENTS)
        if not self.has("intervene") or self.effects.empty:
            return events
        return events.assign(used=events["feature"].map(self.timeline.groupby("feature")["used"].min()))

    @cached_property
    def features(self) -> pd.DataFrame:
        """A row per feature says whether it is a duplicate, and whether it recurs under another seed or threshold."""
        return self._table("lineage", "features", ["feature"])

    @cached_property
    def _traced_steps(self) -> TracedSteps:
        return load_traced_steps(self._pieces("lineage")[0], len(self.about["steps"]), self._fit.settings.features)

    @cached_property
    def readable(self) -> xr.DataArray:
        """By (step, feature), the checkpoint gives this share of the feature's code beyond what token identity does."""
        coordinates = [self.mask["step"], self.mask["feature"]]
        return xr.DataArray(self._traced_steps.readable, coords=coordinates, name="readable")

    @property
    def untraced(self) -> list[int]:
        """The events of these steps are not known, because lineage did not read them together with the step before."""
        return [step for step, traced in zip(self.about["steps"], self._traced_steps.traced, strict=True) if not traced]

    def _by_task(self, name: str) -> pd.DataFrame:
        return self._table("intervene", name, ["task", "step"])

    @cached_property
    def _judged_effects(self) -> list[Judgement]:
        @cache
        def with_verdicts(name: str) -> pd.DataFrame:
            return add_verdicts(self._by_task(name))  # false discoveries are controlled over all the steps so far

        def judge(step: int) -> dict[str, pd.DataFrame]:
            return {
                name: with_verdicts(name).query(f"step == {step}")[["task", "step", "verdict"]] for name in _ABLATED
            }

        return self._judged_by_step("intervene", judge)

    def judgements(self) -> list[Judgement]:
        effects = self._judged_effects if self.has("intervene") else []
        return [*effects, *(self._judged_events if self.has("lineage") else []), *super().judgements()]

    def _with_verdicts(self, name: str) -> pd.DataFrame:
        verdicts = pd.concat([judged[name] for judged in self._judged_effects]).sort_values("task", kind="stable")
        return self._by_task(name).assign(verdict=verdicts["verdict"].astype("str").array)

    @cached_property
    def effects(self) -> pd.DataFrame:
        """A row per task, step and present edge gives the rise in loss when the edge is removed, and a verdict."""
        return self._with_verdicts("effects")

    @cached_property
    def feature_effects(self) -> pd.DataFrame:
        """This is like `effects`, for features taken out of all their components at once."""
        return self._with_verdicts("feature_effects")

    @cached_property
    def domain_effects(self) -> pd.DataFrame:
        """This is like `effects`, for all of a domain's features taken out at once, on each task of that domain."""
        return self._with_verdicts("domain_effects")

    @cached_property
    def removals(self) -> xr.Dataset:
        """By (task, step, feature), this is the `effect` of removing the feature, where known, and its `method`."""
        return feature_removals(self.effects, self.feature_effects, self.losses, self.mask)

    @cached_property
    def coverage(self) -> pd.DataFrame:
        """A row per task, step and component sets the effect of its present edges beside that of the whole of it."""
        return self._by_task("coverage")

    @cached_property
    def losses(self) -> pd.DataFrame:
        """A row per task and step gives the loss with nothing ablated, and with the reconstruction spliced in."""
        return self._by_task("losses")

    @cached_property
    def audit(self) -> pd.DataFrame:
        """A row per task says how often the screen's `idle` is wrong."""
        return audit_screen(self.effects)

    @cached_property
    def timeline(self) -> pd.DataFrame:
        """A row per task and feature says when the feature became present, and when it became used."""
        return feature_timeline(self.mask, self.effects, self.feature_effects)

    @cached_property
    def onsets(self) -> pd.DataFrame:
        """This is the last step's `coverage`, with the `onset` at which each component had half its final effect."""
        return component_onsets(self.coverage, self.about["steps"])

    def relative_effects(self, task: str, steps: Sequence[int] | None = None) -> xr.DataArray:
        """Give each of the steps' share of an edge's |effect| on the task, and NaN where the edge has none."""
        rows = self.effects[self.effects["task"] == task]
        check_known("task", [task], self.losses["task"].unique().tolist())
        measured = self.losses["step"].unique().tolist()
        steps = measured if steps is None else list(steps)
        check_known("step", steps, measured)
        effects = edge_effects(self.effects, self.losses, self.mask, task)
        return relative_indirect_effect(effects.sel(step=steps), rows["floor"].max())


def _label(
    values: Float[np.ndarray, "step component *feature"], name: str, steps: list[int], components: list[str]
) -> xr.DataArray:
    axes = [steps, components, *map(np.arange, values.shape[2:])]
    return xr.DataArray(values, coords=list(zip(_EDGE, axes, strict=False)), name=name)


def open_run(folder: Path | str) -> Run:
    """Open a run folder to read its results."""
    return Run(folder)
