import pytest

from tdyn import InputError, plots
from tests.tdyn.report.browser import CHROMIUM


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.pdf", b"%PDF")])
def test_a_plot_is_saved_for_a_paper(name, start, finished, tmp_path):
    plots.save(plots.timeline(finished), tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_every_birth_is_counted_in_each_of_its_components(finished):
    births = finished.events.query("kind == 'birth'")
    assert plots.births_by_component(finished).data[0].z.sum() == births["components"].map(len).sum()


def test_an_unknown_task_or_mechanism_is_named(finished):
    with pytest.raises(InputError, match="no task 'loss:latin'"):
        plots.component_effects(finished, "loss:latin")
    with pytest.raises(InputError, match="no mechanism 99"):
        plots.mechanism_course(finished, 99)
