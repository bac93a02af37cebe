"""The command line. Heavy imports wait until a command runs."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from tdyn.results.run import Run

app = typer.Typer(
    help="See how features form in a transformer as it trains.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file. Its paths are relative to it.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="a.b=value", help="Override a key.")]

_STAGES = {
    "run": "Every stage, with a backtest of a few cutoffs.",
    "check": "Open every checkpoint, and estimate time, memory and disk.",
    "extract": "Run each checkpoint on the probe.",
    "fit": "Fit the masked dictionary.",
    "lineage": "Name each feature's births, splits and other events.",
    "intervene": "Screen and ablate edges.",
    "forecast": "Forecast the mask of checkpoints to come, and score earlier forecasts.",
    "backtest": "Score forecasts at every cutoff.",
}


@contextmanager
def _plain_errors() -> Iterator[None]:
    from crosscoders import InputError

    try:
        yield
    except (InputError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error


def _show(run: "Run", reported: bool) -> None:
    from tdyn.files import read_json
    from tdyn.run_folder import names

    summary = read_json(run.folder / names.SUMMARY)
    for sentence in summary["findings"][: summary["leading_findings"] if reported else None]:
        typer.echo(f"- {sentence}")
    typer.echo(f"Report: {run.folder / names.REPORT}" if reported else f"Results: {run.folder}")


@app.command()
def demo(out: Out = Path("tdyn-demo")) -> None:
    """Train a small series, then run everything on it."""
    with _plain_errors():
        from tdyn.toy.demo import INTRODUCTION, describe_learning, run_demo

        typer.echo(INTRODUCTION)
        run = run_demo(out)
        typer.echo(describe_learning(run))
        _show(run, reported=True)


def _stage_command(stage: str) -> Callable[..., None]:
    def command(config: ConfigFile, out: Out, overrides: Overrides = None) -> None:
        with _plain_errors():
            from tdyn import Pipeline, load_config

            under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
            result = getattr(Pipeline(load_config(config, overrides or ()), out, distributed=under_torchrun), stage)()
            if under_torchrun and os.environ["RANK"] != "0":
                return
            if stage == "check":
                typer.echo("No fault was found.")
            else:
                _show(result, reported=stage in ("run", "report"))

    return command


for _name, _help in _STAGES.items():
    app.command(_name, help=_help)(_stage_command(_name))


@app.command()
def report(
    target: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder or, with --out, a config.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder, where a config is given.")] = None,
    overrides: Overrides = None,
) -> None:
    """Write report.html and log to W&B, from the results as they are."""
    if out is not None:
        return _stage_command("report")(target, out, overrides)
    with _plain_errors():
        from tdyn import InputError, report_run

        if overrides or target.is_file():
            raise InputError("give a run folder alone, or else a config with `--out DIR` and any `--set`")
        _show(report_run(target), reported=True)


@app.command()
def toy(config: ConfigFile, out: Out, overrides: Overrides = None) -> None:
    """Train a small series with a chosen data mix."""
    with _plain_errors():
        from tdyn.config.yaml_file import read_config
        from tdyn.toy.config import ToyConfig
        from tdyn.toy.training import train_toy

        analysis = train_toy(read_config(ToyConfig, config, overrides or ()), out)
        typer.echo(f"Analyse it with: tdyn run {analysis} --out DIR")
