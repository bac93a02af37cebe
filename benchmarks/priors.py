"""Whether the priors earn their place.

python benchmarks/priors.py real CONFIG --out DIR   presence from an eighth of the probe, scored on the rest
python benchmarks/priors.py recovery                hyperparameters and calibration on masks drawn from the prior
python benchmarks/priors.py coupled                 what inference edge by edge loses to the exact one
python benchmarks/priors.py speed                   a million edges over 150 checkpoints
"""

import time
from itertools import product
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import torch
import typer
from torch import Tensor

from crosscoders import Layout
from crosscoders.data.folds import EXCLUDED, FOLDS
from crosscoders.dictionary.latents import Latents
from crosscoders.planted import SMALL_CASE, plant
from crosscoders.presence.inference import infer_presence
from crosscoders.presence.likelihood import StrengthDensity
from crosscoders.priors import Family, Finite, MaskModel, Prior, Refresh, Setting, learn_prior
from crosscoders.priors.coupled import CoupledModel
from crosscoders.priors.prior import ALLOCATIONS, DYNAMICS
from crosscoders.strength.jackknife import Strength
from crosscoders.strength.measure import StrengthMeter
from tdyn import Pipeline
from tdyn.forecast.history import feature_exposure
from tdyn.run_folder.pieces.extraction import StoredExtraction
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.store import Store
from tdyn.stages.cutoff.history import history_of_fit

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
CPU = torch.device("cpu")


def layout_of(layers: int, heads: int, mlps: int) -> Layout:
    parts = [f"H{index}" for index in range(heads)] + [f"MLP{index}" for index in range(mlps)]
    return Layout.of({f"L{layer}.{part}": 1 for layer in range(layers) for part in parts})


def log_loss(probability: Tensor, outcome: Tensor) -> Tensor:
    return -torch.where(outcome, probability, 1 - probability).clamp_min(1e-4).log()


def calibration_error(probability: Tensor, outcome: Tensor) -> float:
    misses = (probability - outcome.float()).flatten()[probability.flatten().argsort()]
    return float(sum(each.sum().abs() for each in misses.tensor_split(20)) / len(misses))


