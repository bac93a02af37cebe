"""How good the forecasts are.

python benchmarks/forecast.py skill DIR [--start STEP]        a finished backtest, other baselines, and two ceilings
python benchmarks/forecast.py branches --out DIR [--seed N]   the gain from knowing the plan, and from a retraining
"""

import shutil
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

from tdyn import Pipeline, Run, brier_skill, load_config, open_run, score_predictions
from tdyn.forecast.history import level_of
from tdyn.results.derived.scores import input_gains, score_novelty
from tdyn.toy.config import ToyConfig
from tdyn.toy.training import train_toy

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

SHOWN = [
    *("model", "horizon", "skill_over_last_strength", "skill_over_last_strength_low", "skill_over_last_strength_high"),
    *("skill_over_markov", "log_loss", "calibration_error", "average_precision_on", "average_precision_off", "cutoffs"),
]
TRUNK, BRANCH_AT, INTERVAL = {"grammar": 1, "facts": 1, "sums": 1}, 900, 100
BRANCHES = {
    "same": TRUNK,
    "adds copy": TRUNK | {"copy": 3},
    "grammar only": {"grammar": 1},
    "sums only": {"sums": 1},
}
PAIRS = ("same", "adds copy"), ("grammar only", "sums only"), ("same", "grammar only"), ("same", "freezes")


def show(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}\n{table.rename(columns=lambda name: name.replace('_last_strength', '_ls')).round(3).to_string()}")


def calibrated(strength: pd.Series, outcome: pd.Series, on: pd.Series) -> np.ndarray:
    return IsotonicRegression(out_of_bounds="clip").fit(strength.astype(float), outcome).predict(on.astype(float))


@app.command()
def skill(folder: Path, start: int = 0) -> None:
    run = open_run(folder)
    predictions = run.predictions.query("cutoff >= @start")
    show("Scores", score_predictions(predictions)[SHOWN])
    for name, table in run.cases.items():
        show(name, score_predictions(table.query("cutoff >= @start")).query("model == 'default'")[SHOWN])
    show("Inputs", input_gains(predictions, run.cases["random_walk"].query("cutoff >= @start")))
    show("Novelty", score_novelty(run.backtest_novelty.query("cutoff >= @start")))

    everything, judged = run.predictions.query("horizon == 1"), []
    for cutoff, rows in predictions.query("horizon == 1").groupby("cutoff"):
        earlier = everything[everything["cutoff"] < cutoff]
        # The next strength is known but for the part of its change that another sample of text would not repeat.
        true = rows["later_strength"] - rows["change_noise"]
        others = {
            "all earlier cutoffs": calibrated(earlier["strength"], earlier["outcome"], rows["strength"])
            if len(earlier)
            else rows["last_strength"],
            "its own outcomes": calibrated(rows["strength"], rows["outcome"], rows["strength"]),
            "noise ceiling": calibrated(true, rows["outcome"], true),
        }
        judged.append(rows.assign(**others))
    table = pd.concat(judged)
    skills = {
        f"default over last strength calibrated on {name}": brier_skill(table, "default", name)
        for name in ("all earlier cutoffs", "its own outcomes")
    }
    skills["noise ceiling over last strength"] = brier_skill(table, "noise ceiling", "last_strength")
    show("Other baselines, and the ceiling", pd.DataFrame(skills).T)


@app.command()
def branches(out: Annotated[Path, typer.Option()], seed: int = 10) -> None:
    """Each forecast is stored while only the trunk exists, and scored once a branch's checkpoint is added."""
    out = out.resolve()  # a config's paths start from its own folder
    head = f"L{seed % 2}.H0"
    changes = {name: {"mix": {0: TRUNK, BRANCH_AT: mix}} for name, mix in BRANCHES.items()}
    changes |= {"freezes": {"freeze": {BRANCH_AT: [head]}}, "retrained": {"reshuffle": {BRANCH_AT: seed}}}
    common = {"steps": BRANCH_AT + INTERVAL, "save_every": INTERVAL, "mix": {0: TRUNK}, "seed": seed}
    series = {
        name: train_toy(ToyConfig(**common | own), out / name, progress=False).parent for name, own in changes.items()
    }
    last, trunk = f"checkpoint-{BRANCH_AT + INTERVAL}", out / "trunk"
    shutil.copytree(series["same"], trunk, ignore=shutil.ignore_patterns(last), dirs_exist_ok=True)
    plans = {name: str(series[name] / "exposure.csv") for name in BRANCHES} | {"freezes": {"freeze": head}}
    asked = [f"forecast={ {'until': BRANCH_AT, 'plans': plans} }", f"exposure={trunk / 'exposure.csv'}"]

    def forecast(folder: Path) -> Run:
        return Pipeline(load_config(folder / "tdyn.yaml", asked), out / "run", progress=False).forecast()

    threshold = forecast(trunk).forecast.attrs["threshold"]
    outcomes = {name: forecast(folder).outcomes for name, folder in series.items()}
    rows = [
        {"branch": own, "other": other, **brier_skill(outcomes[own], f"plan:{own}", f"plan:{other}")}
        for pair in PAIRS
        for own, other in (pair, pair[::-1])
    ]
    show("Skill of the own plan over the other's", pd.DataFrame(rows))
    same = outcomes["same"].assign(retraining=by_retraining(outcomes["same"], outcomes["retrained"], threshold))
    skills = {model: brier_skill(same, model, "last_strength") for model in ("no_weights", "default", "retraining")}
    show("Skill over last strength, where training goes on as before", pd.DataFrame(skills).T)


def by_retraining(own: pd.DataFrame, other: pd.DataFrame, threshold: float) -> np.ndarray:
    """Forecast from the cutoff and a whole retraining on other batches. It is calibrated on the very outcomes."""
    levels = level_of(np.c_[own["strength"], other["later_strength"]] / threshold)
    return LogisticRegression().fit(levels, own["outcome"]).predict_proba(levels)[:, 1]


if __name__ == "__main__":
    app()
