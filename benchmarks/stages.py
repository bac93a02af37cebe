"""The time of every stage, through the command line or through Python.

python benchmarks/stages.py CONFIG --out NEW_DIR [--through python] [--stages fit lineage] [--set a.b=value]
"""

import json
import time

from timing import job_parser, overrides, timed_command

STAGES = ["check", "extract", "fit", "lineage", "intervene", "forecast", "report", "run"]
"""After the others, `run` has only its few cutoffs of the backtest left to do."""


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("--through", choices=["cli", "python"], default="cli")
    parser.add_argument("--stages", nargs="+", default=STAGES)
    given = parser.parse_args()
    if given.through == "python":
        from tdyn import Pipeline, load_config

        pipeline = Pipeline(load_config(given.config, given.set), given.out, progress=False)
    for stage in given.stages:
        if given.through == "python":
            started = time.perf_counter()
            getattr(pipeline, stage)()
            figures = {"seconds": round(time.perf_counter() - started, 1)}
        else:
            figures = timed_command(stage, given.config, "--out", given.out, *overrides(given.set))
        print(json.dumps({"stage": stage} | figures), flush=True)


if __name__ == "__main__":
    main()
