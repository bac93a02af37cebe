"""Logging a finished run to W&B. It is offline unless asked otherwise, and its failure costs no result."""

import os
import shutil
from typing import Any

from tdyn.config import Config
from tdyn.findings import edges_by_domain, events_by_step
from tdyn.progress import console
from tdyn.results import Run

_INIT_SECONDS = 30


def choose_mode(config: Config) -> str:
    asked = os.environ.get("WANDB_MODE", "").lower() or config.wandb.mode
    return asked if asked in ("online", "disabled") else "offline"


def log_run(run: Run, summary: dict[str, Any], config: Config) -> None:
    mode = choose_mode(config)
    for attempt in {"online": ["online", "offline"], "offline": ["offline"], "disabled": []}[mode]:
        try:
            return _log(run, summary, config, attempt)
        except Exception as error:
            console.print(f"W&B logging ({attempt}) failed, and the results are unaffected: {error}")


def _log(run: Run, summary: dict[str, Any], config: Config, mode: Any) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    if mode == "online" and not wandb.login(prompt=False, verify=False):
        raise RuntimeError("not logged in; run `wandb login` or set WANDB_API_KEY")
    settings = wandb.Settings(silent=mode == "offline", console="off", init_timeout=_INIT_SECONDS, x_disable_stats=True)
    with wandb.init(
        **config.wandb.model_dump(exclude={"mode"}),
        mode=mode,
        dir=run.folder,
        config=config.model_dump(mode="json"),
        settings=settings,
        reinit="create_new",
    ) as tracked:
        # `log(step=)` drops steps that go backwards, so the checkpoint is an axis of its own.
        tracked.define_metric("checkpoint/*", step_metric="checkpoint/step")
        curves = run.fvu_by_step.assign(density=run.mask.mean(("component", "feature")).values)
        curves = curves.join(edges_by_domain(run).add_prefix("edges:"))
        if run.has("lineage"):
            curves = curves.join(events_by_step(run).add_prefix("events:"))
        if run.has("intervene"):
            curves = curves.join(run.losses.pivot(index="step", columns="task", values="loss"))
        for row in curves.reset_index().add_prefix("checkpoint/").to_dict("records"):
            tracked.log(row)
        tracked.summary.update(summary)
        shutil.copy(run.folder / "report.html", tracked.dir)
