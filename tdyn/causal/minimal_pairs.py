"""Minimal pairs: BLiMP's sentences, or clean and corrupt prompts with answers."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from crosscoders import InputError
from tdyn.causal.metrics import Examples, LogProbabilities
from tdyn.inputs.probe.records import read_records
from tdyn.inputs.probe.tokenization import PADDING, is_usable

_SENTENCES = ("sentence_good", "sentence_bad")
_PROMPTS = ("clean", "answer", "wrong_answer")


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


def read_pairs(path: Path, tokenizer: Any, limit: int | None) -> list[Pair]:
    """Read and tokenize a file of pairs. A text of more than `limit` tokens is refused.

    Each text follows the tokenizer's BOS, or else its EOS, so that its first token is scored too.
    """
    start = [token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None][:1]
    pairs = []
    for place, fields in read_records(path, "the task"):
        encoded = tokenizer(_texts(fields, place), add_special_tokens=False, verbose=False)["input_ids"]
        good, bad, *corrupt = (start + ids for ids in encoded)
        if good == bad:
            raise InputError(f"{place}: its two texts have the same tokens")
        if good[0] != bad[0]:
            raise InputError(f"{place}: the texts differ in their first token, and the tokenizer has no BOS or EOS")
        if limit and max(len(good), len(bad)) > limit:
            raise InputError(f"{place} has {max(len(good), len(bad))} tokens, but the model takes at most {limit}")
        pairs.append(Pair(place, good, bad, (corrupt[0], corrupt[1]) if corrupt else None))
    return pairs


def _texts(fields: dict[str, Any], place: str) -> list[str]:
    """Give the good text and the bad one, and then the same with the corrupt prompt if there is one."""

    def given(keys: tuple[str, ...]) -> bool:
        return all(isinstance(fields.get(key), str) and fields[key].strip() for key in keys)

    if given(_SENTENCES):
        return [fields[key] for key in _SENTENCES]
    if not given(_PROMPTS) or ("corrupt" in fields and not given(("corrupt",))):
        raise InputError(
            f"{place} must have the strings sentence_good and sentence_bad, or else clean, answer, wrong_answer and "
            f"optionally corrupt; it has {', '.join(fields) or 'no keys'}"
        )
    prompts = [fields[key] for key in ("clean", "corrupt") if key in fields]
    joined = [(prompt, fields[key]) for prompt in prompts for key in _PROMPTS[1:]]
    for prompt, answer in joined:
        if re.fullmatch("[A-Za-z,.;:?!][A-Za-z]", prompt[-1] + answer[0]):
            raise InputError(f"{place}: {answer!r} would join {prompt[-12:]!r} with no space: write {' ' + answer!r}")
    return [prompt + answer for prompt, answer in joined]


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
