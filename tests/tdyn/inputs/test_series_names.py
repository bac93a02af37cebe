"""Steps from the names of folders and revisions, and choosing among them."""

import numpy as np
import pytest

from tdyn import InputError
from tdyn.config.schema import CheckpointConfig, SeriesConfig
from tdyn.inputs.series.catalog import Catalog
from tdyn.inputs.series.checkpoints import find_series, steps_on_hand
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
    assert 0.2 < ratios.min() < ratios.max() < 1.3
    linear = choose_steps(PYTHIA, SeriesConfig(path="a/b", count=12, spacing="linear"), None)
    assert 7000 <= np.diff(linear).min() <= np.diff(linear).max() <= 19_000
    with pytest.raises(InputError, match=r"names step 500, .* the nearest is 512"):
        choose_steps(PYTHIA, SeriesConfig(path="a/b", steps=[500]), None)


@pytest.mark.parametrize("spacing", ["log", "linear"])
@pytest.mark.parametrize("count", [1, 2, 3, 8, 24])
@pytest.mark.parametrize("steps", [PYTHIA, np.random.default_rng(0).integers(1, 900, 150).cumsum().tolist()])
def test_growth_brings_back_no_checkpoint_and_seldom_drops_a_settled_one(steps, count, spacing):
    wanted, before, settled_drops = SeriesConfig(path="a/b", count=count, spacing=spacing), [], 0
    for end, newest in enumerate(steps, start=1):
        chosen = choose_steps(steps[:end], wanted, None)
        assert set(chosen) - set(before) == {newest}
        assert len(chosen) == min(count, end)
        settled_drops += len(set(before[:-1]) - set(chosen))
        before = chosen
    assert settled_drops <= 4 * count


def test_the_choice_up_to_a_cutoff_is_made_as_of_the_cutoff():
    wanted = SeriesConfig(path="a/b", count=6)
    then = choose_steps(PYTHIA[:20], wanted, None)
    for end in 20, 21, 50, 154:
        chosen = choose_steps(PYTHIA[:end], wanted, None, until=PYTHIA[19])
        assert (chosen[:6], chosen[-1]) == (then, PYTHIA[end - 1])


def test_further_steps_are_taken_in_and_change_no_other(tmp_path, caplog):
    for name in *range(100, 1001, 100), "300-final":
        (tmp_path / f"checkpoint-{name}").mkdir()
    wanted = SeriesConfig(path=str(tmp_path), count=2, skip=[400])
    assert steps_on_hand(wanted, Catalog()) == steps_on_hand(str(tmp_path), Catalog()) == set(range(100, 1001, 100))
    assert not caplog.messages
    assert [checkpoint.step for checkpoint in find_series(wanted, also=[300, 400, 450, 2000])] == [100, 300, 1000]


def test_a_named_step_may_have_been_deleted():
    assert choose_steps([300, 400], SeriesConfig(path="a/b", skip=[100]), None) == [300, 400]
    assert choose_steps([300, 400], SeriesConfig(path="a/b", steps=[100, 400]), None) == [400]
    assert choose_steps([100, 800, 900], SeriesConfig(path="a/b", skip=[300]), None) == [100, 800, 900]
    with pytest.raises(InputError, match="names step 350"):
        choose_steps([300, 400], SeriesConfig(path="a/b", skip=[350]), None)
    with pytest.raises(InputError, match="leave no checkpoint"):
        choose_steps([300, 400], SeriesConfig(path="a/b", steps=[100]), None)


@pytest.mark.parametrize(
    ("listed", "steps", "notices"),
    [
        (["/r/checkpoint-1000", "/r/checkpoint-200", "/r/step-3k"], [1000, 200, 3000], 0),
        (["lab/m@step1000", "lab/m@step0", "lab/m@step512"], [1000, 0, 512], 0),
        (["/r/global_step_10/actor/hf", "/r/global_step_5/actor/hf"], [10, 5], 0),
        (["/first/checkpoint-200", "/resumed/checkpoint-1000", "/resumed/checkpoint-600"], [200, 1000, 600], 0),
        (["lab/m-step-50K-105b", "lab/m-intermediate-step-240k-503b"], [50_000, 240_000], 0),
        (["lab/m@stage2-ingredient1-step10-tokens1B", "lab/m@stage1-step90-tokens9B"], [100, 90], 0),
        (["/r/checkpoint-150"], [150], 0),
        (["lab/m", "lab/m-Instruct"], [0, 1], 0),
        (["lab/Jupiter-7B", "lab/Jupiter-1B"], [0, 1], 0),
        (["lab/m@step1000", "lab/m"], [0, 1], 0),
        (["/a/checkpoint-500", "/b/checkpoint-500"], [0, 1], 0),
        (["/pretrained/checkpoint-4000", "/tuned/checkpoint-100"], [0, 1], 1),
        (["/r/base", "/r/checkpoint-1000", "/r/checkpoint-200"], [0, 1, 2], 1),
    ],
)
def test_listed_checkpoints_take_their_steps_from_their_names(listed, steps, notices, caplog):
    places = [(*entry.split("@"), None)[:2] for entry in listed]
    found = find_series([CheckpointConfig(path=path, revision=revision) for path, revision in places])
    assert [(each.step, (each.location, each.revision)) for each in found] == sorted(zip(steps, places, strict=True))
    assert len(caplog.messages) == notices
