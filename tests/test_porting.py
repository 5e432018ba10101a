"""The code in docs/porting.md and docs/interop.md, which checks its own results."""

import ast
import re
import shutil
from pathlib import Path

import pytest

from tests.references.stored import REFERENCES

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    async def run(name):
        blocks = re.findall(r"(?s)```python\n(.*?)```", (DOCS / name).read_text(encoding="utf-8"))
        code = "\n".join(block for block in blocks if not block.startswith("import torch"))
        names = {"__name__": "page"}
        await eval(compile(code, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        return names

    shutil.copytree(REFERENCES / "porting", tmp_path, dirs_exist_ok=True)  # What the PyTorch half saves.
    monkeypatch.chdir(tmp_path)
    return run


async def test_the_ported_model_matches_pytorch_and_is_profiled(run_page, capsys):
    await run_page("porting.md")
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("(stem)", "(blocks.*)", "(head)", "@compute"))
    assert Path("trace.json").exists()


async def test_the_interop_examples_give_what_they_say(run_page):
    assert (await run_page("interop.md"))["pixels"].shape == (48, 64, 4)
