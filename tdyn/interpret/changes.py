"""Changes: the features whose writes differ most between two checkpoints."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from tdyn.run_folder.fit_files import StoredFit


def edge_changes(fit: StoredFit, before: int, after: int):
    indices = [fit.steps.index(step) for step in (before, after)]
    strength = fit.arrays["strength"][indices].clip(0)
    cosine = np.zeros(strength.shape[1:], np.float32)
    for component, name in enumerate(fit.layout.names):
        old, new = (fit.directions(step, name, masked=False) for step in (before, after))
        cosine[component] = (old * new).sum(1) / (np.linalg.norm(old, axis=1) * np.linalg.norm(new, axis=1)).clip(1e-30)
    return strength, cosine
