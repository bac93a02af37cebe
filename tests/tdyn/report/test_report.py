"""What the report says, in a real browser."""

import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tdyn.findings import linked_findings
from tdyn.report.page.terms import TERMS, pattern
from tdyn.results.run import open_run
from tests.conftest import pipeline, written
from tests.tdyn.report.browser import check_evidence, draw_everything, drawn, opened, rendered, settled, visit


def test_the_first_screen_says_what_was_learned_when_and_where(page, toy, finished):
    assert toy.name in page.title()
    expect(page.locator("h1")).to_contain_text(toy.name)
    expect(page.locator("#about")).to_contain_text("6 components (4 heads) in 2 layers")
    picture = page.locator("[data-figure=mechanisms]")
    for mechanism in finished.mechanisms.itertuples():
        expect(picture.locator(".ytick", has_text=mechanism.name)).to_be_in_viewport()
        expect(picture.get_by_text(f"onset {mechanism.onset}")).to_be_in_viewport()
    expect(picture.get_by_role("button", name="sums")).to_be_in_viewport()
    last = finished.mechanisms.iloc[-1]
    picture.locator(".ytick text", has_text=last["name"]).click()
    expect(page.locator("#mechanism-name")).to_have_text(f"The {last['name']}")
    expect(page.locator("#mechanism-name")).to_be_in_viewport()


def test_a_mechanism_opens_to_its_features_effects_and_a_circuit_that_follows_the_slider(page, finished):
    links = finished.links.query("confirmed and step == 150")
    reading = finished.mechanisms.explode("components").merge(
        links, left_on=["task", "components"], right_on=["task", "target"], suffixes=("_of_mechanism", "")
    )
    link = reading.iloc[0]
    visit(page, f"#mechanisms?mechanism={link['mechanism']}")
    feature = link["features"][0]
    entry = page.locator("#mechanism-features > div").first
    expect(entry).to_contain_text(finished.labels["label"][feature])
    expect(entry.locator(".context").first).to_contain_text(finished.contexts(feature)["token"].iloc[0])
    effects = finished.mechanism_effects.query("mechanism == @link.mechanism and task == @link.task")
    (trace,) = [each for each in drawn(page, "#mechanism-course")["data"] if each["name"] == link["task"]]
    assert [each for each in trace["y"] if each is not None] == pytest.approx(effects["effect"].tolist())

    history = finished.links.merge(reading[:1][["task", "source", "target", "via"]]).set_index("step")
    arrow = page.locator(f".link[data-name='{link['source']} {link['target']} {link['via']}']")
    for at, step in enumerate(finished.about["steps"]):
        page.locator("#step").fill(str(at))
        expect(page.locator("#circuit-step")).to_have_text(str(step))
        held = sum(name == link["target"] for name, _ in finished.edges_of(link["mechanism"], step))
        expect(page.locator(f".node[data-name='{link['target']}'] text").last).to_have_text(re.compile(f"^{held} of"))
        said = float(arrow.locator("title").text_content().split(": ")[1].split()[0])
        assert said == pytest.approx(history["effect"][step], rel=0.05, abs=1e-4)
        assert (arrow.locator("path").first.get_attribute("stroke-dasharray") == "none") == history["confirmed"][step]
    assert history["confirmed"].nunique() == 2
    page.click("#mechanism-all")
    expect(page.locator("#list b")).to_have_text(list(map(str, link["features"])))


def test_changes_are_those_between_the_chosen_checkpoints_and_roles_follow_the_slider(page, finished):
    for before, after in (0, 150), (60, 90):
        page.select_option("#before", str(before))
        page.select_option("#after", str(after))
        wanted = finished.changes(before, after).query("change > 0")["feature"][:12]
        expect(page.locator("#changed a")).to_have_text(list(map(str, wanted)))
    page.select_option("#after", "30")
    expect(page.locator("#changed")).to_contain_text("the earlier one first")
    visit(page, "#model?measure=Role: previous&step=90")
    shown = list(map(float, page.locator("#grid button").all_text_contents()))
    np.testing.assert_allclose(shown, finished.roles.sel(view="previous", step=90), atol=0.006)


