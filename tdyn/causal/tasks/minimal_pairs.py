"""Minimal pairs: BLiMP's sentences, or clean and corrupt prompts with answers."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from crosscoders import InputError
from tdyn.causal.tasks.metrics import Examples, LogProbabilities
from tdyn.inputs.probe.encoding import PADDING, encode, is_usable, leading_ids, special_ids
from tdyn.inputs.probe.mismatch import check_unknown, unknown_id
from tdyn.inputs.probe.records import read_records
from tdyn.progress import logger

_SENTENCES = ("sentence_good", "sentence_bad")
_PROMPTS = ("clean", "answer", "wrong_answer")
_UNSPACED_SCRIPTS = (
    *("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "FULLWIDTH", "HALFWIDTH", "HANGUL"),
    *("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"),
)
"""In these scripts, as Unicode names their letters, words or their particles follow one another with no space."""
_AS_WRITTEN = "To score it as it is, give the task as {path: FILE, as_written: true}"


@dataclass(frozen=True)
class Pair:
    """The token ids of a good text and a bad one."""

    place: str
    """It names the file and the line, for messages."""
    good: list[int]
    bad: list[int]
    corrupt: tuple[list[int], list[int]] | None
    """These are the two again, with the corrupt prompt in place of the clean one."""

    @property
    def aligned(self) -> bool:
        """Say whether there are corrupt texts that match the clean ones position for position."""
        return self.corrupt is not None and list(map(len, self.corrupt)) == [len(self.good), len(self.bad)]


class _Term(NamedTuple):
    """One token's log probability in a margin. Its side is 0 in the good text and 1 in the bad."""

    row: int
    position: int
    side: int
    token: int


def read_pairs(path: Path, tokenizer: Any, limit: int | None, *, as_written: bool = False) -> list[Pair]:
    """Read and tokenize a file of pairs. A text of more than `limit` tokens is refused.

    A prompt and its answer are tokenized as one text. Unless `as_written`, a doubtful join of the two is refused.
    """
    leading = leading_ids(tokenizer)
    special = special_ids(tokenizer)
    stand_in = [token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None][:1]
    pairs = []
    tokens: list[tuple[int, str]] = []
    for place, fields in read_records(path, "the task"):
        parts = _parts(fields, place)
        if not as_written and fields.get("as_written") is not True:
            for prompt, answer in parts:
                _check_join(prompt, answer, tokenizer, place)
        encoded = list(encode([prompt + answer for prompt, answer in parts], tokenizer, leading))
        tokens += zip(*encoded[0], strict=True)
        # The first word is scored too, so something must come before it. A rendered chat has its own opening.
        texts = [(leading or ([] if special.intersection(ids[:1]) else stand_in)) + ids for ids, _ in encoded]
        pairs.append(_checked_pair(place, texts, limit))
    check_unknown(pd.DataFrame(tokens, columns=["token_id", "token"]), tokenizer, f"the task {path}")
    _note_unknown_differences(pairs, tokenizer)
    return pairs


def _checked_pair(place: str, texts: list[list[int]], limit: int | None) -> Pair:
    good, bad, *corrupt = texts
    if good == bad:
        raise InputError(f"{place}: its two texts have the same tokens")
    if good[:1] != bad[:1]:
        raise InputError(f"{place}: the texts differ in their first token, and no BOS or EOS comes before it")
    if limit and max(len(good), len(bad)) > limit:
        raise InputError(f"{place} has {max(len(good), len(bad))} tokens, but the model takes at most {limit}")
    return Pair(place, good, bad, (corrupt[0], corrupt[1]) if corrupt else None)


def _note_unknown_differences(pairs: list[Pair], tokenizer: Any) -> None:
    unknown = unknown_id(tokenizer)
    if unknown is None:
        return
    if places := [pair.place for pair in pairs if pair.good.count(unknown) != pair.bad.count(unknown)]:
        logger.warning(
            "%d pairs differ in a word that the tokenizer lacks, so the unknown token is scored. The first is %s",
            len(places),
            places[0],
        )


