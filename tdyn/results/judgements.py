"""Verdicts, kinds of event, and scores: what a rule makes of measurements.

Each is stored when the command that measured it ends, so a later version with other rules shows it as it was.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from tdyn.digest import digest
from tdyn.run_folder import names
from tdyn.run_folder.pieces.tables import load_table
from tdyn.run_folder.store import Piece, Store


@dataclass(frozen=True)
class Judgement:
    store: Store
    piece: Piece
    judge: Callable[[], Mapping[str, pd.DataFrame]]

    @classmethod
    def of(cls, store: Store, name: str, basis: object, judge: Callable[[], Mapping[str, pd.DataFrame]]) -> "Judgement":
        """`basis` is JSON that changes whenever the measurements do, such as their records."""
        return cls(store, Piece(f"{names.JUDGED}/{name}", {"measurements": digest(basis)}), judge)

    @cached_property
    def tables(self) -> Mapping[str, pd.DataFrame]:
        """These are judged now, by this version's rules."""
        return self.judge()

    def __getitem__(self, name: str) -> pd.DataFrame:
        """Give the stored table, or judge now if there is none."""
        return (
            load_table(self.store.folder / self.piece.name, name) if self.store.holds(self.piece) else self.tables[name]
        )