def test_a_term_is_explained_where_it_first_appears(page):
    explained = page.locator("dt:visible").all_text_contents()
    assert len(explained) == len(set(explained))
    assert {"feature", "mechanism", "edge", "link", "role"} < set(explained)
    seen = set()
    for section in page.locator("section").all():
        seen |= set(section.locator("dt:visible").all_text_contents())
        # A definition may lean on a later one, and the probe's own words are no terms.
        passages = section.locator(":is(p, li, th, caption):not(#list *, #promotes):visible").all_inner_texts()
        visible = re.sub(r"' \w+'", "", " ".join(passages))
        assert {term for term in TERMS if pattern(term).search(visible)} <= seen
    assert "edge" not in page.inner_text("#headline")
    expect(page.locator("dt:text-is('edge') + dd").last).to_contain_text("no connection between components")


def test_every_finding_leads_to_its_numbers_and_sets_no_other_filter(page, finished):
    findings = linked_findings(finished)
    summary = json.loads((finished.folder / "summary.json").read_text())
    assert page.locator("#headline, #leading li").count() == summary["leading_findings"] >= 5
    check_evidence(page, findings)

    def follow(opening):
        visit(page, "#findings")
        page.locator(".finding", has_text=opening).get_by_role("link").click()
        settled(page)

    follow("sums joins the training mix after step 60. From step 60")
    assert [(each["x0"], each["x1"]) for each in drawn(page, "[data-figure=timeline]")["layout"]["shapes"]] == [(2, 5)]
    follow("features of sums present at")
    expect(page.locator("#task")).to_have_value("loss:sums")
    follow("the mask changes most")
    expect(page.locator("#count")).to_have_text("64 features.")
    follow("features of sums hold")
    expect(page.locator("#domain")).to_have_value("sums")
    page.click("#clear")
    expect(page.locator("#count")).to_have_text("64 features.")


def test_a_domain_or_a_kind_has_one_colour_and_the_forecast_its_own(page, finished):
    def colours(name):
        traces = drawn(page, f"[data-figure={name}]")["data"]
        return {each["name"].removeprefix("loss:"): each.get("line", each.get("marker"))["color"] for each in traces}

    timeline = colours("timeline")
    for name in "domain_edges", "event_counts", "task_losses", "loss_recovered":
        own = colours(name)
        assert (shared := own.keys() & timeline.keys())
        assert all(own[each] == timeline[each] for each in shared)
        assert len(set(own.values())) == len(own)
    (bars,) = drawn(page, "[data-figure=baselines]")["data"]
    assert bars["marker"]["color"].count(bars["marker"]["color"][bars["y"].index("<b>the forecast</b>")]) == 1
    draw_everything(page)


def test_heads_have_a_panel_of_their_own_with_intervals_and_their_findings_have_evidence(browser, edited):
    run, folder = edited
    with opened(browser, folder, "#use?task=loss:sums") as page:
        figure = drawn(page, "[data-task='loss:sums'] figure")
        traces = {trace["name"]: trace for trace in figure["data"]}
        assert all(trace["yaxis"] == ("y" if ".H" in name else "y2") for name, trace in traces.items())
        assert figure["layout"]["xaxis2"]["title"]["text"] == "step"
        last = run.onsets.query("task == 'loss:sums'").set_index("component")
        for name in "L1.H0", "L0.MLP":
            assert traces[name]["y"][-1] + traces[name]["error_y"]["array"][-1] == pytest.approx(last["high"][name])
        check_evidence(page, linked_findings(run), about="matters most|birth")


