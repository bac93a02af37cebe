"""A sentence, the numbers that it rests on, and where the report shows them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import urlencode

import pandas as pd

from tdyn.results.derived.wording import counted

__all__ = ["Finding", "counted", "percent"]


@dataclass(frozen=True)
class Finding:
    text: str
    link: str
    leading: bool = False
    """The report opens on the leading findings, and folds the others away."""
    evidence: tuple[pd.DataFrame, ...] = field(default=(), compare=False, repr=False)
    """These tables have the sentence's numbers, unless what the link opens shows them already."""

    @classmethod
    def shown_in(cls, section: str, text: str, **chosen: object) -> "Finding":
        """`chosen` sets that section's controls, such as `task`, `mechanism` or `domain`."""
        return cls(text, f"#{section}?{urlencode(chosen)}".removesuffix("?"))

    @property
    def section(self) -> str:
        return self.link.removeprefix("#").partition("?")[0]

    def leads(self, leading: bool = True) -> "Finding":
        return replace(self, leading=leading)

    def resting_on(self, *tables: pd.DataFrame | Mapping[str, object]) -> "Finding":
        """A mapping is a table of one row. Empty tables are left out."""
        frames = [table if isinstance(table, pd.DataFrame) else pd.DataFrame([table]) for table in tables]
        return replace(self, evidence=tuple(frame for frame in frames if not frame.empty))


def percent(share: float) -> str:
    return f"{share:.2%}"
