"""What differs between a run's first and last checkpoints, by component.

python benchmarks/compare_pair.py RUN_DIR
"""

import sys

import numpy as np
import pandas as pd

import tdyn

if __name__ == "__main__":
    run = tdyn.open_run(sys.argv[1])
    steps, rows = run.presence["step"].values[[0, -1]], {}
    for name in run.layout.names:
        mask, strength = (each.sel(step=steps, component=name).values for each in (run.mask, run.strength))
        held = mask.all(0)
        before, after = (run.directions(step, name, masked=False)[held] for step in steps)
        lengths = np.linalg.norm(before, axis=1), np.linalg.norm(after, axis=1)
        rows[name] = {
            "kept": held.sum(),
            "on": (mask[1] & ~mask[0]).sum(),
            "off": (mask[0] & ~mask[1]).sum(),
            "cosine": pd.Series((before * after).sum(1) / lengths[0] / lengths[1]).median(),
            "length_ratio": pd.Series(lengths[1] / lengths[0]).median(),
            "strength_ratio": pd.Series(strength[1, held] / strength[0, held]).median(),
        }
    print(pd.DataFrame.from_dict(rows, orient="index").round(2).to_string())
