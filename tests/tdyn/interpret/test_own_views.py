import json

import pytest

from tdyn import InputError
from tdyn.interpret.views import Views
from tests.conftest import pipeline, redone, written


def test_a_function_adds_a_view_and_redoes_only_the_labels(series, out):
    written(series, "views.py", "def parity(table):\n    return table['token_id'].shift(3, fill_value=0) % 2\n")
    changed = pipeline(series, out, "views={parity: 'views.py:parity'}")
    assert {name.split("/")[0] for name in redone(out, changed.fit)} == {"labels"}
    assert changed.fit().roles["view"].values[-1] == "parity"


def test_a_column_of_the_probe_is_a_view(series, tmp_path):
    rows = [json.loads(line) for line in (series / "probe.jsonl").read_text().splitlines()]
    rows = [{"text": row["text"], "meta": {"skill": row["domain"]}} for row in rows]
    written(series, "probe.jsonl", "\n".join(map(json.dumps, rows)))
    analysis = pipeline(series, tmp_path / "out", "exposure=", "tasks=[]", "views={skill: meta.skill}")
    run = analysis.fit()
    assert run.roles["view"].values[-1] == "skill"
    view = Views.from_config(analysis.config, analysis.source).shared[-1]
    said = {view.say([key]) for key in view.keys[run.code.table["token"] == " likes"]}
    assert said == {"skill is facts"}


@pytest.mark.parametrize(
    ("views", "message"),
    [
        ("{mine: author}", "author"),
        ("{token: domain}", "a view called 'token' already"),
        ("{mine: 'views.py:broken'}", "the view 'mine' failed: KeyError"),
        ("{mine: 'views.py:absent'}", "absent"),
    ],
)
def test_a_faulty_view_is_refused_before_any_checkpoint_is_run(views, message, series, tmp_path):
    written(series, "views.py", "def broken(table):\n    return table['colour']\n")
    with pytest.raises(InputError, match=message):
        pipeline(series, tmp_path / "out", f"views={views}").fit()
    assert not (tmp_path / "out" / "extract").exists()
