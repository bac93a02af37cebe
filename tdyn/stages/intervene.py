"""The intervene stage: screen and ablate at every checkpoint, for every task."""

import math

import numpy as np
import pandas as pd
import torch

from crosscoders import InputError
from crosscoders.data import EXCLUDED
from crosscoders.dictionary import fit_readout
from crosscoders.tensors import reciprocal, spread_evenly
from tdyn.causal.ablation import CheckpointDecoders
from tdyn.causal.measure import measure_task
from tdyn.causal.tasks import Task
from tdyn.config.schema import Config
from tdyn.digest import digest
from tdyn.inputs.probe.domains import domain_features
from tdyn.model.activations import Activations, ModelActivations
from tdyn.run_folder.fit_files import StoredFit
from tdyn.run_folder.table_files import load_table, save_tables
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext

_READOUT_TOKENS = 49_152


def intervene_series(context: StageContext, source: ModelActivations, tasks: list[Task]) -> None:
    store, fit = context.store, StoredFit(context.store)
    pieces = fingerprints.interventions(context, tasks, source)
    store.mark_current(*pieces)
    missing = [index for index, piece in enumerate(pieces) if not store.holds(piece)]
    # The last goes first: the components that matter there are followed back, so that they can have an onset.
    last = len(pieces) - 1
    for indices in [index for index in missing if index == last], [index for index in missing[::-1] if index != last]:
        for index in source.each(context.group.share(indices), "Intervening"):
            followed = {}
            if index != last:
                final = load_table(store.folder / pieces[last].name, "coverage")
                followed = final.groupby("task")["component"].agg(list).to_dict()
            with store.writing(pieces[index]) as folder:
                save_tables(folder, _intervene(source, context.config, tasks, fit, index, followed))
    context.group.wait()


def _intervene(
    source: ModelActivations,
    config: Config,
    tasks: list[Task],
    fit: StoredFit,
    index: int,
    followed: dict[str, list[str]],
) -> dict[str, pd.DataFrame]:
    """One checkpoint's tables, each with the rows of every task."""
    step, found = source.steps[index], {}
    own_features = domain_features(fit.code.token_latents.domain_shares)
    dictionary = checkpoint_decoders(source, fit, index, [each for task in tasks for each in task.documents])
    with source.hooked(index) as hooked:
        for task in source.workspace.progress(tasks, f"Ablating step {step}"):
            features = np.flatnonzero(own_features.get(task.config.domain, []))
            seed = int(digest([config.seed, step, task.name])[:8], 16)
            found[task.name, step] = measure_task(
                hooked, dictionary, task, features, followed.get(task.name, []), config.intervene, seed
            )
    keys = ["task", "step"]
    return {
        name: pd.concat({key: tables[name] for key, tables in found.items()}, names=keys).reset_index(keys)
        for name in found[tasks[0].name, step]
    }


def checkpoint_decoders(source: Activations, fit: StoredFit, index: int, reserved: list[int]) -> CheckpointDecoders:
    """The readout is fitted on other documents than the reserved ones."""
    code = fit.code.token_latents
    step, table, device = source.steps[index], code.table, source.workspace.device
    mean, scale = (torch.from_numpy(each).to(device) for each in fit.mean_and_scale(step))
    inverse_scale = source.layout.spread(reciprocal(scale))
    free = ((table["fold"] != EXCLUDED) & ~table["document"].isin(reserved)).to_numpy()
    if not free.any():
        raise InputError("the tasks use every document, which leaves none to fit the readout on: give more text")
    spans = [span for span in source.spans if free[span].any()]
    affordable = source.workspace.budget // (16 * (source.layout.width + code.values.shape[1]))
    wanted = math.ceil(len(spans) * min(_READOUT_TOKENS, affordable) / free.sum())
    spans = [spans[i] for i in spread_evenly(len(spans), wanted)]
    rows = [np.flatnonzero(free[span]) for span in spans]
    writes = torch.cat([chunk[each] for chunk, each in zip(source.read(index, spans), rows, strict=True)])
    codes = code.values[np.concatenate([each + span.start for span, each in zip(spans, rows, strict=True)])]
    directions = [fit.directions(step, name, residual=False) for name in source.layout.names]
    decoders = torch.from_numpy(np.concatenate(directions, axis=1)).to(device)
    active = fit.settings.active
    readout = fit_readout(writes.sub_(mean).mul_(inverse_scale), codes, decoders * inverse_scale, active)
    return CheckpointDecoders(mean, inverse_scale, decoders, fit.mask(step), readout)
