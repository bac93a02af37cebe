"""The manual's examples run, and its links and keys are right. A page's examples share their names."""

import re
import runpy
import shutil
import tomllib

import pytest
import yaml
from pydantic import BaseModel
from transformers import AutoModelForCausalLM
from typer.main import get_command

import tdyn
from tdyn.cli import app
from tdyn.config.schema import ProbeConfig, SeriesConfig
from tdyn.report.page.terms import TERMS
from tests.conftest import ROOT, SMALL
from tests.tdyn.report.browser import CHROMIUM

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIALS = sorted(ROOT.glob("docs/tutorials/*.md"))
"""They need the demo, so `tests/tdyn/toy/test_tutorials.py` runs them."""


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(scope="module")
def workplace(toy, tmp_path_factory):
    """The small toy series, under the demo's steps."""
    folder = tmp_path_factory.mktemp("manual")
    for index in range(6):
        shutil.copytree(toy / f"checkpoint-{30 * index}", folder / "my-run" / f"checkpoint-{400 * index}")
    for path in toy.glob("tokenizer*"):
        shutil.copy(path, folder / "my-run")
    shutil.copytree(folder / "my-run", folder / "other-run")
    small = tdyn.load_config(toy / "tdyn.yaml", [*SMALL, "forecast.steps=[2200, 2400]"]).model_dump(
        mode="json", exclude_unset=True, exclude={"exposure"}
    )
    (folder / "config.yaml").write_text(yaml.safe_dump(small | {"series": "my-run"}))
    tdyn.Pipeline(folder / "config.yaml", folder / "results", progress=False).run()
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")], ids=lambda page: page.stem)
def test_python_examples_run(page, workplace, monkeypatch, capsys):
    monkeypatch.chdir(workplace)
    names = {"tdyn": tdyn, "run": tdyn.open_run("results")}
    names["model"] = AutoModelForCausalLM.from_pretrained("my-run/checkpoint-0")
    names["examples"] = [{"input_ids": [3, 4], "labels": [3, 4], "domain": n % 2} for n in range(16)]
    for example in examples(page, "python"):
        if CHROMIUM or "plots.save" not in example:
            exec(compile(example, page.name, "exec"), names)
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES + TUTORIALS, ids=lambda page: page.stem)
def test_configs_commands_and_links_are_valid(page):
    for example in examples(page, "yaml"):
        assert tdyn.Config.model_validate({"series": "a", "probe": "b"} | yaml.safe_load(example))
    commands = "".join(examples(page, "sh"))
    assert set(re.findall(r"\btdyn ([a-z]+)", commands)) <= set(get_command(app).commands)
    assert all((ROOT / name).is_file() for name in re.findall(r"(?:benchmarks|configs|scripts)/[\w.-]+", commands))
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_key_is_in_the_manual():
    manual, sections = (
        (ROOT / "docs/configuration.md").read_text(encoding="utf-8"),
        {"series": SeriesConfig, "probe": ProbeConfig},
    )
    for name, field in tdyn.Config.model_fields.items():
        section = type(field.default) if isinstance(field.default, BaseModel) else sections.get(name)
        for key in [f"{name}.{each}" for each in section.model_fields] if section else [name]:
            assert f"`{key}`" in manual


def test_the_api_reference_is_that_of_the_docstrings():
    reference = runpy.run_path(str(ROOT / "scripts/api_reference.py"))["reference"]()
    assert "`Pipeline.steer(step=None, scale=None, add=None, *, mechanisms=None, positions=None)`" in reference
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == reference, "run scripts/api_reference.py"


def test_every_term_of_the_report_is_in_the_glossary():
    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs/glossary.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert {term.lower() for term in TERMS} <= {term for row in rows for term in row.lower().split(", ")}


def test_the_version_to_cite_is_this_one():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))["version"] == version
    assert f"version = {{{version}}}" in (ROOT / "README.md").read_text(encoding="utf-8")
