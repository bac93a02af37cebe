"""The first half of the fit stage: the code, learned from the series or taken from another run's fit."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from crosscoders import InputError
from crosscoders.data import EXCLUDED, ActivationStats
from crosscoders.dictionary import Latents
from tdyn.inputs.probe.conversion import Document
from tdyn.inputs.probe.tokenization import tokenize_whole
from tdyn.model.activations import ModelActivations
from tdyn.run_folder.pieces.code import StoredCode, save_code, save_encoder
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.store import Store
from tdyn.run_folder.token_latents import TokenLatents
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.fitting.learning import learn_series_code


def make_code(context: StageContext, series_stats: list[ActivationStats]) -> None:
    source, config, piece = context.source, context.config, fingerprints.code(context)
    if context.store.holds(piece):
        return
    with context.store.writing(piece) as folder:
        if config.features_of:
            code = _borrow_code(config.features_of, series_stats)
        else:
            code = learn_series_code(context, series_stats, config.seed, partial(save_encoder, folder))
        save_code(folder, source.table, code)


def _borrow_code(lender: Path, series_stats: list[ActivationStats]) -> Latents:
    """Take the other run's code, without the tokens that are attention sinks in this one."""
    code = StoredCode(Store(lender)).latents
    sinks = torch.stack([stats.sinks for stats in series_stats]).any(0)
    values = code.values.multiply((~sinks).numpy()[:, None]).tocsr()
    values.eliminate_zeros()
    return replace(code, values=values, folds=code.folds.masked_fill(sinks, EXCLUDED))


def encode_texts(texts: Sequence[str], source: ModelActivations, fit: StoredFit) -> TokenLatents:
    if not all(isinstance(text, str) for text in texts):
        raise InputError("give a string to encode, or a list of strings")
    encoder = fit.code.encoder(source.workspace)
    anchors = [fit.steps[index] for index in encoder.projection.anchors]
    if absent := [step for step in anchors if step not in source.steps]:
        raise InputError(f"the series lacks step {absent[0]}, one of the checkpoints that encoding runs")
    encoder = replace(encoder, projection=replace(encoder.projection, anchors=list(map(source.steps.index, anchors))))
    other = source.on_text(tokenize_whole([Document(text) for text in texts], source.tokenizer, source.context))
    values, folds = encoder(other, other.folds, source.workspace)
    return TokenLatents.of(other.table, Latents(values, folds))
