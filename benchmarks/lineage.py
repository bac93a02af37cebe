"""How far lineage can be trusted.

python benchmarks/lineage.py planted [FIRST_SEED]     precision and recall on scripted events
python benchmarks/lineage.py null CONFIG --out DIR    events where nothing is learned
python benchmarks/lineage.py text CONFIG --out DIR    events that recur on independent text
"""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import pandas as pd
import torch
import typer
from planted_events import plant_events, score_events
from safetensors.torch import load_file, save_file

import crosscoders
from crosscoders.data.folds import EXCLUDED, HELD_OUT
from crosscoders.lineage.tracing import recurring
from tdyn import Config, Pipeline, load_config
from tdyn.run_folder.pieces.extraction import StoredExtraction
from tdyn.run_folder.store import Store

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
Out = Annotated[Path, typer.Option()]


@app.command()
def planted(first_seed: Annotated[int, typer.Argument()] = 100) -> None:
    rows = {}
    for seed in range(first_seed, first_seed + 5):
        series = plant_events(seed=seed)
        lineage = crosscoders.trace(series.checkpoints, crosscoders.fit(series.checkpoints, features=384, active=6))
        rows[seed] = pd.json_normalize(vars(score_events(series, lineage.code.values, lineage.events()))).iloc[0]
    table = pd.DataFrame(rows)
    print(table.assign(mean=table.mean(axis=1)).round(3).to_string())


@app.command()
def null(config: Path, out: Out, noise: float = 0.02, checkpoints: int = 8) -> None:
    """Copies of the last checkpoint, each with its own noise: that share of each tensor's standard deviation."""
    given, generator = load_config(config), torch.Generator().manual_seed(0)
    source = Pipeline(given, out).source
    for step in range(checkpoints):
        folder = out / "series" / f"checkpoint-{step}"
        folder.mkdir(parents=True)
        for file in Path(source.checkpoints[-1].location).iterdir():
            if file.suffix == ".safetensors":
                weights = {name: w.float() for name, w in load_file(file).items()}
                noisy = {n: w + noise * w.std() * torch.randn(w.shape, generator=generator) for n, w in weights.items()}
                save_file(noisy, folder / file.name)
            else:
                shutil.copyfile(file, folder / file.name)
    source.tokenizer.save_pretrained(out / "series")
    changes = {"series": out / "series", "exposure": None, "lineage": {"second_seed": False}}
    run = Pipeline(Config(**dict(given) | changes), out).lineage()
    events = run.events.query("kind != 'innate'")
    print(f"{events['feature'].nunique()} of {len(run.features)} features have an event")
    print(f"There are {len(run.mechanisms)} mechanisms, and {run.phrases['learned'].sum()} learned phrases")
    print(f"{(events['kind'] == 'birth').sum()} are born")


@app.command()
def text(config: Path, out: Out) -> None:
    """One code is fitted to twice the config's tokens, and lineage is traced on each half of the documents."""
    tokens = 2 * len(Pipeline(config, out).source.table)
    pipeline = Pipeline(load_config(config, [f"probe.tokens={tokens}"]), out)
    run, source = pipeline.fit(), pipeline.source
    code, series_stats = run.code.latents, [StoredExtraction(Store(out), step).stats for step in source.steps]
    odd = torch.tensor(source.table["document"].to_numpy() % 2 == 1)
    halves = []
    for left_out in odd, ~odd:
        half = replace(code, folds=code.folds.masked_fill(left_out & (code.folds != HELD_OUT), EXCLUDED))
        threshold = run.about["settings"]["threshold"]
        lineage = crosscoders.trace_source(source, series_stats, half, threshold, source.token_ids, source.workspace)
        halves.append([event for event in lineage.events() if event.kind != "innate"])
    rows = []
    for events, others in halves, halves[::-1]:
        exact = {(each.step, each.feature, each.kind) for each in others}
        for event, near in zip(events, recurring(events, others), strict=True):
            rows.append((event.kind, near, (event.step, event.feature, event.kind) in exact))
    table = pd.DataFrame(rows, columns=["kind", "within_a_checkpoint", "same_checkpoint"])
    table = pd.concat([table, table.assign(kind="all")]).groupby("kind")
    print(table.mean().round(3).assign(events=table.size() / 2).to_string())


if __name__ == "__main__":
    app()
