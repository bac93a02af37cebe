"""How far effects can be trusted.

python benchmarks/effects.py screen CONFIG --out DIR        the screen against exact ablation
python benchmarks/effects.py pairs CONFIG FILE --out DIR    a BLiMP file against plain transformers, and its top edges
python benchmarks/effects.py head CONFIG --out DIR          the shortlist against the whole LM head
python benchmarks/effects.py opening CONFIG --out DIR       the time to open a first and a second experiment
"""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import torch
import typer
from scipy.stats import spearmanr
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from tdyn import Config, Pipeline, load_config
from tdyn.run_folder import names

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
Out = Annotated[Path, typer.Option()]


@app.command()
def screen(config: Path, out: Out, edges: int = 200) -> None:
    """At the middle checkpoint and the last, on the same text. The time to ablate all edges is scaled from these."""
    pipeline, rows = Pipeline(config, out, progress=False), []
    steps, domains = pipeline.source.steps, pipeline.source.table["domain"].cat.categories
    for step in steps[len(steps) // 2], steps[-1]:
        for metric, domain in pd.MultiIndex.from_product([["loss", "logit"], domains]):
            with pipeline.experiment(f"{metric}:{domain}", step) as experiment:
                started = time.perf_counter()
                screened = experiment.screen()
                between, sample = time.perf_counter(), screened.sample(edges, random_state=0)
                exact = experiment.ablate_each(sample)
                speedup = (time.perf_counter() - between) / edges * len(screened) / (between - started)
            rows.append((metric, domain, step, spearmanr(sample["effect"], exact["effect"]).statistic, speedup))
    table = pd.DataFrame(rows, columns=["metric", "domain", "step", "spearman", "speedup"])
    print(table.round(3).to_string(index=False))
    print(table.groupby("metric")[["spearman", "speedup"]].agg(["min", "median"]).round(3).to_string())


@app.command()
def pairs(config: Path, file: Path, out: Out, edges: int = 20, draws: int = 10) -> None:
    """At the last checkpoint. Edges are ranked by the screen, on other pairs than those that they are removed on."""
    pipeline = Pipeline(Config(**dict(load_config(config)) | {"tasks": [file]}), out)
    run, source = pipeline.intervene(), pipeline.source
    last, tokenizer = source.checkpoints[-1], source.tokenizer
    model = AutoModelForCausalLM.from_pretrained(last.location, revision=last.revision, dtype=torch.float32)

    @torch.no_grad()
    def surprise(text: str) -> float:
        ids = torch.tensor([tokenizer.bos_token_id, *tokenizer(text, add_special_tokens=False)["input_ids"]])
        return cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="sum").item()

    records = map(json.loads, file.read_text(encoding="utf-8").splitlines())
    direct = np.mean([surprise(each["sentence_good"]) < surprise(each["sentence_bad"]) for each in records])
    print(f"accuracy {run.losses['accuracy'].iloc[-1]:.3f}, and {direct:.3f} in plain transformers")

    effects = run.effects[run.effects["step"] == last.step]
    with pipeline.experiment(file.stem) as experiment:
        top = experiment.ablate(effects.nlargest(edges, "screened"))
        random = [experiment.ablate(effects.sample(edges, random_state=seed)).effect for seed in range(draws)]
    print(
        f"margin {-experiment.loss.effect:.3f}; the top edges cost {top.effect:.3f} ({top.low:.3f} to {top.high:.3f})"
    )
    print(f"random edges cost {np.mean(random):.4f} on average, and {np.abs(random).max():.4f} at most")


@app.command()
def head(config: Path, out: Out, task: str = "loss", edges: int = 10) -> None:
    """At the last checkpoint: every component, the two splices, and the edges that the screen ranks highest."""
    with Pipeline(config, out, progress=False).experiment(task) as experiment:
        whole, short = experiment._runners.test, replace(experiment._runners, shortlist=True).test
        leading = experiment._edges(experiment.screen().nlargest(edges, "effect"))
        layout = whole.hooked.layout
        edits = {name: whole.components([index]) for index, name in enumerate(layout.names)}
        edits |= {f"{layout.names[edge[0]]} {edge[1]}": whole.edges([edge]) for edge in leading}
        edits |= dict(zip(["splice", "blank"], whole.splices(), strict=True))
        estimates = []
        for runner in whole, short:
            started = time.process_time()
            estimates.append(runner.estimate(runner.ablate(list(edits.values()))))
            print(f"{type(runner.scorer).__name__}: {time.process_time() - started:.1f} s")
    exact, errors = estimates[0], abs(estimates[1].effect - estimates[0].effect)
    table = pd.DataFrame({"effect": exact.effect, "error": errors}, list(edits))
    table = table.assign(of_effect=errors / abs(exact.effect), of_half_interval=errors / (exact.high - exact.effect))
    print(table.to_string(), table.agg(["median", "max"]).to_string(), sep="\n")


@app.command()
def opening(config: Path, out: Out, task: str = "loss") -> None:
    """This deletes the stored readouts, so that the first experiment must fit one."""
    pipeline = Pipeline(config, out, progress=False)
    for path in (out / names.CACHE).glob("readout-*"):
        path.unlink()
    for which in "first", "second":
        started = time.process_time()
        with pipeline.experiment(task):
            print(f"{which}: {time.process_time() - started:.2f} s")


if __name__ == "__main__":
    app()
