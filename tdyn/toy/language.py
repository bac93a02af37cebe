"""A language of four skills. Every word is a token, and a document practises one skill."""

from collections.abc import Callable
from itertools import product

import numpy as np
from einops import rearrange
from jaxtyping import Int

END = "<|endoftext|>"
UNKNOWN = "<|unknown|>"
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
"""Each relation and name has one of the relation's six answers, the same in every run."""
_SHORTEST_LOOP, _LONGEST_LOOP = 4, 12
"""Even the longest loop starts to repeat within the least `context`, which is 16."""


def _ids(words: list[str]) -> Int[np.ndarray, " word"]:
    return np.array([_ID[word] for word in words])


def _sentences(
    rng: np.random.Generator, length: int, *slots: Int[np.ndarray, "document sentence"] | np.integer | int
) -> Int[np.ndarray, "document position"]:
    """Join the slots into sentences, and those into documents that start anywhere in their first sentence."""
    text = rearrange(list(np.broadcast_arrays(*slots)), "slot document sentence -> document (sentence slot)")
    starts = rng.integers(len(slots), size=(len(text), 1))
    return np.take_along_axis(text, starts + np.arange(length), axis=1)


def _grammar(rng: np.random.Generator, count: int, length: int) -> Int[np.ndarray, "document position"]:
    """In `the cats near the dog run .` the verb agrees with the first noun, not the nearest."""
    nouns, verbs = (np.stack([_ids(words), _ids([word + "s" for word in words])]) for words in (_NOUNS, _VERBS))
    plural, other_plural = rng.integers(2, size=(2, count, length))
    noun, other_noun = rng.integers(len(_NOUNS), size=(2, count, length))
    verb = verbs[1 - plural, rng.integers(len(_VERBS), size=(count, length))]
    the, near, stop = _ids(["the", "near", "."])
    return _sentences(rng, length, the, nouns[plural, noun], near, the, nouns[other_plural, other_noun], verb, stop)


def _facts(rng: np.random.Generator, count: int, length: int) -> Int[np.ndarray, "document position"]:
    """In `Kimi likes figs .` the answer is fixed by the name and the relation."""
    name, relation = (rng.integers(len(choices), size=(count, length)) for choices in (_NAMES, _FACTS))
    answer = np.stack([_ids(values) for values in _FACTS.values()])[relation, _ANSWERS[relation, name]]
    return _sentences(rng, length, _ids(_NAMES)[name], _ids(list(_FACTS))[relation], answer, _ID["."])


def _sums(rng: np.random.Generator, count: int, length: int) -> Int[np.ndarray, "document position"]:
    """In `7 + 5 = 2 ;` the sum is modulo ten."""
    digits = _ids(list("0123456789"))
    first, second = rng.integers(10, size=(2, count, length))
    plus, equals, stop = _ids(["+", "=", ";"])
    return _sentences(rng, length, digits[first], plus, digits[second], equals, digits[(first + second) % 10], stop)


def _copy(rng: np.random.Generator, count: int, length: int) -> Int[np.ndarray, "document position"]:
    """In `ga zu mi ke ga zu mi ke …` the loop's length varies, so position does not say what to copy."""
    loops = rng.permuted(np.tile(_ids(_SYLLABLES), (count, 1)), axis=1)
    periods = rng.integers(_SHORTEST_LOOP, _LONGEST_LOOP + 1, size=(count, 1))
    return np.take_along_axis(loops, np.arange(length) % periods, axis=1)


SKILLS: dict[str, Callable[[np.random.Generator, int, int], Int[np.ndarray, "document position"]]] = {
    "grammar": _grammar,
    "facts": _facts,
    "sums": _sums,
    "copy": _copy,
}
"""Each skill takes a generator, a count of documents and their length, and gives token ids."""
