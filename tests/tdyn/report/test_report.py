"""The report in a real browser, and its plots as files."""

import csv
import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tdyn import plots
from tdyn.report.write_up import report_run
from tdyn.results.run import open_run
from tests.conftest import pipeline

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@contextmanager
def opened(folder):
    """It must raise no error, and ask for nothing."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(offline=True)
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on(
            "request", lambda request: request.url.startswith(("file:", "blob:", "data:")) or faults.append(request)
        )
        page.goto((folder / "report.html").as_uri())
        page.wait_for_selector("body[data-ready]")
        yield page
        assert faults == []


def draw_everything(page):
    for figure in page.locator("[data-figure]:visible, #feature-use").all():
        figure.evaluate("place => place.scrollIntoView()")
        figure.locator(".main-svg").first.wait_for()


def listed(page, count):
    expect(page.locator("#list li")).to_have_count(count)
    return [int(label) for label in page.locator("#list b").all_text_contents()]


def test_every_finding_leads_to_its_evidence(finished):
    summary = json.loads((finished.folder / "summary.json").read_text())
    assert any(
        text.startswith("sums joins the training mix after step 60. From step 60")
        for text in summary["findings"][: summary["leading_findings"]]
    )
    with opened(finished.folder) as page:
        assert page.locator("#leading li").count() == summary["leading_findings"] >= 5
        for link in page.locator("#leading a").all():
            link.click()
            expect(page.locator(link.get_attribute("href").split("?")[0] + " h2")).to_be_in_viewport()
        draw_everything(page)


def test_the_grid_follows_the_slider_and_lists_a_components_features(finished):
    with opened(finished.folder) as page:
        for at in 0, 3:
            page.locator("#step").fill(str(at))
            expect(page.locator("#grid button")).to_have_text([str(n) for n in finished.mask[at].sum("feature").values])
        page.locator("#grid button[title='L1.H0']").click()
        held, strength = (array.sel(step=90, component="L1.H0").values for array in (finished.mask, finished.strength))
        features = listed(page, int(held.sum()))
        assert sorted(features) == list(np.flatnonzero(held))
        assert features[0] == strength.argmax()


def test_features_are_searched_filtered_and_shown(finished):
    exact = [table.query("verdict == 'used'")["feature"] for table in (finished.effects, finished.feature_effects)]
    used = sorted({*exact[0], *exact[1]})
    spreading = sorted(set(finished.events.query("kind == 'spread'")["feature"]))
    with opened(finished.folder) as page:
        for control, value, wanted in (
            ("#verdict", "used", used),
            ("#event", "spread", spreading),
            ("#domain", "sums", list(np.flatnonzero(finished.domain_shares["sums"] > 0.5))),
        ):
            page.select_option(control, value)
            assert listed(page, len(wanted)) == wanted != []
            page.select_option(control, "")
        page.fill("#search", "LIKES")
        expect(page.locator("#list li").first).to_contain_text("likes")
        page.fill("#search", f"#{used[0]}")
        expect(page.locator("#feature-name")).to_have_text(f"Feature {used[0]}")
        best = finished.contexts(used[0], window=99).iloc[0]
        assert best["token"] in page.locator("#contexts .context").first.locator("mark").all_text_contents()
        promoted = finished.promoted[finished.promoted["feature"] == used[0]]["token"]
        assert page.locator("#promotes .token").all_text_contents() == list(promoted)
        draw_everything(page)
        drawn = page.evaluate("document.getElementById('feature-strength').data[0]")
        wanted = plots.feature_strength(finished, used[0]).data[0]
        np.testing.assert_allclose(drawn["z"], wanted.z, atol=0.25)
        assert drawn["text"] == wanted.text.tolist()


def test_probe_text_stays_text(series, tmp_path):
    probe = series / "probe.jsonl"
    attack = "</script><img/src=x>"
    text = probe.read_text().replace(" = ", f" {attack} ").replace('"facts"', json.dumps("=" + attack))
    probe.write_text(text)
    with opened(pipeline(series, tmp_path / "out").run().folder) as page:
        page.fill("#search", "<img")
        expect(page.locator("#list li").first).to_contain_text(attack)
        draw_everything(page)
        assert page.locator("img").count() == 0
        page.fill("#search", "")
        listed(page, 64)
        with page.expect_download() as download:
            page.click("#export")
        rows = list(csv.DictReader(download.value.path().read_text(encoding="utf-8-sig").splitlines()))
    assert "'=" + attack in {row["domain"] for row in rows}
    assert any(attack in "".join(json.loads(row["tokens"])) for row in rows)


def test_a_large_run_is_shown_in_less_detail(finished, tmp_path, monkeypatch):
    run = open_run(shutil.copytree(finished.folder, tmp_path / "out"))
    for name, value in {"_MOST_BYTES": 0, "_MOST_EDGE_STEPS": 0, "_LEAST_STEPS": 3}.items():
        monkeypatch.setattr(f"tdyn.report.page.{name}", value)
    report_run(run.folder)
    with opened(run.folder) as page:
        expect(page.locator("#model")).to_contain_text("show 3 of the checkpoints")
        expect(page.locator("#contexts .context")).to_have_count(2)
        draw_everything(page)


def test_a_fit_of_one_checkpoint_has_a_report(toy, tmp_path):
    with opened(pipeline(toy, tmp_path, "series=[checkpoint-150]", "exposure=").report().folder) as page:
        draw_everything(page)
        expect(page.locator("#use")).to_contain_text("No interventions were run")


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.pdf", b"%PDF")])
def test_a_plot_is_saved_for_a_paper(name, start, finished, tmp_path):
    plots.save(plots.timeline(finished), tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)
