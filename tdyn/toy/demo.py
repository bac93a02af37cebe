"""A whole analysis with nothing to download: train the default toy series, then run every stage on it."""

from pathlib import Path

from tdyn.config.schema import load_config
from tdyn.pipeline import Pipeline
from tdyn.results.run import Run
from tdyn.toy.config import COPY_FROM, ToyConfig
from tdyn.toy.training import train_toy

INTRODUCTION = (
    f"Training a small transformer on grammar, facts and sums, with copying added after step {COPY_FROM}. "
    "Then tdyn studies its checkpoints."
)


def run_demo(out: Path) -> Run:
    """Train the default toy series into `out/series`, and analyse it into `out`."""
    config = train_toy(ToyConfig(), out / "series")
    return Pipeline(load_config(config, ["intervene.tokens=2048"]), out).run()


def describe_learning(run: Run) -> str:
    losses = run.losses.pivot(index="task", columns="step", values="loss").rename_axis(index=None)
    return f"\nLoss on each skill, in nats per token:\n{losses.to_string(float_format='{:.2f}'.format)}\n\nFindings:"
