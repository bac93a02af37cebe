"""Training the toy series and saving all that an analysis needs."""

import json
import os
import tempfile
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import yaml
from jaxtyping import Int
from pydantic import ValidationError
from tokenizers import Tokenizer, models, pre_tokenizers

from crosscoders import InputError
from crosscoders.runtime import default_device
from tdyn.config.schema import ComponentsConfig
from tdyn.look_ahead.held_weights import HeldWeights
from tdyn.model.hooked import HookedCheckpoint
from tdyn.model.loading import quiet_transformers
from tdyn.progress import ConsoleProgress
from tdyn.toy.config import ToyConfig
from tdyn.toy.language import END, SKILLS, UNKNOWN, VOCABULARY

_WARM_UP_STEPS = 50
"""A short warm-up steadies Adam's first steps, and leaves nearly all of a run at one rate."""


def train_toy(config: ToyConfig, out: Path | str, *, progress: bool = True) -> Path:
    """Train a toy series into `out`, and return the path of a config that analyses it.

    The folder gets checkpoints, a tokenizer, a probe and an exposure table. A finished series with the same settings
    is kept, and any other folder must be empty.
    """
    out = Path(out).resolve()
    with suppress(OSError, ValidationError):
        if ToyConfig.model_validate_json((out / "toy.json").read_bytes()) == config:
            return out / "tdyn.yaml"
    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty, and does not hold this toy series: choose another folder")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch, quiet_transformers():
        folder = Path(scratch) / "series"
        folder.mkdir()
        _save_tokenizer(folder)
        _save_probe(config, folder / "probe.jsonl")
        _train(config, folder, progress).to_csv(folder / "exposure.csv", index=False)
        analysis = {
            "series": ".",
            "probe": {"path": "probe.jsonl", "context": config.context},
            "exposure": "exposure.csv",
        }
        (folder / "tdyn.yaml").write_text(yaml.safe_dump(analysis, sort_keys=False), encoding="utf-8")
        (folder / "toy.json").write_text(config.model_dump_json(indent=1), encoding="utf-8")
        if out.exists():
            for path in sorted(folder.iterdir()):
                os.replace(path, out / path.name)
        else:
            os.replace(folder, out)
    return out / "tdyn.yaml"


def _save_tokenizer(folder: Path) -> None:
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, unk_token=UNKNOWN))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=END, unk_token=UNKNOWN).save_pretrained(folder)


def _save_probe(config: ToyConfig, path: Path) -> None:
    rng = np.random.default_rng([config.seed, 1])
    lines = [
        json.dumps({"text": " ".join(VOCABULARY[token] for token in document), "domain": skill}) + "\n"
        for skill, generate in SKILLS.items()
        for document in generate(rng, config.probe_documents, config.context)
    ]
    path.write_text("".join(lines), encoding="utf-8")


def _new_model(config: ToyConfig) -> Any:
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    architecture = GPTNeoXConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=config.width,
        intermediate_size=2 * config.width,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        max_position_embeddings=config.context,
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5},
        initializer_range=config.width**-0.5,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        return GPTNeoXForCausalLM(architecture)


def _batch(config: ToyConfig, step: int, rng: np.random.Generator) -> Int[np.ndarray, "document position"]:
    counts = rng.multinomial(config.batch, config.shares(step)).tolist()
    drawn = zip(SKILLS.values(), counts, strict=True)
    return np.concatenate([generate(rng, count, config.context) for generate, count in drawn if count])


def _train(config: ToyConfig, folder: Path, progress: bool) -> pd.DataFrame:
    """Save checkpoints, and return the exposure table."""
    device = default_device()
    rng = np.random.default_rng([config.seed, 0])
    model = _new_model(config).to(device).train()
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    model.save_pretrained(folder / "checkpoint-0")
    steps = range(1, config.steps + 1)
    exposure, held = [], None
    for step in ConsoleProgress()(steps, "Training") if progress else steps:
        if step - 1 in config.reshuffle:
            rng = np.random.default_rng([config.reshuffle[step - 1], 2])
        if step - 1 in config.freeze:
            held = HeldWeights(
                HookedCheckpoint(deepcopy(model).requires_grad_(False), ComponentsConfig()), config.freeze[step - 1]
            )
        # The rate is constant after the warm-up, so two runs agree for as long as their mixes do.
        rate = config.learning_rate * min(step / _WARM_UP_STEPS, 1)
        optimiser.param_groups[0]["lr"] = rate
        ids = torch.from_numpy(_batch(config, step, rng)).to(device)
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        if held:
            held.restore(model)
        exposure.append([step, step * ids.numel(), rate, *config.shares(step)])
        if step % config.save_every == 0 or step == config.steps:
            model.save_pretrained(folder / f"checkpoint-{step}")
    return pd.DataFrame(exposure, columns=["step", "tokens", "learning_rate", *SKILLS])
