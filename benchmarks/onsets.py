"""How well the onset of copying is forecast, on toy runs that each have the others as pilots.

python benchmarks/onsets.py --out DIR [--seed N]

Of 30 runs, 20 are given copying at a rate that suits it. Four never see it, three have one layer, and three have too
high a rate. What counts as learning is the measured role, whatever the intent. Finished runs in DIR are kept.
"""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer

from tdyn import Pipeline, load_config
from tdyn.forecast.onsets.forecaster import Teachers
from tdyn.forecast.onsets.roles import FORMED
from tdyn.inputs.exposure.sources import read_given_exposure
from tdyn.results.derived.scores import score_onsets
from tdyn.stages.cutoff.onsets import OnsetTables
from tdyn.stages.cutoff.pilots import Pilot
from tdyn.stages.cutoff.request import TrainingPlan
from tdyn.toy.config import ToyConfig
from tdyn.toy.training import train_toy

STEPS, INTERVAL = 1500, 50
KINDS = ["suited"] * 20 + ["never seen"] * 4 + ["one layer"] * 3 + ["high rate"] * 3
# Roles need no dictionary, so the least one will do.
LEAST_FIT = ["dictionary={features: 16, active: 2, steps: 10, rank: 16, anchors: 2}", "wandb.mode=disabled"]


def make_toy(kind: str, seed: int) -> ToyConfig:
    rng = np.random.default_rng([seed, 7])
    trunk = {skill: round(rng.uniform(0.5, 1.5), 2) for skill in ("grammar", "facts", "sums")}
    rate = np.exp(rng.uniform(np.log(1e-3), np.log(2e-3))) * (4 if kind == "high rate" else 1)
    joins, weight = INTERVAL * int(rng.integers(2, 8)), round(np.exp(rng.uniform(np.log(2), np.log(9))), 2)
    return ToyConfig(
        steps=STEPS,
        save_every=INTERVAL,
        mix={0: trunk, joins: trunk | {"copy": weight * (kind != "never seen")}},
        layers=1 if kind == "one layer" else 2,
        width=48,
        context=24,
        batch=24,
        learning_rate=round(rate, 5),
        probe_documents=256,
        seed=seed,
    )


def forecasts_of(toy: ToyConfig, folder: Path, own: Pilot, others: list[Pilot]) -> list[dict[str, Any]]:
    """Forecast from every checkpoint since copying joined, up to a tenth of the run before the onset or the end."""
    assert own.roles
    history, exposure, joins = own.roles.history, read_given_exposure(folder / "series/exposure.csv"), max(toy.mix)
    onset = history.onset("induction")
    truth = {
        "formed": bool(onset),
        "onset": onset.step if onset else np.nan,
        "component": onset and history.layout.names[onset.component],
        "previous": history.of("previous")[:, [each.kind == "head" for each in history.layout.components]].max(),
    }
    teachers = Teachers([pilot.roles for pilot in others if pilot.roles])
    rows = []
    for index, cutoff in enumerate(history.steps):
        if joins <= cutoff <= (onset.step if onset else STEPS) - STEPS / 10:
            said = OnsetTables(history.up_to(index + 1), teachers).forecast(TrainingPlan(exposure), STEPS)
            for row in said.query("view == 'induction'").to_dict("records"):
                rows.append(row | truth | {"run": toy.seed, "cutoff": cutoff, "joins": joins})
    return rows


def judge(rows: pd.DataFrame, delays: pd.Series) -> dict[str, float]:
    """`delays` has each learner's true delay from copying joining the mix to the onset."""
    came = rows[rows["formed"]]
    true, of_pilots = came["onset"] - came["joins"], came["run"].map(lambda run: delays.drop(run).median())
    return score_onsets(rows) | {
        "spearman": true.corr(came["step"] - came["joins"], "spearman"),
        "spearman of the cutoff alone": true.corr(came["cutoff"] - came["joins"], "spearman"),
        "median error of the pilots' median": (true - of_pilots).abs().median(),
    }


def main(out: Annotated[Path, typer.Option()], seed: int = 100) -> None:
    toys, pilots = {out / f"run-{seed + at}": make_toy(kind, seed + at) for at, kind in enumerate(KINDS)}, {}
    for folder, toy in toys.items():
        if not (folder / "out/summary.json").is_file():
            config = load_config(train_toy(toy, folder / "series", progress=False), LEAST_FIT)
            Pipeline(config, folder / "out", progress=False).fit()
        pilots[folder] = Pilot.open(folder / "out")
    rows = pd.DataFrame(
        row
        for folder, toy in toys.items()
        for row in forecasts_of(toy, folder, pilots[folder], [pilots[other] for other in toys if other != folder])
    )
    learners, others = rows[rows["formed"]], rows[~rows["formed"]]
    latest = learners.groupby("run").tail(1)
    delays = (latest["onset"] - latest["joins"]).set_axis(latest["run"])
    usual = (latest["cutoff"] - latest["joins"]).median()

    def after(table: pd.DataFrame, steps: float) -> pd.DataFrame:
        return table[table["cutoff"] - table["joins"] <= steps].groupby("run").tail(1)

    cases = {
        # A run that never learns has no onset to lead, so it is asked when the learners usually are.
        "a tenth ahead": pd.concat([latest, after(others, usual)]),
        "400 steps after joining": after(rows, 400),
        "every cutoff": rows,
    }
    print(pd.DataFrame({name: judge(table, delays) for name, table in cases.items()}).round(2).to_string())
    with_head = (others.groupby("run")["previous"].first() >= FORMED).sum()
    print(f"{others['run'].nunique()} runs never learn, of which {with_head} have a head with the role `previous`.")
    rows.to_csv(out / "forecasts.csv", index=False)


if __name__ == "__main__":
    typer.run(main)
