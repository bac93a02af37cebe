"""The intervene stage: screen and ablate at every checkpoint, for every task."""

import math

import numpy as np
import pandas as pd
import torch

from crosscoders import InputError
from crosscoders.folds import EXCLUDED
from crosscoders.readout import fit_readout
from crosscoders.sketch import spread_evenly
from crosscoders.survey import reciprocal
from tdyn.causal import Dictionary, Trial, measure_coverage, measure_edges
from tdyn.config import Config
from tdyn.digest import digest
from tdyn.probe import by_sequence
from tdyn.results import Run
from tdyn.sources import ModelActivations
from tdyn.store import Store, write_json
from tdyn.tasks import Task

_READOUT_TOKENS = 49_152


def intervene_series(
    source: ModelActivations, config: Config, tasks: list[Task], store: Store, fit_inputs: dict[str, str]
) -> None:
    run = Run(store.folder)
    asked = {"tasks": digest([[task.name for task in tasks], config.intervene.model_dump()])}
    inputs = fit_inputs | store.fit_identity() | asked
    kept = by_sequence(run.code.table, "fold") != EXCLUDED
    pieces = [f"intervene/step-{step}" for step in source.steps]
    missing = [index for index, piece in enumerate(pieces) if not store.reuse(piece, inputs)]
    for index in source.workspace.progress(missing, "Intervening"):
        step = source.steps[index]
        with store.writing(pieces[index], inputs) as folder:
            dictionary, found = checkpoint_dictionary(source, run, index, tasks), {}
            with source.subject(index) as subject:
                for task in source.workspace.progress(tasks, f"Ablating step {step}"):
                    screen, test = (
                        Trial(subject, dictionary, source.ids[s], kept[s]) for s in (task.screen, task.test)
                    )
                    found[task.name, step] = _measure(screen, test, dictionary, source.layout.names, config)
            for name in "effects", "coverage", "losses":
                table = pd.concat({key: tables[name] for key, tables in found.items()}, names=["task", "step"])
                table.reset_index(["task", "step"]).to_parquet(folder / f"{name}.parquet", index=False)
            write_json(folder / "intervene.json", {"floor": config.intervene.floor})


def _measure(
    screen: Trial, test: Trial, dictionary: Dictionary, names: list[str], config: Config
) -> dict[str, pd.DataFrame]:
    edges, components = screen.screen()
    return {
        "effects": measure_edges(edges, test, dictionary, names, config.intervene, config.seed),
        "coverage": measure_coverage(components, test, names, config.intervene),
        "losses": pd.DataFrame([(test.loss.effect, *test.loss.interval)], columns=["loss", "low", "high"]),
    }


def checkpoint_dictionary(source: ModelActivations, run: Run, index: int, tasks: list[Task]) -> Dictionary:
    """The checkpoint's part of the fit, with a readout of the code fitted on documents that no task uses."""
    step, table, device = source.steps[index], run.code.table, source.workspace.device
    mean, scale = (torch.from_numpy(each).to(device) for each in run.mean_and_scale(step))
    inverse_scale = source.layout.spread(reciprocal(scale))
    reserved = table["sequence"].isin(np.concatenate([[*task.screen, *task.test] for task in tasks]))
    free = (table["fold"] != EXCLUDED) & ~table["document"].isin(table["document"][reserved])
    if not free.any():
        raise InputError("the tasks use every document, which leaves none to fit the readout on: give more text")
    spans = [span for span in source.spans if free[span].any()]
    affordable = source.workspace.budget // (16 * (source.layout.width + run.code.values.shape[1]))
    wanted = math.ceil(len(spans) * min(_READOUT_TOKENS, affordable) / free.sum())
    spans = [spans[i] for i in spread_evenly(len(spans), wanted)]
    rows = [np.flatnonzero(free[span]) for span in spans]
    writes = torch.cat([chunk[each] for chunk, each in zip(source.read(index, spans), rows, strict=True)])
    codes = run.code.values[np.concatenate([each + span.start for span, each in zip(spans, rows, strict=True)])]
    readout = fit_readout(writes.sub_(mean).mul_(inverse_scale), torch.from_numpy(codes.toarray()).to(device))
    decoders = np.concatenate([run.directions(step, name, residual=False) for name in source.layout.names], axis=1)
    return Dictionary(mean, inverse_scale, torch.from_numpy(decoders).to(device), run.mask.values[index], readout)
