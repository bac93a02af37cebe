"""The report's size, and how long it takes to open in Chromium, for a finished run and for that run enlarged.

python benchmarks/report_size.py RUN_DIR --out NEW_DIR [--features 16384] [--layers 12] [--heads 12]

The enlarged run repeats the features, and gives each new component a real one's edges with the features shuffled. The
report is compressed in small parts, so the repeats make it no smaller.
"""

import argparse
import json
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
from playwright.sync_api import sync_playwright
from scipy.sparse import hstack

from tdyn import Run, open_run
from tdyn.findings import linked_findings
from tdyn.report.page import render_report
from tdyn.run_folder.token_latents import TokenLatents


def enlarged(real: Run, features: int, layers: int, heads: int) -> Run:
    run, rng, count = open_run(real.folder), np.random.default_rng(0), real.codes.shape[1]
    copies = features // count
    names = [f"L{layer}.{part}" for layer in range(layers) for part in [*(f"H{n}" for n in range(heads)), "MLP"]]
    origins = rng.integers(len(real.layout.names), size=len(names))
    arrays = {
        name: each[:, origins]
        for name, each in real._fit.arrays.items()
        if name in ("variance", "error", "masked_error")
    }
    orders = [np.concatenate([rng.permutation(count) for _ in range(copies)]) for _ in names]
    for name in "presence", "strength":
        arrays[name] = np.stack(
            [real._fit.arrays[name][:, c, order] for c, order in zip(origins, orders, strict=True)], 1
        )

    def repeated(table: pd.DataFrame) -> pd.DataFrame:
        return pd.concat([table.assign(feature=table["feature"] + n * count) for n in range(copies)], ignore_index=True)

    kept = {name: getattr(real, name) for name in ("forecast", "scores", "predictions")}
    by_feature = "events", "effects", "feature_effects", "promoted", "labels"
    tables = {name: repeated(getattr(real, name)) for name in by_feature}
    code = TokenLatents(real.code.table, hstack([real.code.values] * copies, format="csr"))
    roles = real.roles.isel(component=origins).assign_coords(component=names)
    # The new components have no directions, so the changes and phrases are the real run's.
    vars(run).update(
        kept, **tables, roles=roles, learned_phrases=real.learned_phrases, changes_among=real.changes_among
    )
    vars(run._fit).update(arrays=arrays, about=real.about | {"components": dict.fromkeys(names, 1)})
    run._fit.code.token_latents = code
    return run


def measure(run: Run, out: Path) -> dict[str, float]:
    summary = json.loads((run.folder / "summary.json").read_bytes())
    findings = linked_findings(open_run(run.folder))
    out.mkdir(parents=True)
    started = time.perf_counter()
    (out / "report.html").write_text(render_report(run, summary, findings), encoding="utf-8")
    figures = {"write_seconds": time.perf_counter() - started, "mb": (out / "report.html").stat().st_size / 1e6}
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        started = time.perf_counter()
        page.goto((out / "report.html").resolve().as_uri())
        page.wait_for_selector("body[data-ready]")
        return figures | {"open_seconds": time.perf_counter() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--features", type=int, default=16384)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--heads", type=int, default=12)
    given = parser.parse_args()
    print(json.dumps(measure(open_run(given.run), given.out / "real")), flush=True)
    large = enlarged(open_run(given.run), given.features, given.layers, given.heads)
    print(json.dumps(measure(large, given.out / "enlarged")))


if __name__ == "__main__":
    main()
