"""Finding and reading features in the report, by mouse and by keyboard."""

import csv
import json

import numpy as np
from playwright.sync_api import expect

from tdyn import plots
from tests.conftest import pipeline
from tests.tdyn.report.browser import draw_everything, drawn, listed, opened, settled, visit


def choose(page, feature):
    page.click(f"#list button[value='{feature}']")
    expect(page.locator("#feature-name")).to_have_text(f"Feature {feature}")


def saved(page, button):
    with page.expect_download() as download:
        button.click()
    return download.value


def saved_rows(page):
    path = saved(page, page.locator("#export")).path()
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_choices_are_in_the_address(page, browser, finished):
    for feature in 2, 5, 9:
        choose(page, feature)
    page.go_back()
    expect(page.locator("#feature-name")).to_have_text("Feature 5")
    expect(page.locator("#feature-name")).to_be_in_viewport()
    choices = {"#domain": "sums", "#task": "loss:sums", "#measure": "Births", "#before": "30", "#component": "L0.MLP"}
    for control, value in choices.items():
        page.select_option(control, value)
    page.locator("#step").fill("2")
    settled(page)
    feature = page.locator("#list b").last.text_content()
    choose(page, feature)
    with opened(browser, finished.folder, "#" + page.url.partition("#")[2]) as elsewhere:
        expect(elsewhere.locator("#feature-name")).to_have_text(f"Feature {feature}")
        expect(elsewhere.locator("#feature-name")).to_be_in_viewport()
        assert {control: elsewhere.input_value(control) for control in choices} == choices
        assert elsewhere.text_content("#list") == page.text_content("#list")
    for unknown in "64", "-1", "cat":
        visit(page, f"#features?feature={unknown}")
        expect(page.locator("#feature")).to_have_text(
            f"There is no feature {unknown}: they are 0 to 63", use_inner_text=True
        )


def test_the_grid_follows_the_slider_and_a_chosen_feature_stays_and_comes_into_view(page, finished):
    for at in 0, 3:
        page.locator("#step").fill(str(at))
        expect(page.locator("#grid button")).to_have_text([str(n) for n in finished.mask[at].sum("feature").values])
    page.locator("#grid button[title='L1.H0']").click()
    held, strength = (array.sel(step=90, component="L1.H0").values for array in (finished.mask, finished.strength))
    features = listed(page, int(held.sum()))
    assert sorted(features) == list(np.flatnonzero(held))
    assert features[0] == strength.argmax()

    at_first = finished.mask.sel(step=0, component="L1.H0").values
    newcomer = next(each for each in features[1:] if not at_first[each])
    page.locator("#feature-use").evaluate("place => place.scrollIntoView({ block: 'center' })")
    expect(page.locator("#feature-name")).not_to_be_in_viewport()
    page.locator(f"#list button[value='{newcomer}']").evaluate("button => button.click()")
    expect(page.locator("#feature-name")).to_be_in_viewport()
    for at, mask in (0, at_first), (3, held):
        page.locator("#step").fill(str(at))
        listed(page, int(mask.sum()))
        expect(page.locator("#feature-name")).to_have_text(f"Feature {newcomer}")


def test_a_cell_of_births_lists_and_saves_just_those(browser, edited):
    run, folder = edited
    births = run.events.query("kind == 'birth'")
    cells = births.explode("components").groupby(["step", "components"])["feature"].agg(sorted)
    step, component = cells.map(len).idxmax()
    born = cells[step, component]
    assert 1 < len(born) < births["feature"].nunique()
    with opened(browser, folder, f"#model?measure=Births&step={step}") as page:
        cell = page.locator(f"#grid button[title='{component}']")
        expect(cell).to_have_text(str(len(born)))
        cell.click()
        assert listed(page, len(born)) == born
        expect(page.locator("#event")).to_have_value("birth")
        rows = saved_rows(page)
        assert [(int(row["feature"]), int(row["step"])) for row in rows] == [(feature, step) for feature in born]
        assert all(component in json.loads(row["components"]) for row in rows)
        page.select_option("#component", "")
        expect(page.locator("#count")).to_have_text(
            f"{births['feature'].nunique()} features with {len(births)} birth events."
        )
        page.click("#clear")
        listed(page, 64)
        holders = run.mask.sel(step=step).to_pandas()
        for row in saved_rows(page):
            assert json.loads(row["components"]) == holders.index[holders[int(row["feature"])]].tolist()


def test_a_verdict_has_its_task_and_step(page, finished):
    edges, wholes = finished.effects, finished.feature_effects

    def features(query):
        return {*edges.query(query)["feature"], *wholes.query(query)["feature"]}

    used = features("verdict == 'used' and step == 150")
    earlier = features("verdict == 'used'") - used
    undecided = features("verdict == 'undecided' and step == 150") - used - earlier
    for verdict, wanted, start in (
        ("used", used, "Used at step 150"),
        ("used earlier", earlier, "Last found used at step"),
        ("undecided", undecided, "Undecided at step 150"),
    ):
        page.select_option("#verdict", verdict)
        assert listed(page, len(wanted)) == sorted(wanted) != []
        said = page.text_content("#feature-verdict")
        step, task = said.split("step ")[1].split()[0].strip(":."), said.split(" on ")[1].split(".")[0]
        assert said.startswith(start)
        assert min(wanted) in features(f"step == {step} and task == '{task}' and verdict == '{verdict.split()[0]}'")


