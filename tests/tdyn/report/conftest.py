import numpy as np
import pytest

from tdyn import open_run
from tests.tdyn.report.browser import chromium, opened, rendered, visit


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def shared_page(browser, finished):
    with opened(browser, finished.folder) as page:
        yield page


@pytest.fixture
def page(shared_page):
    """Loading is slow, and every choice is in the address, so a module's tests share one page."""
    visit(shared_page, "#findings")
    shared_page.evaluate("document.querySelector('#more-findings').open = false")
    return shared_page


@pytest.fixture(scope="session")
def edited(finished, tmp_path_factory):
    """The toy run and its report, with what it lacks: many births, a head that matters, a merge, and odd tokens."""
    run = open_run(finished.folder)
    run.events = run.events.replace({"kind": {"spread": "birth"}})
    run.coverage = run.coverage.replace({"component": {"L1.MLP": "L1.H0"}})
    run.features.loc[9, "merged_into"] = 5
    run.firing_rate = run.firing_rate * (np.arange(64) != 9)
    spellings = {" likes": " \ufffd\ufffd", " near": " nea", " the": "rby"}
    run.code.table["token"] = run.code.table["token"].cat.rename_categories(spellings)
    run.labels["label"] = run.labels["label"].str.replace("likes", "\ufffd")
    return run, rendered(run, tmp_path_factory.mktemp("edited"))