def _parts(fields: dict[str, Any], place: str) -> list[tuple[str, str]]:
    """Give the prompt and answer of the good text and the bad one, and then the same with any corrupt prompt."""

    def given(keys: tuple[str, ...]) -> bool:
        return all(isinstance(fields.get(key), str) and fields[key].strip() for key in keys)

    if given(_SENTENCES):
        return [("", fields[key]) for key in _SENTENCES]
    if not given(_PROMPTS) or ("corrupt" in fields and not given(("corrupt",))):
        raise InputError(
            f"{place} must have the strings sentence_good and sentence_bad, or else clean, answer, wrong_answer and "
            f"optionally corrupt; it has {', '.join(fields) or 'no keys'}"
        )
    prompts = [fields[key] for key in ("clean", "corrupt") if key in fields]
    return [(prompt, fields[key]) for prompt in prompts for key in _PROMPTS[1:]]


def _check_join(prompt: str, answer: str, tokenizer: Any, place: str) -> None:
    """Refuse a join that looks like a forgotten space, or a doubled one that the tokenizer would keep."""
    if not prompt:
        return
    joining = f"{place}: {answer!r} would join {prompt[-12:]!r}"
    in_word = _is_spaced_letter(prompt[-1])
    if (_is_spaced_letter(answer[0]) and (in_word or prompt[-1] in ",.;:?!")) or (in_word and answer[0].isdigit()):
        raise InputError(f"{joining} with no space: write {' ' + answer!r}. {_AS_WRITTEN}")
    if re.fullmatch(r"\S  \S", prompt[-2:] + answer[:2]) and prompt.endswith(" "):
        double, single = encode([prompt + answer, prompt + answer[1:]], tokenizer, leading=[])
        if double.ids != single.ids:
            raise InputError(f"{joining} with two spaces: take the one off the prompt. {_AS_WRITTEN}")


def _is_spaced_letter(character: str) -> bool:
    """Say whether this is a letter or an accent, in a script that puts spaces between words."""
    return unicodedata.category(character)[0] in "LM" and not unicodedata.name(character, "").startswith(
        _UNSPACED_SCRIPTS
    )


def pair_examples(pairs: list[Pair], tokenizer: Any) -> Examples:
    """Make an example of each pair, whose loss is minus the margin, log p(good) − log p(bad).

    The opening that the two texts share cancels, and is not scored.
    """
    rows: list[tuple[int, int]] = []
    terms: list[_Term] = []
    for owner, pair in enumerate(pairs):
        first = _first_difference(pair)
        for side, text in enumerate((pair.good, pair.bad)):
            # Texts that differ only in their last token need one row between them.
            if side == 0 or pair.good[:-1] != pair.bad[:-1]:
                rows.append((owner, side))
            terms += [_Term(len(rows) - 1, index - 1, side, text[index]) for index in range(first, len(text))]

    ids = _model_inputs([(pairs[owner].good, pairs[owner].bad)[side] for owner, side in rows])
    term_rows, positions, sides, tokens = torch.tensor(terms).T
    targets = torch.zeros(*ids.shape, 2, dtype=torch.long)
    targets[term_rows, positions, sides] = tokens
    weights = torch.zeros(targets.shape)
    weights[term_rows, positions, sides] = 1 - 2 * sides.float()
    corrupt = [pair.corrupt for pair in pairs if pair.corrupt and pair.aligned]
    all_aligned = len(corrupt) == len(pairs)
    return Examples(
        ids=ids,
        editable=torch.from_numpy(is_usable(ids.numpy(), tokenizer)),
        owners=torch.tensor([owner for owner, _ in rows]),
        sizes=np.ones(len(pairs)),
        metric=LogProbabilities(targets, weights),
        counterfactual=_model_inputs([corrupt[owner][side] for owner, side in rows]) if all_aligned else None,
    )


def _first_difference(pair: Pair) -> int:
    differing = (index for index, (good, bad) in enumerate(zip(pair.good, pair.bad, strict=False)) if good != bad)
    return next(differing, min(len(pair.good), len(pair.bad)))


def _model_inputs(texts: list[list[int]]) -> Int[Tensor, "row position"]:
    """Pad the texts to one length, each without its last token, which is only predicted."""
    length = max(map(len, texts))
    return torch.tensor([text[:-1] + [PADDING] * (length - len(text)) for text in texts])
