"""A series with scripted events and decoys, and how well lineage names them.

Nothing is drawn from the prior: each feature follows its script, in components chosen at random.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.dictionary.matching import code_correlation
from crosscoders.lineage.events import Event

KINDS = {
    "birth": "birth",
    "parting": "split",
    "nesting": "split",
    "merge": "merge",
    "death": "death",
    "migration": "migration",
    "spread": "spread",
    "retreat": "retreat",
}
"""Each script that is an event, and its kind."""
DECOYS = ("rotation", "rescaling", "duplicate", "absence")
_PAIRED = ("parting", "nesting", "merge", "duplicate", "absence")
_MATCHED = 0.5


@dataclass(frozen=True)
class Script:
    name: str
    step: int
    features: tuple[int, ...]


@dataclass(frozen=True)
class PlantedEvents:
    checkpoints: list[dict[str, Tensor]]
    codes: np.ndarray
    """[token, feature]"""
    scripts: list[Script]


@dataclass(frozen=True)
class EventScores:
    precision: dict[str, float]
    """By kind."""
    recall: dict[str, float]
    """By script."""
    splits_called_births: float
    decoys_named: float


def plant_events(
    *,
    each: int = 20,
    active: int = 6,
    layers: int = 4,
    width: int = 32,
    steps: int = 8,
    tokens: int = 65536,
    noise: float = 0.1,
    seed: int = 0,
) -> PlantedEvents:
    """`each` of every script and decoy, in layers of three heads and an MLP. Any step may have an event.

    Each component's coordinates turn and its scale drifts from step to step.
    """
    rng = np.random.default_rng(seed)
    names = [f"L{layer}.{part}" for layer in range(layers) for part in ("H0", "H1", "H2", "MLP")]
    scripts: list[Script] = []
    writes: list[np.ndarray] = []
    for name in [*KINDS, *DECOYS] * each:
        step = int(rng.integers(1, steps))
        before, after = _write_script(name, len(names), width, rng)
        scripts.append(Script(name, step, tuple(range(len(writes), len(writes) + len(before)))))
        writes += list(np.stack([before] * step + [after] * (steps - step), axis=1))
    codes = _fire(scripts, tokens, active, rng)

    directions = np.stack(writes, axis=2).astype(np.float32)
    sparse, turns = csr_array(codes), np.tile(np.eye(width), (len(names), 1, 1))
    checkpoints: list[dict[str, Tensor]] = []
    scales = np.exp(0.3 * rng.standard_normal((steps, len(names))).cumsum(0))
    for step in range(steps):
        turns = np.linalg.qr(turns + 0.2 * rng.standard_normal(turns.shape) / width**0.5)[0]
        checkpoints.append({})
        for name, vectors, turn, scale in zip(names, directions[step], turns, scales[step], strict=True):
            signal = sparse @ (vectors @ turn).astype(np.float32)
            spread = (max(signal.var(0).mean(), 1e-3) * noise / (1 - noise)) ** 0.5
            noisy = signal + spread * rng.standard_normal(signal.shape, dtype=np.float32) + rng.standard_normal(width)
            checkpoints[-1][name] = torch.from_numpy(noisy * scale).float()
    return PlantedEvents(checkpoints, codes, scripts)


def _write_script(name: str, components: int, width: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """[feature, component, width] directions before the event, and after it."""
    order, count = rng.permutation(components), rng.integers(2, 5)

    def draw(holders: np.ndarray) -> np.ndarray:
        vectors = rng.standard_normal((components, width))
        lengths = np.isin(np.arange(components), holders) * rng.uniform(0.8, 1.25, components)
        return vectors * (lengths / np.linalg.norm(vectors, axis=1))[:, None]

    own, other, elsewhere = draw(order[:count]), draw(order[:count]), draw(order[count : 2 * count])
    angle, nothing = np.radians(rng.uniform(25, 45)), np.zeros_like(own)
    parted = [np.cos(angle) * own + sign * np.sin(angle) * other for sign in (1, -1)]
    before, after = {
        "birth": ([nothing], [own]),
        "parting": ([own, own], parted),
        "nesting": ([own, nothing], [own - 0.4 * other, other]),
        "merge": (parted, [own, own]),
        "death": ([own], [nothing]),
        "migration": ([own], [elsewhere]),
        "spread": ([own], [own + elsewhere]),
        "retreat": ([own + elsewhere], [own]),
        "rotation": ([own], [other]),
        "rescaling": ([own], [2 * own])[:: rng.choice([1, -1])],
        "duplicate": ([own / 2, own / 2], [own / 2, own / 2]),
        "absence": ([own, nothing], [own, -own])[:: rng.choice([1, -1])],
    }[name]
    return np.stack(before), np.stack(after)


def _fire(scripts: list[Script], tokens: int, active: int, rng: np.random.Generator) -> np.ndarray:
    features = scripts[-1].features[-1] + 1
    rates = np.exp(0.4 * rng.standard_normal(features))
    firing = rng.random((tokens, features), dtype=np.float32) < rates * active / rates.sum()
    codes = firing * np.exp(0.3 * rng.standard_normal((tokens, features), dtype=np.float32))
    for script in (each for each in scripts if each.name in _PAIRED):
        first, second = (codes[:, feature] for feature in script.features)
        if script.name in ("parting", "merge"):
            second *= first == 0
        elif script.name == "duplicate":
            second[:] = first
        else:
            sizes = first if script.name == "absence" else (first > 0) * rng.lognormal(0, 0.3, tokens)
            second[:] = sizes * (rng.random(tokens) < 0.4)
    return codes


def score_events(planted: PlantedEvents, codes: csr_array, events: Sequence[Event]) -> EventScores:
    """An event is right if it has the kind and the step of the script whose code its feature best matches."""
    correlation = code_correlation(codes, planted.codes)
    owners = {feature: script for script in planted.scripts for feature in script.features}
    named = {
        (owners[int(row.argmax())] if row.max() > _MATCHED else event.feature, event.kind, event.step)
        for event, row in ((each, correlation[each.feature]) for each in events if each.kind in KINDS.values())
    }
    right = {(script, KINDS[script.name], script.step) for script in planted.scripts if script.name in KINDS}

    def share(flags: list[bool]) -> float:
        return float(np.mean(flags)) if flags else float("nan")

    born = {script for script, kind, _ in named if kind == "birth"}
    return EventScores(
        precision={kind: share([each in right for each in named if each[1] == kind]) for kind in KINDS.values()},
        recall={name: share([each in named for each in right if each[0].name == name]) for name in KINDS},
        splits_called_births=share([script in born for script, kind, _ in right if kind == "split"]),
        decoys_named=share([s in {each[0] for each in named} for s in planted.scripts if s.name in DECOYS]),
    )
