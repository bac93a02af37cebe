"""Signs that a text and a tokenizer do not belong together, as far as they show without running a model."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import pandas as pd

from crosscoders import InputError
from crosscoders.tensors import spread_evenly
from tdyn.inputs.probe.encoding import special_ids
from tdyn.progress import logger

_MOST_UNKNOWN = 0.5
"""Beyond this share of unknown tokens, the model sees less of the text than it misses."""
_NOTABLE_UNKNOWN = 0.15
"""Corpora with a closed vocabulary, such as the Penn Treebank, have about 5% of unknown tokens by design."""
_ROWS_TRIED, _IDS_TRIED = 256, 128
"""This many ids from this many rows settle a share to about a percent, in a small part of a second."""
_EDGE = 2
"""A row may be cut in mid-word, so this many ids at each end need not come back from their text."""
_LEAST_RECURRING = 100
"""Fewer pairs of ids than this are too little evidence."""
_MOST_BROKEN = 0.07
"""Among the BPE tokenizers of GPT-2, Pythia and SmolLM2, one's ids gave 12 to 30% under another. Sampled text gave 2%,
and 6% from a model that was hardly trained."""
_LEAST_COMMONEST_SHARE = 0.01
"""In a language the commonest token has more than this share, and among ids drawn at random it has less."""


def unknown_id(tokenizer: Any) -> int | None:
    """Return the id of what the vocabulary lacks. A byte-level tokenizer lacks nothing, and gives its EOS that name."""
    token = tokenizer.unk_token_id
    if token is None and tokenizer.is_fast and (name := getattr(tokenizer.backend_tokenizer.model, "unk_token", None)):
        token = tokenizer.backend_tokenizer.token_to_id(name)
    return None if token in special_ids(tokenizer) else token


def check_unknown(tokens: pd.DataFrame, tokenizer: Any, what: str, *, refuse: bool = True) -> None:
    """Refuse text that is mostly unknown to the tokenizer, and tell of a notable share in it or in a domain.

    `tokens` has a row for each token of text, with its `token_id`, its `token` and perhaps its `domain`.
    """
    unknown = unknown_id(tokenizer)
    if unknown is None or not (tokens["token_id"] == unknown).any():
        return
    name = tokenizer.convert_ids_to_tokens(unknown)
    parts = {what: tokens}
    if "domain" in tokens:
        parts |= {f"the domain {domain!r} of {what}": rows for domain, rows in tokens.groupby("domain", observed=True)}
    shares = {part: _unknown_share(rows, unknown, name) for part, rows in parts.items()}
    notable = [f"{share:.0%} of {part}" for part, share in shares.items() if share > _NOTABLE_UNKNOWN]
    message = (
        f"The tokenizer gives its unknown token {name} for {', '.join(notable)}. "
        "Use text like the model's training data, or name the right tokenizer with `tokenizer:`"
    )
    if refuse and shares[what] > _MOST_UNKNOWN:
        raise InputError(message)
    if notable:
        logger.warning("%s", message)


def _unknown_share(tokens: pd.DataFrame, unknown: int, name: str) -> float:
    """Count by tokens or by characters, whichever gives more: one unknown token may stand for a whole sentence."""
    is_unknown = tokens["token_id"] == unknown
    lengths = tokens["token"].astype(str).str.replace(name, "?", regex=False).str.len()
    return max(is_unknown.mean(), lengths[is_unknown].sum() / max(lengths.sum(), 1))


def note_foreign_ids(rows: Sequence[tuple[int, ...]], tokenizer: Any, what: str) -> None:
    """Tell if the ids are not those that the tokenizer gives for their own text.

    Ids of another tokenizer spell a jumble of word pieces, which this one cuts up differently. Sampled text has odd
    cuts too, but seldom the same one twice, so only pairs of neighbours that recur in another row are counted. Training
    with BPE dropout gives the same sign, so nothing is refused. Ids drawn at random, as for induction, are let be.
    """
    if tokenizer.is_fast and tokenizer.backend_tokenizer.decoder is None:  # it cannot give back the text
        return
    tried = [list(rows[index][:_IDS_TRIED]) for index in spread_evenly(len(rows), _ROWS_TRIED)]
    counts = Counter(token for row in tried for token in row)
    if max(counts) >= len(tokenizer) or max(counts.values()) < _LEAST_COMMONEST_SHARE * counts.total():
        return
    texts = tokenizer.batch_decode(tried, clean_up_tokenization_spaces=False)
    broken = _broken_share(tried, tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"], tokenizer)
    if broken > _MOST_BROKEN:
        logger.warning(
            "The ids of %s seem to come from another tokenizer: the model's own gives other ids for %.0f%% of their "
            "text, which starts %r. If that is not your text, no result holds: give the probe as text",
            what,
            100 * broken,
            texts[0][:80],
        )


def _broken_share(rows: list[list[int]], again: list[list[int]], tokenizer: Any) -> float:
    """Return the share of the rows' recurring pairs of neighbours that are not in the same row of `again`.

    Spaces come and go beside special and unknown tokens, so pairs that touch one are left out.
    """
    marks = special_ids(tokenizer) | {tokenizer.unk_token_id}
    pairs = [{pair for pair in pairwise(row[_EDGE:-_EDGE]) if marks.isdisjoint(pair)} for row in rows]
    seen = Counter(pair for row in pairs for pair in row)
    recurring = {pair for pair, count in seen.items() if count > 1}
    if len(recurring) < _LEAST_RECURRING:
        return 0.0
    broken = Counter(pair for row, after in zip(pairs, again, strict=True) for pair in row - set(pairwise(after)))
    return sum(broken[pair] / seen[pair] for pair in recurring) / len(recurring)
