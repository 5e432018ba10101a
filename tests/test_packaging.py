"""A plain install, which lays files out differently from the editable one that the other tests use."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from serving import assert_greedy, prompt

ROOT = Path(__file__).parents[1]
PROGRAM = """
import asyncio, json, sys
import asyncgrad, asyncgrad.models.llama

async def main():
    llm = await asyncgrad.Generator.load(sys.argv[1], device=sys.argv[2])
    return (await llm.generate(json.loads(sys.argv[3]), max_tokens=3, ignore_eos=True)).token_ids

print(json.dumps([asyncio.run(main()), asyncgrad.__file__, asyncgrad.models.llama.__file__]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a copy of the checkout, and `site` with the package installed from it."""
    folder = tmp_path_factory.mktemp("packaging")
    left_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, folder / "checkout", ignore=left_out)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--quiet"]
    install = [sys.executable, "-m", "pip", "install", *offline, "--target", "site", "./checkout"]
    subprocess.run(install, cwd=folder, check=True, timeout=600)
    return folder


def test_the_wheel_has_every_source_file_and_one_top_level_name(folder):
    def files(root):
        return {path.relative_to(root) for path in root.rglob("*") if path.is_file()}

    models = {"models" / path for path in files(folder / "checkout" / "models")}
    installed = files(folder / "site" / "asyncgrad")
    assert installed == files(folder / "checkout" / "asyncgrad") | models
    assert Path("py.typed") in installed
    [info] = (folder / "site").glob("*.dist-info")
    assert (info / "top_level.txt").read_text().split() == ["asyncgrad"]


@pytest.mark.parametrize(
    ("start", "source", "device"), [(".", "site", "webgpu"), ("checkout", "checkout", "cpu")]
)
def test_it_generates_from_outside_and_inside_the_checkout(folder, tiny_llama, start, source, device):
    ids = prompt(0, 5)
    output = subprocess.check_output(
        [sys.executable, "-B", "-c", PROGRAM, tiny_llama, device, json.dumps(ids)],
        cwd=folder / start,
        env=os.environ | {"PYTHONPATH": str(folder / "site")},
        timeout=600,
    )
    tokens, *modules = json.loads(output)
    assert_greedy(ids, tokens, 3)
    assert all(Path(module).is_relative_to(folder / source) for module in modules)
