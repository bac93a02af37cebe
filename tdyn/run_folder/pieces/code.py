"""The sparse code on disk: the fit's, with its encoder, and the copy that each forecast keeps of its own."""

from dataclasses import astuple, replace
from functools import cached_property
from pathlib import Path

import pandas as pd
from scipy.sparse import csr_array, load_npz, save_npz

from crosscoders import Workspace
from crosscoders.dictionary import Latents, SharedEncoder, Unidentified
from tdyn.files import read_json, write_json
from tdyn.run_folder import names
from tdyn.run_folder.store import Store
from tdyn.run_folder.token_latents import TokenLatents

_TOKENS, _VALUES = "tokens.parquet", "codes.npz"
_ENCODER, _TRAINING, _MERGED = "encoder.safetensors", "training.parquet", "merged.json"


def save_latents(folder: Path, code: TokenLatents) -> None:
    code.table.to_parquet(folder / _TOKENS)
    save_npz(folder / _VALUES, code.values, compressed=False)


def load_latents(folder: Path) -> TokenLatents:
    return TokenLatents(pd.read_parquet(folder / _TOKENS), csr_array(load_npz(folder / _VALUES)))


def save_code(folder: Path, tokens: pd.DataFrame, code: Latents) -> None:
    save_latents(folder, TokenLatents.of(tokens, code))
    write_json(folder / _MERGED, [astuple(group) for group in code.merged])


def save_encoder(folder: Path, encoder: SharedEncoder, curve: list[dict[str, float]]) -> None:
    encoder.save(folder / _ENCODER)
    pd.DataFrame(curve).to_parquet(folder / _TRAINING)


class StoredCode:
    """The code of the whole series. One that was taken from another run has no encoder and no training curve."""

    def __init__(self, store: Store) -> None:
        self._folder = store.folder / names.CODE

    @cached_property
    def token_latents(self) -> TokenLatents:
        return load_latents(self._folder)

    @property
    def latents(self) -> Latents:
        merged = (Unidentified(kind, tuple(features)) for kind, features in read_json(self._folder / _MERGED))
        return replace(self.token_latents.latents, merged=tuple(merged))

    @property
    def training(self) -> pd.DataFrame:
        path = self._folder / _TRAINING
        return pd.read_parquet(path) if path.is_file() else pd.DataFrame(columns=["step", "sketch_fvu"])

    def encoder(self, workspace: Workspace) -> SharedEncoder:
        return SharedEncoder.load(self._folder / _ENCODER, workspace)
