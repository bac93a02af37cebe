import numpy as np
import pandas as pd
import pytest

from tdyn import Run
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
    """The toy run and its report, with what it lacks: births, a used head, a merge, odd tokens and a dated onset."""
    dated = {"plan": "default", "view": "induction", "by": 2400, "probability": 0.8125, "basis": "pilots"}
    dated |= {"step": 1234.4, "low": 987.6, "high": 1502.2, "components": ("L1.H1", "L1.H0"), "domains": ("copy",)}

    class WithOnset(Run):
        onset_forecast = pd.concat([finished.onset_forecast.query("view != 'induction'"), pd.DataFrame([dated])])

    run = WithOnset(finished.folder)
    run.events = run.events.replace({"kind": {"spread": "birth"}})
    run.coverage = run.coverage.replace({"component": {"L1.MLP": "L1.H0"}})
    run.features.loc[9, "merged_into"] = 5
    run.firing_rate = run.firing_rate * (np.arange(64) != 9)
    spellings = {" likes": " \ufffd\ufffd", " near": " nea", " the": "rby"}
    run.code.table["token"] = run.code.table["token"].cat.rename_categories(spellings)
    run.labels["label"] = run.labels["label"].str.replace("likes", "\ufffd")
    return run, rendered(run, tmp_path_factory.mktemp("edited"))
