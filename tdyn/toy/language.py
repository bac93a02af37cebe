"""A language of four skills. Every word is a token, and a document practises one skill."""

from collections.abc import Callable
from itertools import product

import numpy as np

END, UNKNOWN = "<|endoftext|>", "<|unknown|>"
_NOUNS = ["cat", "dog", "bird", "fox", "king", "pilot", "baker", "poet"]
_VERBS = ["run", "sing", "sleep", "jump", "wait", "laugh"]
_NAMES = [first + second for first, second in product(["Ba", "Ki", "Lo", "Mu", "Ne", "Ta"], ["ra", "mi", "do", "su"])]
_FACTS = {
    "visits": ["Rome", "Oslo", "Lima", "Cairo", "Delhi", "Quito"],
    "likes": ["tea", "rice", "figs", "jam", "soup", "nuts"],
}
_SYLLABLES = [consonant + vowel for consonant, vowel in product("bdgkmnpz", "aeiu")]
VOCABULARY = [
    *(END, UNKNOWN, ".", "the", "near", "+", "=", ";", *map(str, range(10))),
    *(word + ending for word in _NOUNS + _VERBS for ending in ("", "s")),
    *(*_NAMES, *_FACTS, *(value for values in _FACTS.values() for value in values), *_SYLLABLES),
]
_ID = {word: index for index, word in enumerate(VOCABULARY)}
_ANSWERS = np.random.default_rng(0).integers(6, size=(len(_FACTS), len(_NAMES)))


def _ids(words: list[str]) -> np.ndarray:
    return np.array([_ID[word] for word in words])


def _sentences(rng: np.random.Generator, length: int, *slots: np.ndarray | int) -> np.ndarray:
    """Join [document, sentence] slots into documents that start anywhere in their first sentence."""
    text = np.stack(np.broadcast_arrays(*slots), axis=-1)
    starts = rng.integers(len(slots), size=(len(text), 1))
    return np.take_along_axis(text.reshape(len(text), -1), starts + np.arange(length), axis=1)


def _grammar(rng: np.random.Generator, count: int, length: int) -> np.ndarray:
    """the cats near the dog run . The verb agrees with the first noun, not the nearest."""
    nouns, verbs = (np.stack([_ids(words), _ids([w + "s" for w in words])]) for words in (_NOUNS, _VERBS))
    plural, other_plural = rng.integers(2, size=(2, count, length))
    hooked, other = rng.integers(len(_NOUNS), size=(2, count, length))
    verb = verbs[1 - plural, rng.integers(len(_VERBS), size=(count, length))]
    the, near, stop = _ids(["the", "near", "."])
    return _sentences(rng, length, the, nouns[plural, hooked], near, the, nouns[other_plural, other], verb, stop)


def _facts(rng: np.random.Generator, count: int, length: int) -> np.ndarray:
    """Kimi likes figs . The answer is fixed by the name and the relation."""
    name, relation = (rng.integers(len(choices), size=(count, length)) for choices in (_NAMES, _FACTS))
    answer = np.stack([_ids(values) for values in _FACTS.values()])[relation, _ANSWERS[relation, name]]
    return _sentences(rng, length, _ids(_NAMES)[name], _ids(list(_FACTS))[relation], answer, _ID["."])


def _sums(rng: np.random.Generator, count: int, length: int) -> np.ndarray:
    """7 + 5 = 2 ; Sums are modulo ten."""
    digits = _ids(list("0123456789"))
    first, second = rng.integers(10, size=(2, count, length))
    plus, equals, stop = _ids(["+", "=", ";"])
    return _sentences(rng, length, digits[first], plus, digits[second], equals, digits[(first + second) % 10], stop)


def _copy(rng: np.random.Generator, count: int, length: int) -> np.ndarray:
    """ga zu mi ke ga zu mi ke … The loop's length varies, so position does not say what to copy."""
    loops = rng.permuted(np.tile(_ids(_SYLLABLES), (count, 1)), axis=1)
    periods = rng.integers(4, 13, size=(count, 1))
    return np.take_along_axis(loops, np.arange(length) % periods, axis=1)


SKILLS: dict[str, Callable[[np.random.Generator, int, int], np.ndarray]] = {
    "grammar": _grammar,
    "facts": _facts,
    "sums": _sums,
    "copy": _copy,
}
"""Each gives [document, position] token ids."""
