"""A sentence, and where the report shows its evidence."""

from dataclasses import dataclass, replace
from urllib.parse import urlencode


@dataclass(frozen=True)
class Finding:
    text: str
    link: str
    leading: bool = False
    """The report opens on the leading findings, and folds the others away."""

    @classmethod
    def shown_in(cls, section: str, text: str, **chosen: object) -> "Finding":
        """`chosen` sets the report's controls, such as `step`, `component` or `domain`."""
        return cls(text, f"#{section}?{urlencode(chosen)}".removesuffix("?"))

    def leads(self, leading: bool = True) -> "Finding":
        return replace(self, leading=leading)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (int(count) != 1)}"
