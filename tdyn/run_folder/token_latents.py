"""A code beside its text."""

from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from crosscoders import InputError
from crosscoders.data import EXCLUDED, HELD_OUT
from crosscoders.dictionary import Latents
from tdyn.inputs.probe.domains import domain_shares
from tdyn.inputs.probe.tokenization import context_length

_USUAL_TOKENS = 6
"""As many as fit on a line of the report's list of features."""
_FIRINGS_COUNTED = 200
"""Only the strongest count, because weak firings say little of what a feature is about."""


class TokenLatents:
    """A code and the tokens that it describes."""

    def __init__(self, table: pd.DataFrame, values: csr_array) -> None:
        self.table = table
        """It has a row for every position of the probe, those left out too."""
        self.values = values
        """The [token, feature] code, row for row with `table`."""
        self._kept = np.flatnonzero(self.table["fold"] != EXCLUDED)

    @classmethod
    def of(cls, tokens: pd.DataFrame, code: Latents) -> "TokenLatents":
        """The table takes the code's folds, which also leave out the attention sinks."""
        return cls(tokens.assign(fold=code.folds.numpy()), code.values)

    @property
    def latents(self) -> Latents:
        return Latents(self.values, torch.tensor(self.table["fold"].to_numpy()))

    def same_as(self, other: "TokenLatents") -> bool:
        return self.values.shape == other.values.shape and not (self.values != other.values).nnz

    @cached_property
    def codes(self) -> csr_array:
        """The code of the usable tokens, row for row with `tokens`."""
        return self.values[self._kept]

    @cached_property
    def tokens(self) -> pd.DataFrame:
        kept = self.table.iloc[self._kept].reset_index(drop=True)
        return kept.assign(held_out=kept["fold"] == HELD_OUT).drop(columns="fold")

    @cached_property
    def domain_shares(self) -> pd.DataFrame:
        """[feature, domain]: each domain's share of the feature's firing rates."""
        return domain_shares(self.codes, self.tokens)

    @cached_property
    def text(self) -> np.ndarray | None:
        """Each token's text, row for row with `table`, if it is known."""
        return self.table["token"].to_numpy(object) if "token" in self.table else None

    @cached_property
    def _by_feature(self) -> Any:
        return self.values.tocsc()

    def check_feature(self, feature: int) -> None:
        if not 0 <= feature < self.values.shape[1]:
            raise InputError(f"there is no feature {feature}: they are 0 to {self.values.shape[1] - 1}")

    def _firings(self, feature: int) -> tuple[Int[np.ndarray, " firing"], Float[np.ndarray, " firing"]]:
        self.check_feature(feature)
        column = slice(*self._by_feature.indptr[feature : feature + 2])
        return self._by_feature.indices[column], self._by_feature.data[column]

    def strongest(self, feature: int, count: int) -> tuple[Int[np.ndarray, " firing"], Float[np.ndarray, " firing"]]:
        """Find its strongest tokens' rows in `table`, and its values there."""
        rows, values = self._firings(feature)
        least = np.partition(values, -count)[-count] if 0 < count < len(values) else -np.inf
        leading = np.flatnonzero(values >= least)
        order = leading[np.argsort(-values[leading], kind="stable")[:count]]
        return rows[order], values[order]

    def usual_tokens(self, feature: int) -> list[str]:
        """List the commonest tokens among its strongest firings."""
        if self.text is None:
            return []
        rows, _ = self.strongest(feature, _FIRINGS_COUNTED)
        return [token for token, _ in Counter(self.text[rows]).most_common(_USUAL_TOKENS)]

    def values_at(self, rows: Int[np.ndarray, "*shape"], feature: int) -> Float[np.ndarray, "*shape"]:
        """Look up a feature at these rows of `table`. It must fire somewhere."""
        fired, values = self._firings(feature)
        places = np.searchsorted(fired, rows.astype(fired.dtype)).clip(max=len(fired) - 1)
        return values[places] * (fired[places] == rows)

    def contexts(self, feature: int, count: int = 20, window: int = 12) -> pd.DataFrame:
        """Tabulate the feature's `count` strongest tokens, with up to `window` tokens before and after each."""
        rows, values = self.strongest(feature, count)
        peaks = self.tokens.iloc[np.searchsorted(self._kept, rows)].assign(activation=values)
        if "token" not in peaks:
            return peaks

        def text(start: int, stop: int) -> str:
            return "".join(self.table["token"].iloc[start:stop])

        context = context_length(self.table)
        places = list(zip(rows, peaks["position"], strict=True))
        return peaks.assign(
            before=[text(row - min(window, position), row) for row, position in places],
            after=[text(row + 1, row + min(window + 1, context - position)) for row, position in places],
        )
