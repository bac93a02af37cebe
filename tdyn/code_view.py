"""A saved code beside its text."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, load_npz

from crosscoders import InputError
from crosscoders.folds import EXCLUDED, HELD_OUT
from tdyn.probe import context_length


class CodeView:
    """A saved code and the tokens that it describes."""

    def __init__(self, folder: Path) -> None:
        self.table = pd.read_parquet(folder / "tokens.parquet")
        """Every position of the probe, those left out too."""
        self.values: csr_array = csr_array(load_npz(folder / "codes.npz"))
        """Row for row with `table`."""
        self._kept = np.flatnonzero(self.table["fold"] != EXCLUDED)

    def same_as(self, other: "CodeView") -> bool:
        return self.values.shape == other.values.shape and not (self.values != other.values).nnz

    @cached_property
    def codes(self) -> csr_array:
        return self.values[self._kept]

    @cached_property
    def tokens(self) -> pd.DataFrame:
        kept = self.table.iloc[self._kept].reset_index(drop=True)
        return kept.assign(held_out=kept["fold"] == HELD_OUT).drop(columns="fold")

    @cached_property
    def _by_feature(self) -> Any:
        return self.codes.tocsc()

    def contexts(self, feature: int, count: int = 20, window: int = 12) -> pd.DataFrame:
        if not 0 <= feature < self.values.shape[1]:
            raise InputError(f"there is no feature {feature}: they are 0 to {self.values.shape[1] - 1}")
        column = self._by_feature[:, [feature]]
        strongest = np.argsort(-column.data, kind="stable")[:count]
        rows = column.indices[strongest]
        found = self.tokens.iloc[rows].assign(activation=column.data[strongest])
        if "token" not in found:
            return found

        def text(start: int, stop: int) -> str:
            return "".join(self.table["token"].iloc[start:stop])

        context = context_length(self.table)
        places = list(zip(self._kept[rows], found["position"], strict=True))
        return found.assign(
            before=[text(row - min(window, position), row) for row, position in places],
            after=[text(row + 1, row + min(window + 1, context - position)) for row, position in places],
        )
