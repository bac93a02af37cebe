"""Bringing a run's stored judgements, summary, report and W&B log up to date with its measurements."""

from pathlib import Path

from crosscoders import InputError
from crosscoders.runtime import torch_defaults
from tdyn.config.schema import WandbConfig
from tdyn.files import to_json
from tdyn.findings import linked_findings
from tdyn.report.page import render_report
from tdyn.report.summary import summarise
from tdyn.report.wandb_log import log_run
from tdyn.results.run import Run
from tdyn.run_folder import names
from tdyn.run_folder.pieces.tables import save_tables
from tdyn.run_folder.store import Store


@torch_defaults()
def report_run(folder: Path | str, wandb: WandbConfig | None = None) -> Run:
    """Write a run folder's report and log it to W&B, from the folder alone. No result is computed or changed.

    By default the log has the settings of the run's own config, but stays offline unless `WANDB_MODE` says otherwise.
    """
    store = Store(folder)
    if not store.published(names.FIT):
        raise InputError(str(store.missing(names.FIT)))
    if wandb is None:
        stored = WandbConfig.model_validate(store.manifest().config.get("wandb", {}))
        wandb = stored.model_copy(update={"mode": "offline"}) if stored.mode == "online" else stored
    with store.locked():
        write_up(store, wandb)
    return Run(folder)


def store_judgements(store: Store) -> None:
    for judgement in Run(store.folder).judgements():
        if not store.holds(judgement.piece):
            with store.writing(judgement.piece) as folder:
                save_tables(folder, judgement.tables)


def write_up(store: Store, wandb: WandbConfig | None) -> None:
    """The summary is always written. With `wandb`, the report is written and logged too."""
    store_judgements(store)
    run = Run(store.folder)
    findings = linked_findings(run)
    summary = summarise(run, findings)
    store.write_own(names.SUMMARY, to_json(summary))
    # A report that is already there must never show other results than the summary.
    if wandb or (store.folder / names.REPORT).exists():
        if run.has("fit"):
            store.write_own(names.REPORT, render_report(run, summary, findings))
        elif store.wrote(names.REPORT):
            store.write_own(names.REPORT, None)
    if wandb:
        log_run(run, summary, wandb, store.manifest().config)
