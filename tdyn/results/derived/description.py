"""What a run is of and what it holds, for the report's title, a prompt and a notebook."""

from html import escape
from pathlib import PurePath
from typing import Any

import pandas as pd

from tdyn.results.derived.learned import what_was_learned
from tdyn.results.derived.wording import counted
from tdyn.results.interpretation import InterpretationResults
from tdyn.run_folder import names

_ROWS_SHOWN = 8


def series_name(run: InterpretationResults) -> str:
    """A list of checkpoints is named by its first and its last. A folder with no config has only its own name."""
    series = run.config.get("series") or run.config.get("activations") or run.folder.name
    ends = [series[0], series[-1]] if isinstance(series, list) else [series]
    return " to ".join(dict.fromkeys(map(_short_name, ends)))


def _short_name(place: str | dict[str, Any]) -> str:
    """Two parts of a path are a hub id in full, and tell `runs/a` from `sweep/a`."""
    path = PurePath(place["path"] if isinstance(place, dict) else place)
    return "/".join(part for part in path.parts[-2:] if part != path.anchor)


def describe_model(run: InterpretationResults) -> str:
    """Name the model as far as the folder knows it, and count the parts of it that were analysed."""
    base = run.config.get("base_model")
    named = [run.about.get("model"), base and f"adapters on {_short_name(base)}"]
    components = list(run.about["components"])
    layers = {name.partition(".")[0] for name in components}
    heads = sum(".H" in name for name in components)
    parts = f"{counted(len(components), 'component')} ({counted(heads, 'head')}) in {counted(len(layers), 'layer')}"
    return "; ".join([*filter(None, named), parts])


def _outline(run: InterpretationResults) -> list[str]:
    finished = [stage for stage in names.STAGES if run.has(stage)]
    lines = [f"Run of {series_name(run)}, in {run.folder}"]
    if run.has(names.FIT):
        steps = run.about["steps"]
        lines.append(describe_model(run))
        lines.append(
            f"{counted(len(steps), 'checkpoint')} from step {steps[0]} to {steps[-1]}; "
            f"{run.about['settings']['features']:,} features"
        )
    return [*lines, f"Finished stages: {', '.join(finished) or 'none'}"]


def _leading(run: InterpretationResults) -> pd.DataFrame:
    learned = what_was_learned(run)
    table = learned.loc[learned["trusted"], ["name", "start", "end"]][:_ROWS_SHOWN]
    return table.set_axis(["learned", "from step", "to step"], axis=1)


def as_text(run: InterpretationResults) -> str:
    rows = [f"  steps {start} to {end}: {name}" for name, start, end in _leading(run).itertuples(index=False)]
    return "\n".join(_outline(run) + (["Learned:", *rows] if rows else []))


def as_html(run: InterpretationResults) -> str:
    title, *lines = map(escape, _outline(run))
    table = _leading(run)
    return f"<p><b>{title}</b><br>{'<br>'.join(lines)}</p>" + (table.to_html(index=False) if len(table) else "")
