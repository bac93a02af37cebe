"""From text to the ids that the tokenizer gives it. Probes, encoded text and minimal pairs all come through here."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Integer

from crosscoders import InputError

PADDING = -1

Content = str | tuple[int, ...]
"""A document holds either text or token ids."""


class Encoded(NamedTuple):
    ids: list[int]
    pieces: list[str]
    """Each id stands for one of these pieces of text."""


@lru_cache(maxsize=1)  # it is asked for each row of ids
def leading_ids(tokenizer: Any) -> list[int]:
    """Return the ids that the tokenizer puts before every text. There may be several, and none need be its BOS."""
    around_nothing = tokenizer("")["input_ids"]
    if not around_nothing:
        return []
    # An ordinary word shows where the leading ids end and the trailing ones start.
    special = special_ids(tokenizer) | {tokenizer.unk_token_id}
    words = (tokenizer.decode([token]) for token in range(len(tokenizer)) if token not in special)
    around_word = tokenizer(next((word for word in words if word.strip().isalnum()), "a"))["input_ids"]
    return [
        token for token, _ in takewhile(lambda ids: ids[0] == ids[1], zip(around_nothing, around_word, strict=False))
    ]


def special_ids(tokenizer: Any) -> set[int]:
    """Return the ids that stand for no text. The unknown token does, unless it doubles as the BOS or the EOS."""
    marked = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    special = marked.union(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    return (special | {tokenizer.bos_token_id, tokenizer.eos_token_id}) - {None}


def is_usable(ids: Integer[np.ndarray, "sequence position"], tokenizer: Any) -> Bool[np.ndarray, "sequence position"]:
    """Mark all but position 0, the tokenizer's leading ids, padding and special tokens."""
    usable = ~np.isin(ids, [PADDING, *special_ids(tokenizer)])
    usable[:, : max(len(leading_ids(tokenizer)), 1)] = False
    return usable


def encode(contents: Sequence[Content], tokenizer: Any, leading: list[int]) -> Iterator[Encoded]:
    """Yield the tokens of each content, which are to follow the ids `leading`.

    A rendered chat or a row of ids may start with those already, and then loses them, so that they are not doubled.
    """
    texts = [content if isinstance(content, str) else "" for content in contents]
    encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=tokenizer.is_fast, verbose=False)
    spelled = cache(partial(spell, tokenizer))
    for index, content in enumerate(contents):
        ids = encoded["input_ids"][index] if isinstance(content, str) else list(content)
        if isinstance(content, str) and tokenizer.is_fast:
            ends = [end for _, end in encoded["offset_mapping"][index]]
            pieces = [content[start:end] for start, end in pairwise([0, *ends])]
        else:
            pieces = [spelled(token) for token in ids]
        doubled = len(list(takewhile(leading.__contains__, ids)))
        yield Encoded(ids[doubled:], pieces[doubled:])


def spell(tokenizer: Any, token: int) -> str:
    """Return a token's text as it reads in the middle of a sequence. Some tokenizers drop a lone token's space."""
    if token >= len(tokenizer):
        raise InputError(
            f"the probe has the token id {token}, but the tokenizer has only {len(tokenizer)} tokens: "
            "if another tokenizer made the ids, give the probe as text"
        )
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    return decode([token, token]).removeprefix(decode([token]))
