"""The probe's domains: their names, and on which of them each feature fires."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from crosscoders import InputError
from tdyn.inputs.probe.records import PURPOSE
from tdyn.progress import note_left_out

_MOST_DOMAINS = 100
"""More names than this are titles or sources, and no sample would be expected to have them all."""
_SHARD = re.compile(
    r"(^|[-_. ])\d+[-_]of[-_]\d+.*"  # train-00000-of-00004
    r"|(^|[-_. ])0\d+([-_. ].*)?$"  # wiki_07
    r"|(^|[-_. ])(part|shard|chunk|split|batch)[-_. ]?\d+.*"
    r"|^(?=.*\d)[0-9a-f-]{16,}.*",  # a hash
    re.IGNORECASE,
)
_LAST_NUMBER = re.compile(r"[-_. ]*\d+$")


def table_domains(stems: Sequence[str]) -> list[str | None]:
    """Return the domain that each table's name gives, or None for all if the names differ only as shards' do."""
    names = [without_shard(stem) for stem in stems]
    numbered = Counter(_LAST_NUMBER.sub("", name) for name in set(names))
    # `c4` is a name, but `wiki1` beside `wiki2` is a shard.
    names = [base if numbered[base := _LAST_NUMBER.sub("", name)] > 1 else name for name in names]
    if not 1 < len(set(names) - {""}) <= _MOST_DOMAINS:
        return [None] * len(names)
    return [name or None for name in names]


def without_shard(stem: str) -> str:
    """Return a file's name without what numbers a shard or names a split: `wiki` for `wiki-train-00001-of-00004`."""
    return re.sub(rf"[-_. ]?{PURPOSE}\d*$", "", _SHARD.sub("", stem)).strip()


def spelling_key(domain: str) -> str:
    """Return what all spellings of a domain share, whatever their case, accents' encoding, width or invisible marks."""
    visible = "".join(character for character in domain if unicodedata.category(character) != "Cf")
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", visible).casefold())


def refuse_two_spellings(domains: Collection[str], origin: object) -> None:
    spellings: dict[str, str] = {}
    for domain in sorted(domains):
        if (first := spellings.setdefault(spelling_key(domain), domain)) != domain:
            # The two may look alike, so all but ASCII is escaped.
            raise InputError(f"{origin} has both the domains {first!a} and {domain!a}: spell them alike")


def note_lost_domains(before: set[str | None], after: set[str | None]) -> None:
    """Tell of the domains that a sample of the probe lacks."""
    if len(before) <= _MOST_DOMAINS:
        lost = sorted(domain for domain in before - after if domain)
        note_left_out(lost, "the probe", "are domains with too little of its text to be drawn")


def probe_domains(tokens: pd.DataFrame) -> list[str]:
    return sorted(tokens["domain"].dropna().unique()) if "domain" in tokens else []


def domain_shares(codes: csr_array, tokens: pd.DataFrame) -> pd.DataFrame:
    """Return each domain's share of each feature's firing rates, with a row per feature and a column per domain.

    With r[f, d] the fraction of domain d's tokens on which feature f fires, the share is r[f, d] / Σ_d r[f, d]. Rates
    are compared, not counts, so the probe's own mix does not matter. `codes` and `tokens` both have a row per token.
    """
    firing = (codes > 0).astype(np.float32)
    groups = tokens.groupby("domain", observed=True).indices if "domain" in tokens else {}
    rates = pd.DataFrame({domain: firing[rows].mean(axis=0) for domain, rows in groups.items()}, range(codes.shape[1]))
    return rates.div(rates.sum(axis=1).clip(lower=1e-30), axis=0).rename_axis("feature")


def domain_features(shares: pd.DataFrame) -> pd.DataFrame:
    """Return whether each domain has over half of each feature's firing rates, given `domain_shares`.

    Every feature has that on one of two domains, so with two it takes three quarters.
    """
    return shares > (0.75 if shares.shape[1] == 2 else 0.5)
