import json

import pytest

from tdyn import open_run
from tests.conftest import pipeline


def test_a_run_shows_what_it_is_of_and_what_was_learned(toy, finished):
    mechanism = finished.mechanisms.iloc[0]
    for shown in repr(finished), finished._repr_html_():
        for part in toy.name, "6 checkpoints from step 0 to 150; 64 features", "intervene", mechanism["name"]:
            assert part in shown
    assert f"steps {mechanism['start']} to {mechanism['end']}: {mechanism['name']}" in repr(finished)


def test_a_run_with_no_fit_shows_how_far_it_is(toy, tmp_path):
    run = pipeline(toy, tmp_path, "series=[checkpoint-0]", "exposure=").extract()
    assert repr(run).endswith("Finished stages: extract")
    assert "<table" not in run._repr_html_()


@pytest.mark.parametrize(
    ("series", "name"),
    [
        ("EleutherAI/pythia-70m", "EleutherAI/pythia-70m"),
        ({"path": "/data/sweep/<b>"}, "sweep/&lt;b&gt;"),
        ([{"path": "org/base"}, {"path": "/tuned"}], "org/base to tuned"),
    ],
)
def test_a_series_and_its_model_are_named(series, name, out):
    for path, change in (
        (out / "run.json", lambda stored: stored["config"].update(series=series)),
        (out / "fit" / "fit.json", lambda stored: stored.update(model="GPTNeoXForCausalLM")),
    ):
        stored = json.loads(path.read_text())
        change(stored)
        path.write_text(json.dumps(stored))
    shown = open_run(out)._repr_html_()
    assert f"Run of {name}," in shown
    assert "GPTNeoXForCausalLM; 6 components" in shown
