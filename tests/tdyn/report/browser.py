"""Opening a report in Chromium, and reading it."""

import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tdyn.findings import linked_findings
from tdyn.report.page import render_report
from tdyn.report.summary import summarise

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@contextmanager
def chromium():
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@contextmanager
def opened(browser, folder, address=""):
    """It must raise no error, and ask for nothing."""
    page = browser.new_page(offline=True, viewport={"width": 1280, "height": 800})
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "blob:", "data:")) or faults.append(request))
    page.goto((folder / "report.html").as_uri() + address)
    settled(page)
    yield page
    page.close()
    assert faults == []


def rendered(run, folder):
    """Write the report of a run that a test has changed in memory."""
    findings = linked_findings(run)
    (folder / "report.html").write_text(render_report(run, summarise(run, findings), findings), encoding="utf-8")
    return folder


def settled(page):
    page.wait_for_selector("body[data-ready]")


def visit(page, address):
    page.evaluate("hash => { location.hash = hash }", address)
    settled(page)


def drawn(page, selector):
    """Give the traces and the layout that Plotly has for a figure."""
    figure = page.locator(selector).first
    figure.evaluate("place => place.scrollIntoView()")
    figure.locator(".main-svg").first.wait_for()
    return figure.locator(".plot").evaluate("({ data, layout }) => ({ data, layout })")


def draw_everything(page):
    for figure in page.locator("figure:visible").all():
        figure.evaluate("place => place.scrollIntoView()")
        figure.locator(".main-svg").first.wait_for()


def listed(page, count):
    settled(page)
    expect(page.locator("#list li")).to_have_count(count)
    return [int(label) for label in page.locator("#list b").all_text_contents()]


def numbers(text):
    """Give each number with the error that its rounding allows. Those in names, quotes and "3 more" do not count."""
    text = re.sub(r"L\d+\.\w+|cutoff-[\w-]+|(?<!\w)'[^']*'|[\d,]+ (more|others)", "", text)
    found = [each.replace(",", "") for each in re.findall(r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e-\d+)?", text)]
    return [(float(each), 0.5 * 10.0 ** -len(each.partition(".")[2])) for each in found]


def check_evidence(page, findings, about=""):
    """Follow the link of each finding that matches `about`. It must bring up every number of the sentence."""
    page.evaluate("document.querySelector('#more-findings').open = true")
    chosen = {number: finding for number, finding in enumerate(findings) if re.search(about, finding.text)}
    assert chosen
    for number, finding in chosen.items():
        page.locator(".finding a").nth(number).evaluate("link => link.click()")
        settled(page)
        card = page.locator("aside:visible")
        expect(card).to_be_in_viewport()
        expect(card).to_be_focused()
        assert finding.text in card.text_content().replace("⟨bytes⟩", "\ufffd")
        if finding.section == "forecasts" and not finding.leading:
            continue
        opens = {"mechanisms": ", #opened", "changes": ", #changed", "forecasts": ", #forecasts table:visible"}
        shown = numbers(
            " ".join(page.locator(f"aside:visible table{opens.get(finding.section, '')}").all_inner_texts())
        )
        for value, error in numbers(finding.text):
            near = [abs(value - other) <= error + its_error * (other != round(other)) for other, its_error in shown]
            assert any(near), f"{value} is not in the evidence of: {finding.text}"
