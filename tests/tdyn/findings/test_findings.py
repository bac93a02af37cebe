import pandas as pd
import pytest

from tdyn.findings.arrivals import sudden_falls
from tdyn.findings.use import describe_head
from tdyn.inputs.exposure.table import Exposure, mix_changes
from tdyn.inputs.probe.domains import domain_features
from tdyn.results.derived.effects import component_onsets


@pytest.mark.parametrize(
    ("effects", "wholes", "ending"),
    [
        ([0.0, 0.1, 0.8], [0.01, 0.1, 1.0], "half their effect, is step 2"),
        ([0.05, 0.1, 0.8], [1.0, 1.0, 1.0], "carry 80% of that"),
        ([0.7, 0.7, 0.8], [1.0, 1.0, 1.0], "from the first checkpoint"),
        ([0.7, 0.7, 0.8], [float("nan"), 1.0, 1.0], "carry 80% of that"),
        ([0.0, 0.0, 0.1], [0.0, 0.0, 1.0], "does not capture it"),
    ],
)
def test_an_onset_is_claimed_only_where_the_head_was_captured(effects, wholes, ending):
    coverage = pd.DataFrame({"step": range(3), "component": "L1.H0", "effect": effects, "whole": wholes})
    onsets = component_onsets(
        coverage.assign(task="loss", coverage=coverage["effect"] / coverage["whole"]), coverage["step"].tolist()
    )
    assert describe_head(onsets.iloc[0], pd.Index(coverage["step"]), False).endswith(ending + ".")


def test_a_slight_lean_to_one_of_two_domains_does_not_count():
    shares = pd.DataFrame({"a": [0.55, 0.9], "b": [0.45, 0.1]})
    assert domain_features(shares).to_numpy().tolist() == [[False, False], [True, False]]


@pytest.mark.parametrize(
    ("shares", "changes"),
    [
        ([0, 0, 0, 1, 1, 1], [(300, True)]),
        ([0, 0, 1, 1, 0, 0], [(200, True), (400, False)]),
        ([0, 0.01, 0, 0, 0.01, 0], []),
        ([1, 1, 0, 0, 1, 1], [(200, False), (400, True)]),
        ([1] * 6, []),
        ([0] * 6, []),
    ],
)
def test_a_rare_domain_is_not_said_to_come_and_go(shares, changes):
    assert mix_changes(pd.Series(shares, range(100, 700, 100))) == changes


def test_a_change_of_mix_keeps_its_step_in_a_long_run():
    table = pd.DataFrame({"step": [2001, 100_003, 143_000], "a": [1, 0.5, 1], "b": [0, 0.5, 0]})
    assert mix_changes(Exposure(table).course([0, 143_000])["b"]) == [(2001, True), (100_003, False)]


def test_a_fall_is_sudden_only_if_it_is_new_and_the_tasks_own():
    curves = {"late": [7, 5, 4.9, 3, 2.9], "steady": [7, 5, 4, 3.9, 3.8], "other": [7, 5, 4, 3.9, 3.8]}
    losses = pd.DataFrame(curves).rename_axis("step").melt(var_name="task", value_name="loss", ignore_index=False)
    losses = losses.reset_index().assign(accuracy=float("nan")).eval("low = loss - 0.1\nhigh = loss + 0.1")
    assert sudden_falls(losses) == [("late", 2, 3)]
    assert sudden_falls(pd.concat([losses[:5].assign(task=name) for name in curves])) == []
