"""The pages' Python blocks run as written, and import only what their reader has installed."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from logitd import LLM
from tests.support.models import SMOL
from tests.support.pages import DOCS, blocks, run_page
from tests.support.server import ROOT

PAGES_WITH_PYTHON = [page for page in [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))] if blocks(page, "python")]


@pytest.fixture(scope="module")
def smol():
    with LLM(SMOL, max_logprobs=20) as llm:
        yield llm


@pytest.fixture(scope="module")
def distributions_by_module():
    return packages_distributions()


def run_in_process(page, smol, monkeypatch):
    monkeypatch.setattr("logitd.llm.LLM", lambda model, **_: {SMOL: smol}[model])
    return run_page(page, {})


def imported_modules(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def distribution_name(requirement):
    return re.match(r"[\w-]*", requirement.strip("'\""))[0].lower().replace("_", "-")


def test_python(smol, monkeypatch):
    names = run_in_process("python.md", smol, monkeypatch)
    assert names["sample"].text.startswith(" Paris")
    assert names["sample"].logprobs.top_logprobs.shape == (4, 2)
    assert names["output"].results[0].probability > 0.9


def test_classification(smol, monkeypatch):
    names = run_in_process("guides/classification.md", smol, monkeypatch)
    assert names["positive"][0] > 0.5 > names["positive"][1]
    assert names["ranked"][0].startswith("Bees")


@pytest.mark.parametrize("page", PAGES_WITH_PYTHON, ids=lambda page: page.name)
def test_a_page_imports_only_what_its_reader_has_installed(page, distributions_by_module):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    named_on_page = " ".join(re.findall(r"pip install ([^`\n]+)", page.read_text("utf-8"))).split()
    installed = set(map(distribution_name, [project["name"], *project["dependencies"], *named_on_page]))
    modules = {module for block in blocks(page, "python") for module in imported_modules(block)}
    missing = [
        module
        for module in sorted(modules - sys.stdlib_module_names)
        if installed.isdisjoint(map(distribution_name, distributions_by_module.get(module, [module])))
    ]
    assert not missing
