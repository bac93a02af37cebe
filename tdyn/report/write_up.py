"""Bringing a run's summary, report and W&B log up to date with its results."""

from tdyn.config.schema import Config
from tdyn.files import write_json
from tdyn.report.page import write_report
from tdyn.report.summary import summarise
from tdyn.report.wandb_log import log_run
from tdyn.results.run import Run
from tdyn.run_folder import names


def write_up(run: Run, config: Config, publish: bool) -> None:
    """The summary is always written. To `publish` is also to write the report and to log to W&B."""
    summary = summarise(run)
    write_json(run.folder / names.SUMMARY, summary)
    report = run.folder / names.REPORT
    # A report that is already there must never show other results than the summary.
    if run.has("fit") and (publish or report.exists()):
        write_report(run, summary)
    else:
        report.unlink(missing_ok=True)
    if publish:
        log_run(run, summary, config)