@app.command()
def real(config: Path, out: Annotated[Path, typer.Option()], draw: int = 4) -> None:
    """`draw` seeds the choice of the eighth."""
    pipeline = Pipeline(config, out)
    run, source = pipeline.fit(), pipeline.source
    code, history, threshold = (
        run.code.latents,
        history_of_fit(StoredFit(Store(out))),
        run.about["settings"]["threshold"],
    )
    series_stats = {index: StoredExtraction(Store(out), step).stats for index, step in enumerate(source.steps)}
    documents = torch.tensor(source.table["document"].to_numpy())
    place = torch.randperm(int(documents.max()) + 1, generator=torch.Generator().manual_seed(draw))[documents]
    parts = []
    for used in place % 8 == 0, place % 8 > 0:
        folds = torch.where(used & (code.folds != EXCLUDED), place // 8 % FOLDS, EXCLUDED)
        parts.append(
            StrengthMeter(source, Latents(code.values, folds), source.workspace).measure_series(series_stats).strength
        )
    eighth, outcome, scored = parts[0], parts[1].value >= threshold, torch.from_numpy(history.scored)

    value, error = (each[..., history.firing_rate > 0] / threshold for each in (eighth.value, eighth.error))
    density = StrengthDensity.fit(value, error, torch.Generator())
    presences = {"evidence alone": density.evidence(eighth.value / threshold, eighth.error / threshold).alone.sigmoid()}
    clock = torch.from_numpy(history.clock)
    exposure = torch.from_numpy(feature_exposure(history.domain_shares, history.clock, history.clock_by_domain))
    seconds = {}
    for allocation, dynamics, hierarchy in product(ALLOCATIONS, DYNAMICS, (True, False)):
        name, started = f"{allocation}, {'hierarchy' if hierarchy else 'flat'}, {dynamics}", time.perf_counter()
        family = Family(allocation, hierarchy, dynamics)
        presences[name] = infer_presence(
            eighth, threshold, run.layout, clock, family, torch.Generator(), CPU, exposure
        ).probability
        seconds[name] = time.perf_counter() - started

    by_feature = pd.DataFrame({name: log_loss(each, outcome).mean((0, 1))[scored] for name, each in presences.items()})
    behind = by_feature.sub(by_feature["finite, hierarchy, refresh"], axis=0)
    draws = (
        np.random.default_rng(0).multinomial(len(behind), np.full(len(behind), 1 / len(behind)), 2000)
        @ behind
        / len(behind)
    )
    table = {
        "log_loss": by_feature.mean(),
        "behind_refresh": behind.mean(),
        "low": draws.quantile(0.025),
        "high": draws.quantile(0.975),
        "calibration_error": {
            name: calibration_error(p[..., scored], outcome[..., scored]) for name, p in presences.items()
        },
        "seconds": seconds,
    }
    print(pd.DataFrame(table).sort_values("log_loss").round(4).to_string())


@app.command()
def recovery(first_seed: int = 100) -> None:
    """1,000 features, 32 components in 8 groups, 24 steps, and measurements two standard errors from off to on."""
    setting, rows = Setting(layout_of(4, 4, 4), [1.0] * 23), []
    for seed, (mass, head, mlp, rate) in enumerate(
        [(100, 2, 5, 0.05), (300, 5, 2, 0.2), (500, 8, 4, 0.5)] * 2, first_seed
    ):
        rng, prior = (
            np.random.default_rng(seed),
            Prior(Finite(1000, mass, 2), {"head": head, "mlp": mlp}, Refresh(rate, 0.5)),
        )
        mask = prior.sample(setting, rng)
        evidence = (2 * (2 * mask + torch.from_numpy(rng.standard_normal(mask.shape))) - 2).float()
        found = learn_prior(Family(dynamics="refresh").guess(setting.layout, 1000), setting, evidence)[0]
        assert found.concentration is not None
        rows.append(
            {
                "true": (mass, head, mlp, rate),
                "mass": found.allocation.mass / mass,
                "head": found.concentration["head"] / head,
                "mlp": found.concentration["mlp"] / mlp,
                "rate": vars(found.dynamics)["rate"] / rate,
                "calibration_error": calibration_error(MaskModel(found, setting).smooth(evidence).probability, mask),
            }
        )
    print(f"Learned over true:\n{pd.DataFrame(rows).round(3).to_string()}")


@app.command()
def coupled(first_seed: int = 100) -> None:
    """The small case's masks and codes, with pairs of codes mixed to a given correlation. π and λ are known to both."""
    prior, rows = SMALL_CASE["prior"], []
    for correlation, seed in product((0, 0.5, 0.8, 0.95), range(first_seed, first_seed + 3)):
        rng, codes = (
            np.random.default_rng(seed),
            plant(**SMALL_CASE | {"steps": 1, "tokens": 512}, seed=seed).codes.double(),
        )
        codes = (codes - codes.mean(0)) / codes.std(0)
        codes[:, 1::2] = correlation * codes[:, ::2] + (1 - correlation**2) ** 0.5 * codes[:, 1::2]
        setting = Setting(layout_of(2, 5, 1), [1.0] * (SMALL_CASE["steps"] - 1))
        prevalence = torch.from_numpy(prior.sample_prevalences(setting.layout, rng)).clamp(1e-6, 1 - 1e-6)
        rate, model = (
            torch.full((16,), prior.dynamics.rate).double(),
            CoupledModel(codes.T @ codes, signal=0.08, noise=1),
        )
        mask = prior.dynamics.sample(setting, prevalence, rate, rng)
        directions = model.signal * mask[..., None] * torch.from_numpy(rng.standard_normal((*mask.shape, 8)))
        noise = torch.linalg.cholesky(model.gram) @ torch.from_numpy(rng.standard_normal(directions.shape))
        cross, keep = (model.gram @ directions + noise).unbind(1), (-rate).exp().expand(len(mask) - 1, -1)
        exact = torch.stack(
            [model.smooth(each, held, keep).probability for each, held in zip(cross, prevalence, strict=True)], 1
        )
        ratio = torch.stack([model.edge_evidence(each) for each in cross], 1).clamp(-14, 14).exp()
        by_edge = torch.stack(list(prior.dynamics.chain(setting, prevalence, rate, ratio).backward(ratio))[::-1])
        losses = {"exact": log_loss(exact, mask).mean(), "by_edge": log_loss(by_edge, mask).mean()}
        rows.append(
            {"correlation": correlation, **losses, "calls_differ": ((exact > 0.5) != (by_edge > 0.5)).float().mean()}
        )
    print(f"Log loss against the true mask:\n{pd.DataFrame(rows).astype(float).groupby('correlation').mean().round(4)}")


@app.command()
def speed(layers: int = 12, features: int = 6411, steps: int = 150) -> None:
    """From measured strengths to presence, with everything learned."""
    layout, generator = layout_of(layers, 12, 1), torch.Generator().manual_seed(0)
    value = torch.randn(steps, len(layout.components), features, generator=generator)
    for step in range(1, steps):
        value[step] = 0.98 * value[step - 1] + 0.2 * value[step]
    error = 0.15 * value.add_(torch.randn(features, generator=generator) - 0.5).exp_()
    gap = torch.randn(value.shape, generator=generator).mul_(error)
    strength, started = Strength(value.add_(gap.roll(1, 0)), error, gap), time.perf_counter()
    infer_presence(strength, 1.0, layout, torch.arange(float(steps)), Family(), generator, CPU)
    print(f"{value[0].numel():,} edges over {steps} checkpoints: {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    app()
