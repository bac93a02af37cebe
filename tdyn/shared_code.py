"""The run folder's code: learned from the series, or taken from another run's fit, and applied to new text."""

from collections.abc import Sequence
from dataclasses import asdict, astuple, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from scipy.sparse import save_npz

from crosscoders import InputError, Settings
from crosscoders.fitting import Code, learn_code
from crosscoders.folds import EXCLUDED
from crosscoders.identifiability import Unidentified
from crosscoders.shared_encoder import SharedEncoder
from crosscoders.survey import Survey
from tdyn.code_view import CodeView
from tdyn.digest import digest
from tdyn.documents import Document
from tdyn.probe import tokenize_whole
from tdyn.results import Run
from tdyn.sources import Activations, ModelActivations
from tdyn.store import Store, read_json, write_json


def learn_shared_code(
    source: Activations, settings: Settings, seed: int, surveys: list[Survey], clock: torch.Tensor, store: Store
) -> None:
    """The code is a piece of its own: it takes the longest, and needs neither the threshold nor the prior."""
    learning = [asdict(settings) | {"threshold": None}, seed, source.steps, clock.tolist()]
    inputs = source.inputs(range(len(surveys))) | {"learning": digest(learning)}
    if not store.reuse("code", inputs):
        with store.writing("code", inputs) as folder:
            keep = partial(_save_encoder, folder)
            code = learn_code(source, surveys, source.folds, clock, settings, seed, source.workspace, keep)
            save_code(folder, source, code)
            write_json(folder / "merged.json", [astuple(each) for each in code.merged])


def _save_encoder(folder: Path, encoder: SharedEncoder, curve: list[dict[str, float]]) -> None:
    encoder.save(folder / "encoder.safetensors")
    pd.DataFrame(curve).to_parquet(folder / "training.parquet")


def lent_settings(lender: Path, source: Activations) -> dict[str, Any]:
    """Those of the run whose features are taken, once it is seen to have had the same tokens."""
    run = Run(lender)
    if not run.has("fit"):
        raise InputError(f"features_of names {lender}, which has no finished fit")
    columns = [name for name in ("sequence", "position", "document", "token_id", "token") if name in source.table]
    theirs = run.code.table.reindex(columns=columns)
    if len(theirs) != len(source.table) or (theirs.to_numpy() != source.table[columns].to_numpy()).any():
        raise InputError(f"to take the features of {lender}, give this run the same probe, tokenizer and seed")
    return run.about["settings"]


def borrow_shared_code(lender: Path, source: Activations, surveys: list[Survey], store: Store) -> None:
    origin = Store(lender).identity("code") | Store(lender).identity("fit")
    inputs = source.inputs(range(len(surveys))) | {"learning": digest([origin["code"] or origin["fit"], source.steps])}
    if not store.reuse("code", inputs):
        with store.writing("code", inputs) as folder:
            run = Run(lender)
            code, sinks = load_code(run.code), torch.stack([each.sinks for each in surveys]).any(0)
            values = code.values.multiply((~sinks).numpy()[:, None]).tocsr()
            values.eliminate_zeros()
            save_code(folder, source, Code(values, code.folds.masked_fill(sinks, EXCLUDED)))
            write_json(folder / "merged.json", run.unidentified.query("kind == 'merged'").to_numpy().tolist())


def load_shared_code(store: Store) -> Code:
    merged = (Unidentified(kind, tuple(features)) for kind, features in read_json(store.folder / "code/merged.json"))
    return replace(load_code(CodeView.saved_in(store.folder / "code")), merged=tuple(merged))


def save_code(folder: Path, source: Activations, code: Code) -> None:
    source.table.assign(fold=code.folds.numpy()).to_parquet(folder / "tokens.parquet")
    save_npz(folder / "codes.npz", code.values, compressed=False)


def load_code(saved: CodeView) -> Code:
    return Code(saved.values, torch.tensor(saved.table["fold"].to_numpy()))


def encode_texts(texts: Sequence[str], source: ModelActivations, store: Store) -> CodeView:
    if not all(isinstance(text, str) for text in texts):
        raise InputError("give a string to encode, or a list of strings")
    other = source.on_text(tokenize_whole([Document(text) for text in texts], source.tokenizer, source.context))
    encoder = SharedEncoder.load(store.folder / "code" / "encoder.safetensors", source.workspace)
    values, folds = encoder(other, other.folds, source.workspace)
    return CodeView(other.table.assign(fold=folds.numpy()), values)