def test_a_merged_feature_says_where_it_went_and_bytes_are_named(browser, edited):
    run, folder = edited
    with opened(browser, folder, "#features?feature=9") as page:
        expect(page.locator("#feature-plots")).to_be_hidden()
        page.locator("#feature-fate").get_by_role("link", name="feature 5").click()
        expect(page.locator("#feature-name")).to_have_text("Feature 5")
        number = run.code.table["token_id"][run.code.table["token"] == " \ufffd\ufffd"].iloc[0]
        page.fill("#search", "⟨bytes")
        expect(page.locator("#list li").first).to_contain_text(f" ⟨bytes #{number}⟩")
        expect(page.locator("#contexts")).to_contain_text(f" ⟨bytes #{number}⟩")
        assert "\ufffd" not in page.inner_text("main")
        page.fill("#search", "nearby")  # it is the two tokens " nea" and "rby"
        settled(page)
        expect(page.locator("#contexts")).to_contain_text("nearby")


def test_features_are_searched_filtered_and_shown(page, finished):
    spreading = sorted(set(finished.events.query("kind == 'spread'")["feature"]))
    for control, value, wanted in (
        ("#event", "spread", spreading),
        ("#domain", "sums", list(np.flatnonzero(finished.domain_shares["sums"] > 0.5))),
    ):
        page.select_option(control, value)
        assert listed(page, len(wanted)) == wanted != []
        page.select_option(control, "")
    page.fill("#search", "LIKES")
    expect(page.locator("#list li").first).to_contain_text("likes")
    page.fill("#search", "zebra")
    expect(page.locator("#count")).to_contain_text("0 features. The search looks at")

    feature = int(finished.effects.query("verdict == 'used'")["feature"].min())
    page.fill("#search", f"#{feature}")
    expect(page.locator("#feature-name")).to_have_text(f"Feature {feature}")
    best = finished.contexts(feature, window=99).iloc[0]
    assert best["token"] in page.locator("#contexts .context").first.locator("mark").all_text_contents()
    promoted = finished.promoted[finished.promoted["feature"] == feature]["token"]
    assert page.locator("#promotes .token").all_text_contents() == list(promoted)
    (strength,), wanted = drawn(page, "#feature-strength")["data"], plots.feature_strength(finished, feature).data[0]
    np.testing.assert_allclose(strength["z"], wanted.z, atol=0.25)
    assert strength["text"] == wanted.text.tolist()


def test_a_highlighted_word_finds_its_feature(page, finished):
    for feature in range(64):
        visit(page, f"#features?feature={feature}")
        known = {*finished.code.usual_tokens(feature), *page.locator("#promotes .token").all_text_contents()}
        if words := set(page.locator("#contexts mark").all_text_contents()) - known:
            break
    page.fill("#search", min(words))
    settled(page)
    assert str(feature) in page.locator("#list b").all_text_contents()


_FOCUS = """() => {
  const focused = document.activeElement, box = focused.getBoundingClientRect();
  focused.dataset.visited = "";
  const isClear = focused.closest("nav") || box.bottom > document.querySelector("nav").offsetHeight + 8;
  return { ended: focused === document.body, seen: Boolean(isClear) && box.top < innerHeight, html: focused.outerHTML };
}"""


def test_the_keyboard_reaches_every_control_in_view(page):
    page.locator("figcaption button").last.focus()
    while not (focus := page.evaluate(_FOCUS))["ended"]:  # backwards, where the bar can hide the focus
        assert focus["seen"], focus["html"]
        page.keyboard.press("Shift+Tab")
    missed = ":is(a[href], button, input, select, summary):not([data-visited], #list *, #grid *):visible"
    assert page.locator(missed).all_inner_texts() == []

    page.focus("#export")
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator("#feature-name")).to_have_text("Feature 1")
    page.keyboard.press("Tab")
    expect(page.locator("#feature :focus")).to_have_count(1)
    page.locator("#grid button").first.focus()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#grid button[title='L1.H0']")).to_be_focused()

    page.locator("nav a", has_text="Use").press("Enter")
    settled(page)
    page.keyboard.press("Tab")
    expect(page.locator("#task")).to_be_focused()
    legend = page.locator("[data-figure=task_losses]").first.get_by_role("button", name="loss:sums")
    legend.press("Enter")
    expect(legend).to_have_attribute("aria-pressed", "false")
    traces = drawn(page, "[data-figure=task_losses]")["data"]
    assert [each["name"] for each in traces if each.get("visible") is False] == ["loss:sums"]
    legend.press("Enter")


def test_a_plot_is_saved_for_print_under_its_features_name(page):
    visit(page, "#features?feature=7")
    vector, picture = (
        saved(page, page.locator("#feature-use").get_by_role("button", name=f"Save {form}")) for form in ("SVG", "PNG")
    )
    assert vector.suggested_filename.endswith("-feature-7-use.svg")
    assert all(each in vector.path().read_text(encoding="utf-8") for each in ("<svg", "Feature 7", 'class="legend"'))
    assert int.from_bytes(picture.path().read_bytes()[16:20]) >= 2400  # its width


def test_probe_text_stays_text(browser, series, tmp_path):
    probe = series / "probe.jsonl"
    attack = "</script><img/src=x>"
    text = probe.read_text().replace(" = ", f" {attack} ").replace('"facts"', json.dumps("=" + attack))
    probe.write_text(text)
    with opened(browser, pipeline(series, tmp_path / "out").run().folder) as page:
        page.fill("#search", "<img")
        expect(page.locator("#list li").first).to_contain_text(attack)
        draw_everything(page)
        expect(page.locator("[data-figure=domain_edges] figcaption")).to_contain_text("=" + attack)
        assert page.locator("img").count() == 0
        page.fill("#search", "")
        listed(page, 64)
        rows = saved_rows(page)
    assert "'=" + attack in {row["domain"] for row in rows}
    assert any(attack in "".join(json.loads(row["tokens"])) for row in rows)
