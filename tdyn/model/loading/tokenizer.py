"""Finding a series' tokenizer, and loading it so that its ids do not depend on where its files lie."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from crosscoders import InputError
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.model.loading.configs import load_model_config
from tdyn.model.loading.faults import reading

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TRIAL_TEXTS = (
    "The cat's  owner DOESN'T pay $1234567.89, (really)...\n\n\tif x_1 == camelCase:\r\n    return  ",
    " caf\u00e9 cafe\u0301 \ufb01n \u00dcber",
    "\u00a0\u4e2d\u6587 \u043c\u0438\u0440 \u0939\u093f\u0902\u0926\u0940 \U0001f600",
)
"""These hold what tokenizers treat differently: spaces, case, digits, punctuation, accents and other scripts."""
_TRIAL_TOKENS = 2000
"""A text of this many of the vocabulary's own tokens shows a rule that would split any common kind of them."""


def has_tokenizer(place: Checkpoint) -> bool:
    """This must be asked first: given a folder without a tokenizer, transformers would invent one in silence."""
    return any(name in place.files for name in TOKENIZER_FILES)


def tokenizer_in(place: Checkpoint, model: Checkpoint) -> Any:
    """Load the tokenizer in `place` as it was saved. `model` is the checkpoint that it serves.

    transformers picks a class by the config.json beside the files, and a class puts its own rules for splitting text
    in place of those in tokenizer.json. So the model's config stands in where nothing else names a class, and the
    class is kept only if it gives the ids that tokenizer.json gives.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    revision = place.snapshot.commit if place.on_hub else None
    place.fetch_tokenizer()
    where: dict[str, Any] = {"revision": revision, "local_files_only": not place.trusted}
    with reading(f"the tokenizer in {place.location}"):
        config = None if _says_its_class(place) else load_model_config(model)
        chosen = AutoTokenizer.from_pretrained(place.location, config=config, trust_remote_code=place.trusted, **where)
        if "tokenizer.json" not in place.files or not _has_rules_of_its_own(chosen):
            return chosen
        saved = PreTrainedTokenizerFast.from_pretrained(place.location, **where)
        if _give_same_ids(chosen, saved):
            return chosen
        _borrow_roles(saved, chosen)
        return saved


def _says_its_class(place: Checkpoint) -> bool:
    name = "tokenizer_config.json"
    settings = json.loads(place.small_file(name).read_bytes()) if name in place.files else {}
    return "config.json" in place.files or bool(settings.get("tokenizer_class"))


def _has_rules_of_its_own(tokenizer: Any) -> bool:
    """Say whether its class is that of one architecture. A checkpoint's own code is taken at its word."""
    return type(tokenizer).__module__.startswith("transformers.models.")


def _give_same_ids(chosen: Any, saved: Any) -> bool:
    own_words = saved.decode(list(range(0, len(saved), max(len(saved) // _TRIAL_TOKENS, 1))), skip_special_tokens=True)
    texts = [*_TRIAL_TEXTS, own_words]
    try:
        return bool(chosen(texts, verbose=False)["input_ids"] == saved(texts, verbose=False)["input_ids"])
    except Exception:  # a tokenizer with no unknown token raises a bare Exception on a word that it lacks
        return False


def _borrow_roles(saved: Any, chosen: Any) -> None:
    """Where the files do not say which token is the BOS, the EOS and so on, the class's choice holds if it exists."""
    known = saved.get_vocab()
    for role, token in chosen.special_tokens_map.items():
        if isinstance(token, str) and token in known and role not in saved.special_tokens_map:
            setattr(saved, role, token)


def load_tokenizer(first: Checkpoint, named: str | None, later: Sequence[Checkpoint] = ()) -> Any:
    """Load the named tokenizer or, by default, the one in or near the first checkpoint.

    The `later` checkpoints are opened only if there is none, and the earliest that has one supplies it.
    """
    tried = []
    for place in [replace(first, location=named, revision=None)] if named else _usual_places(first):
        if has_tokenizer(place):
            return tokenizer_in(place, first)
        tried.append(place.location)
    for checkpoint in () if named else later:
        if has_tokenizer(checkpoint):
            return tokenizer_in(checkpoint, checkpoint)
    raise InputError(f"there is no tokenizer in {' or '.join(dict.fromkeys(tried))}: name one with `tokenizer:`")


def _usual_places(first: Checkpoint) -> Iterator[Checkpoint]:
    yield first
    if first.on_hub:
        yield replace(first, revision=None)
        yield replace(first, location=first.location.removesuffix("-intermediate"), revision=None)  # as for BLOOM
    else:
        yield replace(first, location=str(Path(first.location).parent))
    if first.base:
        yield from _usual_places(first.base)
