"""Recovery of planted features and masks: 64 features, 16 components, 10 checkpoints.

python benchmarks/planted.py [FIRST_SEED]
"""

import sys

import crosscoders
from crosscoders.planted import plant, score_recovery

if __name__ == "__main__":
    first = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    for strengths in "gap", "hump":
        for seed in range(first, first + 5):
            planted = plant(strengths=strengths, seed=seed)
            recovery = score_recovery(planted, crosscoders.fit(planted.checkpoints, features=64, active=4))
            print(f"{strengths} seed {seed}: features {recovery.features:.3f}, mask F1 {recovery.mask_f1:.3f}")
