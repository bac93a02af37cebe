"""How good the forecasts are.

python benchmarks/forecast.py skill DIR [--start STEP]        a finished backtest, other baselines, and two ceilings
python benchmarks/forecast.py branches --out DIR [--seed N]   whether a forecast gains from knowing its own plan
"""

import shutil
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from sklearn.isotonic import IsotonicRegression

from tdyn import Pipeline, brier_skill, load_config, open_run, score_predictions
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
PAIRS = ("same", "adds copy"), ("adds copy", "sums only"), ("grammar only", "sums only"), ("same", "grammar only")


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
    toys = {
        name: ToyConfig(steps=BRANCH_AT + INTERVAL, save_every=INTERVAL, mix={0: TRUNK, BRANCH_AT: mix}, seed=seed)
        for name, mix in BRANCHES.items()
    }
    series = {name: train_toy(toy, out / name, progress=False).parent for name, toy in toys.items()}
    last, trunk = f"checkpoint-{BRANCH_AT + INTERVAL}", out / "trunk"
    shutil.copytree(series["same"], trunk, ignore=shutil.ignore_patterns(last), dirs_exist_ok=True)
    plans = {name: str(folder / "exposure.csv") for name, folder in series.items()}
    stored = Pipeline(
        load_config(trunk / "tdyn.yaml", [f"forecast.plans={plans}"]), out / "run", progress=False
    ).forecast()
    outcomes = {}
    for name, folder in series.items():
        run = Pipeline(folder / "tdyn.yaml", out / "run", progress=False).forecast()
        outcomes[name] = run.outcomes[run.outcomes["forecast"] == stored.stored_forecasts[0].name]
    rows = [
        {"branch": own, "other": other, **brier_skill(outcomes[own], f"plan:{own}", f"plan:{other}")}
        for pair in PAIRS
        for own, other in (pair, pair[::-1])
    ]
    show("Skill of the own plan over the other's", pd.DataFrame(rows))


if __name__ == "__main__":
    app()
