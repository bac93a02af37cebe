import pandas as pd
import pytest

from tdyn.causal_findings import describe_leading_head
from tdyn.domains import domain_features
from tdyn.usage import component_onsets


@pytest.mark.parametrize(
    ("effects", "wholes", "ending"),
    [
        ([0.0, 0.1, 0.8], [0.01, 0.1, 1.0], "reach half their effect at step 2"),
        ([0.05, 0.1, 0.8], [1.0, 1.0, 1.0], "carry 80% of that"),
        ([0.7, 0.7, 0.8], [1.0, 1.0, 1.0], "from the first checkpoint"),
        ([0.7, 0.7, 0.8], [float("nan"), 1.0, 1.0], "carry 80% of that"),
        ([0.0, 0.0, 0.1], [0.0, 0.0, 1.0], "does not capture it"),
    ],
)
def test_an_onset_is_claimed_only_where_the_head_was_captured(effects, wholes, ending):
    coverage = pd.DataFrame({"step": range(3), "component": "L1.H0", "effect": effects, "whole": wholes})
    onsets = component_onsets(coverage.assign(task="loss", coverage=coverage["effect"] / coverage["whole"]))
    assert describe_leading_head(onsets, coverage["step"]).endswith(ending)


def test_a_slight_lean_to_one_of_two_domains_does_not_count():
    shares = pd.DataFrame({"a": [0.55, 0.9], "b": [0.45, 0.1]})
    assert domain_features(shares).to_numpy().tolist() == [[False, False], [True, False]]
