"""Comparing a checkpoint's own tokenizer with the one that made the probe's ids."""

from typing import Any

from jaxtyping import Int
from torch import Tensor

from crosscoders import InputError
from tdyn.digest import digest_files
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.model.loading.tokenizer import TOKENIZER_FILES, tokenizer_in
from tdyn.progress import logger

_SEQUENCES_TRIED = 256
"""The probe is shuffled, so this many sequences show a difference that touches one in fifty."""


def tokenizer_digest(checkpoint: Checkpoint) -> str:
    """Checkpoints with the same digest need only one comparison."""
    return digest_files([checkpoint.small_file(next(name for name in TOKENIZER_FILES if name in checkpoint.files))])


def compare_tokenizers(checkpoint: Checkpoint, ids: Int[Tensor, "sequence position"], in_use: Any) -> None:
    """Refuse a checkpoint to which the probe's ids mean other tokens, and say so if it would cut the text otherwise.

    Only the probe's ids are compared, because tuning often adds tokens or renames reserved ones.
    """
    try:
        own = tokenizer_in(checkpoint, checkpoint)
    except InputError:  # it is not the one in use
        return
    spellings = {token: text for text, token in own.get_vocab().items()}
    tokens = ids[ids >= 0].unique().tolist()
    for token, used in zip(tokens, in_use.convert_ids_to_tokens(tokens), strict=True):
        if spellings.get(token, used) != used:
            raise InputError(
                f"{checkpoint} has another vocabulary than the tokenizer {in_use.name_or_path}: "
                f"id {token} is {spellings[token]!r}, and not {used!r}"
            )
    if share := _share_cut_otherwise(ids[:_SEQUENCES_TRIED], own, in_use):
        logger.warning(
            "The tokenizer of %s gives other ids than that in %s for %.1f%% of the probe's sequences. All checkpoints "
            "must see the same ids, and get the latter's. `tokenizer:` chooses another.",
            checkpoint,
            in_use.name_or_path,
            100 * share,
        )


def _share_cut_otherwise(ids: Int[Tensor, "sequence position"], own: Any, in_use: Any) -> float:
    texts = [in_use.decode(row[row >= 0].tolist(), clean_up_tokenization_spaces=False) for row in ids]
    theirs, ours = (tokenizer(texts, verbose=False)["input_ids"] for tokenizer in (own, in_use))
    return sum(left != right for left, right in zip(theirs, ours, strict=True)) / len(texts)
