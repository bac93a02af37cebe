"""How far labels and mechanisms can be trusted.

python benchmarks/mechanisms.py labels RUN_DIR                           scores of the code, and of it shuffled
python benchmarks/mechanisms.py probe CONFIG --out DIR --other NEW_DIR   recurrence under another seed and probe sample
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from crosscoders.data import EXCLUDED
from crosscoders.lineage import STEPS_APART
from tdyn import Pipeline, load_config, open_run
from tdyn.interpret.labels import label_features
from tdyn.interpret.mechanisms import MOST, Group, best_span
from tdyn.interpret.views import Views
from tdyn.results.interpretation import lasting
from tdyn.results.run import Run
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.store import Store

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
Folder = Annotated[Path, typer.Option()]


@app.command()
def labels(folder: Path) -> None:
    run = open_run(folder)
    table, order = run.code.table, np.arange(len(run.code.table))
    usable = np.flatnonzero(table["fold"] != EXCLUDED)
    order[usable] = np.random.default_rng(0).permutation(usable)
    shuffled = label_features(run.code.values[order], table, Views(table).shared)
    scores = run.labels[["score", "token_score"]].assign(shuffled=shuffled["score"]).dropna()
    print(scores.describe().round(4).to_string())
    print("Share of 0.3 or more:", (scores >= 0.3).mean().round(3).to_dict())


def groups(run: Run) -> list[Group]:
    steps = run.about["steps"]
    edges = run.mechanism_edges.assign(component=lambda table: table["component"].map(run.layout.names.index))
    return [
        Group(edges[edges["mechanism"] == row.mechanism], *np.interp([row.onset, row.end], steps, range(len(steps))))
        for row in run.mechanisms.itertuples()
    ]


@app.command()
def probe(config: Path, out: Folder, other: Folder) -> None:
    """The other fit's features are read on the first one's probe, so that their spans can be compared."""
    pipeline = Pipeline(config, out)
    changes = [f"seed={pipeline.config.seed + 100}", "lineage.second_seed=false"]
    run, again = pipeline.lineage(), Pipeline(load_config(config, changes), other).lineage()
    source, fit = pipeline.source, StoredFit(Store(out))
    values, _ = StoredFit(Store(other)).code.encoder(source.workspace)(source, source.folds, source.workspace)
    spans = np.array([best_span(fit, group, values, groups(again)) for group in groups(run)])
    table = run.mechanisms.assign(other_span=spans, again=spans >= MOST)
    print(table[["name", "onset", "size", "transient", "span", "other_span"]].round(2).to_string())
    print(f"Within {STEPS_APART} checkpoint, {table['again'].sum()} of all {len(table)} recur.")
    print(f"Of the {len(lasting(table))} that findings may name, {lasting(table)['again'].sum()} recur.")


if __name__ == "__main__":
    app()
