"""The README and the manual: their examples run, and their links lead somewhere."""

import ast
import asyncio
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_BY_TEST_PORTING = ("porting.md", "interop.md")


def examples(page):
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.hub
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and page.name not in RUN_BY_TEST_PORTING],
    ids=lambda page: page.name,
)
def test_the_examples_run_in_order(page, tmp_path, monkeypatch):
    """As in a notebook, they share their names and may await. One that defines tests is given to pytest."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ASYNCGRAD_DEVICE", "cpu")
    names = {"__name__": "__main__"}
    with asyncio.Runner() as runner:
        for code in examples(page):
            if "def test_" in code:
                Path("test_example.py").write_text(code, encoding="utf-8")
                subprocess.run([sys.executable, "-B", "-m", "pytest", "-q"], check=True, timeout=600)
            elif awaiting := eval(compile(code, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
                runner.run(awaiting)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text(encoding="utf-8"))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
