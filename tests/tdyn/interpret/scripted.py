"""Activations of an imagined model, whose components each take up one known job at a known step."""

import torch
from safetensors.torch import save_file

from tdyn import Config, Pipeline

STEPS = range(0, 1000, 100)
SEQUENCES, POSITIONS, VOCABULARY, WIDTH, HIDDEN = 512, 32, 24, 32, 8


def scripted_series(folder, previous=200, induction=500, hidden=800, seed=0):
    """L0.H0 comes to write the previous token, L1.H1 the induction token, and L1.MLP what the text does not show.

    Each writes the token faintly, and does its job in full from its step on. The text is said twice.
    """
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape):
        return torch.randn(*shape, WIDTH, generator=generator)

    half = torch.rand(SEQUENCES, VOCABULARY, generator=generator).argsort(1)[:, : POSITIONS // 2]
    tokens = torch.cat([half, half], 1)
    in_copy = (torch.arange(POSITIONS) >= POSITIONS // 2)[:, None]
    jobs = {
        "L0.MLP": (0, noise(VOCABULARY)[tokens]),
        "L0.H0": (previous, noise(VOCABULARY)[tokens.roll(1, 1)]),
        "L1.H1": (induction, noise(VOCABULARY)[tokens.roll(-1, 1)] * in_copy),
        "L1.MLP": (hidden, noise(HIDDEN)[torch.randint(HIDDEN, tokens.shape, generator=generator)]),
    }
    innate = {name: 0.3 * noise(VOCABULARY)[tokens] for name in jobs}
    folder.mkdir()
    for step in STEPS:
        writes = {
            name: innate[name] + write * (step >= start) + 0.05 * noise(*tokens.shape)
            for name, (start, write) in jobs.items()
        }
        save_file(writes | {"tokens": tokens}, folder / f"step-{step}.safetensors")
    return folder


def scripted_pipeline(folder, out, **keys):
    dictionary = {"features": 128, "active": 4, "steps": 600, "rank": 128}
    config = Config(activations=folder, dictionary=dictionary, wandb={"mode": "disabled"}, device="cpu", **keys)
    return Pipeline(config, out, progress=False)
