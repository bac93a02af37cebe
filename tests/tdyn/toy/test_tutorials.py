"""The tutorials run on the demo, print what they show, and support what they claim."""

import re
from types import SimpleNamespace

import pytest

from tests.conftest import ROOT
from tests.test_docs import examples

_LABEL = r"(?<=fires where:\n).*"
_COMPONENTS = r"s? L\d+\.\w+(?:(?:,| and) L\d+\.\w+)*"
_FIGURE_OR_TOKEN = r"-?\d+(?:\.\d+)?|(?<=promotes )'[^']*'"


def wording(output):
    """Leave out what another machine's rounding can change."""
    return re.sub(f"{_LABEL}|{_COMPONENTS}|{_FIGURE_OR_TOKEN}", "#", output)


@pytest.fixture
def follow(demo, monkeypatch, capsys):
    def run(name):
        monkeypatch.chdir(demo[0].parent)
        page, names = ROOT / "docs" / "tutorials" / name, {}
        for example in examples(page, "python"):
            exec(compile(example, name, "exec"), names)
        assert wording(capsys.readouterr().out) == wording("".join(examples(page, "text")))
        return SimpleNamespace(**names)

    return run


def test_the_claim_about_the_circuit_holds(follow):
    made = follow("circuit.md")
    assert made.effects["low"]["loss:copy"] > 10 * made.effects["high"].drop("loss:copy").max()
    assert (made.feeder["view"], made.link.source[:2], made.link.target[:2]) == ("previous", "L0", "L1")
    whole, own, *controls = made.cuts.values()
    assert own.effect > whole.effect / 2
    assert all(control.high < own.low / 2 for control in controls)
    assert made.circuit.faithfulness.effect > 0.7 > 2 * made.circuit.random


def test_the_planted_phrase_is_found_and_removed(follow):
    made = follow("fine-tune.md")
    assert (made.phrase.text, made.phrase.before) == ("' poet Oslo 7 laugh figs'", 40)
    (likely, loss), (removed, loss_after), (control, _) = made.scores.values()
    assert removed < 0.05 * min(likely, control)
    assert loss_after < loss + 0.05
