"""Logging a finished run to W&B. It is offline unless asked otherwise, and its failure costs no result."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from tdyn.config.schema import WandbConfig
from tdyn.digest import digest, digest_table
from tdyn.progress import logger
from tdyn.results.derived.counts import edges_by_domain, events_by_step
from tdyn.results.run import Run
from tdyn.run_folder import names
from tdyn.run_folder.store import Store

_INIT_SECONDS = 30
"""An unreachable server holds up the run for this long before the log falls back to offline."""
MOST_ROWS = 10_000
"""W&B cuts a longer table in silence."""
_LOGGED = "curves_logged"
_DATA_VARIABLE = "WANDB_DATA_DIR"
_OWN_FILES = (
    *("run-*.wandb", "run-*.wandb.synced", "run-*.wandb.syncstate"),
    *("logs/debug.log", "logs/debug-internal.log", "logs/debug-core.log"),
    *(f"files/{name}" for name in (names.REPORT, names.SUMMARY, "requirements.txt", "wandb-metadata.json")),
    "files/media/table/tables/*_*_*.table.json",
    "artifacts/staging/tmp????????",
)
"""An offline log consists of the files that match these patterns."""


def choose_mode(where: WandbConfig) -> str:
    asked = os.environ.get("WANDB_MODE", "").lower() or where.mode
    return asked if asked in ("online", "disabled") else "offline"


def log_run(run: Run, summary: dict[str, Any], where: WandbConfig, config: dict[str, Any]) -> None:
    mode = choose_mode(where)
    for attempt in {"online": ["online", "offline"], "offline": ["offline"], "disabled": []}[mode]:
        try:
            return _log(run, summary, where, config, attempt)
        except Exception as error:
            logger.warning("W&B logging (%s) failed, and the results are unaffected: %s", attempt, error)


def _log(run: Run, summary: dict[str, Any], where: WandbConfig, config: dict[str, Any], mode: Any) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    if mode == "online" and not wandb.login(prompt=False, verify=False):
        raise RuntimeError("not logged in; run `wandb login` or set WANDB_API_KEY")
    # Another fit has other features, so it is another analysis.
    identity = digest(Store(run.folder).identity(names.FIT))
    superseded = list(run.folder.glob(f"{names.WANDB}/offline-run-*-{identity}"))
    settings = wandb.Settings(
        init_timeout=_INIT_SECONDS, silent=mode == "offline", console="off", x_disable_stats=True, disable_git=True
    )
    with wandb.init(
        **where.model_dump(exclude={"mode"}),
        id=identity,
        resume="allow" if mode == "online" else None,
        mode=mode,
        dir=run.folder,
        settings=settings,
        reinit="create_new",
    ) as tracked:
        tracked.config.update(config, allow_val_change=True)
        log_curves(tracked, run)
        written = Path(tracked.dir).parent
        with _staging_in(written) if mode == "offline" else nullcontext():
            _log_tables(tracked, run, summary)
            _log_report(tracked, run, identity)
    # W&B cannot add to an offline run, so each holds everything, and uploading it replaces what was there.
    for folder in superseded:
        if not folder.samefile(written):
            _delete_log(folder)
    if (link := written / "logs" / "debug-core.log").is_symlink():
        link.unlink()  # it leads out of the run folder, and would break a copy of that on another machine


@contextmanager
def _staging_in(folder: Path) -> Iterator[None]:
    """Keep the files of tables and artifacts in `folder` until they are uploaded. W&B has only a variable for that."""
    before = os.environ.get(_DATA_VARIABLE)
    os.environ[_DATA_VARIABLE] = str(folder)
    try:
        yield
    finally:
        del os.environ[_DATA_VARIABLE]
        if before is not None:
            os.environ[_DATA_VARIABLE] = before


def _log_tables(tracked: Any, run: Run, summary: dict[str, Any]) -> None:
    import wandb

    tables = dict(_tables(run, summary))
    tracked.log(
        {f"tables/{name}": wandb.Table(dataframe=_as_plain(table[:MOST_ROWS])) for name, table in tables.items()}
    )
    tracked.summary.update(summary | {"table_rows": {name: len(table) for name, table in tables.items()}})


def _log_report(tracked: Any, run: Run, identity: str) -> None:
    """An artifact's files are known by absolute paths. So they are also files of the run, which may be moved."""
    import wandb

    artifact = wandb.Artifact(f"report-{identity}", "report")
    for name in names.REPORT, names.SUMMARY:
        artifact.add_file(str(run.folder / name))
        tracked.save(shutil.copy(run.folder / name, tracked.dir), base_path=tracked.dir, policy="end", glob=False)
    tracked.log_artifact(artifact)