def test_forecast_onsets_are_shown_with_their_intervals_and_basis(browser, edited):
    run, folder = edited
    with opened(browser, folder) as page:
        rows = page.locator("#onset-forecast tr:has(td)")
        expect(rows).to_have_count(len(run.onset_forecast))
        expect(rows.filter(has_text="induction").locator("td")).to_have_text(
            ["default", "induction", "2400", "0.8125", "1234 (988 to 1502)", "L1.H1 L1.H0", "copy", "pilots"]
        )
        assert "nan" not in page.inner_text("#forecasts").lower().split()
        check_evidence(page, linked_findings(run), about="role `induction` forms")


def test_a_large_run_is_shown_in_less_detail_and_says_that_its_steps_are_uneven(
    browser, finished, tmp_path, monkeypatch
):
    for name, value in {"_MOST_BYTES": 0, "_MOST_EDGE_STEPS": 0, "_LEAST_STEPS": 3, "_MOST_EDGE_PAIRS": 0}.items():
        monkeypatch.setattr(f"tdyn.report.page.render.{name}", value)
    with opened(browser, rendered(finished, tmp_path)) as page:
        expect(page.locator("#model")).to_contain_text("show 3 of the checkpoints")
        expect(page.locator("#before option")).to_have_text(["0", "150"])
        expect(page.locator("#contexts .context")).to_have_count(2)
        axis = drawn(page, "#feature-use")["layout"]["xaxis"]
        assert axis["title"]["text"] == "step (not to scale: checkpoints are 60 to 90 steps apart)"
        first, middle, _ = map(int, axis["categoryarray"])
        visit(page, f"#features?component=L1.H1&event=spread&step={middle - 30}")
        expect(page.locator("#step-name")).to_have_text(str(middle))
        spread = finished.events.query(f"kind == 'spread' and {first} < step <= {middle}").explode("components")
        wanted = sorted(set(spread.query("components == 'L1.H1'")["feature"]))
        assert list(map(int, page.locator("#list b").all_text_contents())) == wanted != []
        check_evidence(page, linked_findings(finished), about="at about step")


@pytest.mark.parametrize("steps", ["checkpoint-150", "checkpoint-0, checkpoint-150"], ids=["one", "two"])
def test_a_fit_with_no_lineage_or_interventions_has_a_report(steps, browser, toy, tmp_path):
    run = pipeline(toy, tmp_path, f"series=[{steps}]", "exposure=").report()
    with opened(browser, run.folder) as page:
        expect(page.locator("h1")).to_contain_text("checkpoint-150")
        expect(page.locator("#mechanisms")).to_contain_text("Mechanisms were not sought")
        expect(page.locator("#use")).to_contain_text("No interventions were run")
        expect(page.locator("#feature-verdict")).to_be_empty()
        assert (page.locator("#changed a").count() > 0) == ("," in steps)
        check_evidence(page, linked_findings(run))
        draw_everything(page)


def test_minimal_pairs_and_stored_forecasts_have_a_report(browser, toy, out, tmp_path):
    pairs = [
        {"sentence_good": f"the {noun}s near the dog {verb} .", "sentence_bad": f"the {noun}s near the dog {verb}s ."}
        for noun in ("cat", "bird", "king", "poet")
        for verb in ("run", "sing", "wait", "jump")
    ]
    path = written(tmp_path, "agreement.jsonl", "\n".join(map(json.dumps, pairs)))
    analysis = pipeline(toy, out, f"tasks=[{path}]", "forecast.until=120", "forecast.steps=[150]")
    analysis.intervene()
    analysis.forecast()
    run = open_run(out)
    with opened(browser, out) as page:
        expect(page.locator("#task option")).to_have_text(["agreement"])
        accuracy = run.losses["accuracy"].iloc[-1]
        expect(page.locator(".finding", has_text="Accuracy on agreement")).to_contain_text(f"{accuracy:.1%}")
        score = run.outcome_scores.query("model == 'default'").iloc[0]
        row = page.locator("#forecasts tr", has_text=score["forecast"]).first
        expect(row).to_contain_text(f"{score['skill_over_last_strength']:.3f}")
        check_evidence(page, linked_findings(run), about="agreement|stored forecast")
        draw_everything(page)
