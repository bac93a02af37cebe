"""Steps from the names of folders and revisions, and choosing among them."""

import numpy as np
import pytest

from tdyn import InputError
from tdyn.config.schema import SeriesConfig
from tdyn.inputs.series.names import choose_steps, number_names

PYTHIA = [0, *(2**power for power in range(10)), *range(1000, 143_001, 1000)]
OLMO_2 = ["main", "stage1-step150-tokens1B", "stage1-step9000-tokens38B"]
OLMO_2 += [f"stage2-ingredient{run}-step{step}-tokens5B" for run in (1, 2) for step in (1000, 11931)]


@pytest.mark.parametrize(
    ("names", "patterns", "steps"),
    [
        (["checkpoint-1000", "checkpoint-200", "step-30", "logs", "tmp-checkpoint-1200"], [], [30, 200, 1000]),
        (["step10000-tokens41B", "step2000-tokens8B", "main"], [], [2000, 10000]),
        (["global_step10000", "global_step2000"], [], [2000, 10000]),
        (["ckpt_010", "ckpt_000", "iter_0000002", "Step_3k"], [], [0, 2, 10, 3000]),
        (["step-500M", "step-1B", "step-1.5k", "step-2000"], [], [1500, 2000, 5 * 10**8, 10**9]),
        (["checkpoint-500", "checkpoint-500b"], [], [500]),
        (["step1k_hf", "step20_hf", "step3x_hf"], [], [20, 1000]),
        (["epoch=0-step=500", "epoch=1-step=1000"], [], [500, 1000]),
        (["gpt2-step-20-hf", "gpt2-step-3-hf"], [], [3, 20]),
        (["stage1-step-40000", "stage2-step-80000", "lc-4k-to-32k-step-4000"], [], [40000, 80000]),
        (OLMO_2, ["stage1-*", "stage2-ingredient2-*"], [150, 9000, 10000, 20931]),
        (["stage1-step0", "stage1-step90", "stage2-step0", "stage2-step10"], [], [0, 90, 100]),
    ],
)
def test_names_give_steps_in_numeric_order(names, patterns, steps):
    assert list(number_names(names, patterns, "here")) == steps


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["checkpoint-200", "step200"], "have the same step"),
        (["stage1-step200", "stage1-step-200"], "have the same step"),
        (OLMO_2, "parallel runs.*series.match"),
        (["a-step1", "b-step2"], "parallel runs"),
        (["final", "best"], "no checkpoints named checkpoint-N.*best, final"),
    ],
)
def test_names_that_give_no_one_series_are_refused(names, message):
    with pytest.raises(InputError, match=message):
        number_names(names, [], "here")


def test_a_numbered_name_that_is_left_out_is_reported(caplog):
    assert list(number_names(["checkpoint-100", "checkpoint-300-final", "logs"], [], "here")) == [100]
    assert caplog.messages[-1].endswith(": checkpoint-300-final")


@pytest.mark.parametrize("count", [1, 2, 24, 100, 153])
def test_a_choice_has_as_many_as_asked_with_both_ends(count):
    chosen = choose_steps(PYTHIA, SeriesConfig(path="a/b", count=count), None)
    assert (len(set(chosen)), chosen[-1], chosen) == (count, 143_000, sorted(chosen))
    assert count == 1 or chosen[0] == 0


def test_a_choice_is_evenly_spaced():
    ratios = np.diff(np.log2(choose_steps(PYTHIA, SeriesConfig(path="a/b"), 24)[1:]))
    assert 0.2 < ratios.min() < ratios.max() < 1.1
    linear = choose_steps(PYTHIA, SeriesConfig(path="a/b", count=12, spacing="linear"), None)
    assert set(np.diff(linear)) == {13000}
    with pytest.raises(InputError, match=r"names step 500, .* the nearest is 512"):
        choose_steps(PYTHIA, SeriesConfig(path="a/b", steps=[500]), None)