def _delete_log(folder: Path) -> None:
    """Delete an offline log's own files, and the folders that this leaves empty."""
    for path in [path for pattern in _OWN_FILES for path in folder.glob(pattern) if not path.is_dir()]:
        path.unlink()
    for inner, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):  # it holds a file of someone else's
            os.rmdir(inner)


def log_curves(tracked: Any, run: Run) -> None:
    """Log the curves by training step and by checkpoint, but for those that a resumed run already has."""
    logged = list(tracked.summary.get(_LOGGED, []))
    for axis, table in ("training", run.training.set_index("step")), ("checkpoint", _by_checkpoint(run)):
        # `log(step=)` drops steps that go backwards, so each has an axis of its own.
        tracked.define_metric(f"{axis}/*", step_metric=f"{axis}/step")
        digests = {name: digest_table(table[[name]]) for name in table}
        new = table[[name for name in table if digests[name] not in logged]]
        for row in new.dropna(how="all").reset_index().add_prefix(f"{axis}/").to_dict("records"):
            tracked.log({name: value for name, value in row.items() if pd.notna(value)})
        logged += [digests[name] for name in new]
    tracked.summary[_LOGGED] = logged


def _by_checkpoint(run: Run) -> pd.DataFrame:
    curves = run.fvu_by_step.assign(density=run.mask.mean(("component", "feature")).values)
    curves = curves.join(edges_by_domain(run).add_prefix("edges:")).join(run.exposure.add_prefix("exposure:"))
    if run.has("lineage"):
        curves = curves.join(events_by_step(run).add_prefix("events:"))
    if run.has(names.LABELS):
        curves = curves.join(run.roles.max("component").to_pandas().add_prefix("role:"))
    if run.has("intervene"):
        curves = curves.join(run.losses.pivot(index="step", columns="task", values="loss"))
    return curves


def _tables(run: Run, summary: dict[str, Any]) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each table starts with the rows that matter most, because it is cut at `MOST_ROWS`."""
    yield "findings", pd.DataFrame({"finding": summary["findings"]})
    features = pd.DataFrame({"firing_rate": run.firing_rate, "edges": run.mask[-1].sum("component")})
    features["promotes"] = run.promoted.groupby("feature")["token"].agg(tuple)
    features["tokens"] = [tuple(run.code.usual_tokens(feature)) for feature in features.index]
    if run.has(names.LABELS):
        features = features.join(run.labels[["label", "view", "score", "token_score"]])
        roles = run.roles.to_dataframe("role").dropna().reset_index()
        yield "roles", roles.sort_values("role", ascending=False, kind="stable")
        yield "changes", run.changes()
        yield "phrases", run.phrases
    if run.has(names.MECHANISMS):
        yield "mechanisms", run.mechanisms
    if run.has(names.LINKS):
        yield "link_onsets", run.link_onsets
        yield "links", run.links[run.links["method"] == "exact"].sort_values("effect", ascending=False)
    if run.has(names.LEARNING_COEFFICIENTS):
        yield "learning_coefficients", run.learning_coefficients
    if run.has(names.MECHANISM_EFFECTS):
        yield "mechanism_effects", run.mechanism_effects.sort_values("effect", ascending=False)
    yield "features", features.sort_values("edges", ascending=False, kind="stable").reset_index(names="feature")
    if run.has("lineage"):
        frequency = run.events["kind"].value_counts()
        yield "events", run.events.sort_values("kind", key=lambda kind: kind.map(frequency), kind="stable")
    if run.has("intervene"):
        yield "effects", run.effects[run.effects["method"] == "exact"].sort_values("effect", ascending=False)
        yield "coverage", run.coverage.sort_values("whole", ascending=False)
    if run.has("backtest"):
        yield "backtest", run.scores


def _as_plain(table: pd.DataFrame) -> pd.DataFrame:
    """Lists become JSON, and no text starts as a spreadsheet's formula does."""

    def plain(cell: Any) -> Any:
        if isinstance(cell, tuple):
            return json.dumps(cell, ensure_ascii=False)
        if isinstance(cell, str):
            return f"'{cell}" if cell.lstrip().startswith(tuple("=+-@")) else cell
        return None if pd.isna(cell) else cell

    rows = [[plain(cell) for cell in row] for row in table.astype(object).to_numpy().tolist()]
    return pd.DataFrame(rows, columns=table.columns, dtype=object)
