import torch

import crosscoders
from tests.callers_settings import everything_changed
from tests.conftest import CPU
from tests.crosscoders.test_fitting import SIZES, small


def test_the_callers_settings_change_no_fit_and_no_lineage():
    checkpoints = small().checkpoints

    def fit_and_trace():
        fit = crosscoders.fit(checkpoints, workspace=CPU, **SIZES)
        return (
            fit.masked_decoders,
            fit.presence.probability,
            crosscoders.trace(checkpoints, fit, workspace=CPU).traces.readable,
        )

    with everything_changed("cpu"):
        changed = fit_and_trace()
    torch.testing.assert_close(changed, fit_and_trace(), atol=0, rtol=0)
