"""Run the PyTorch half of docs/porting.md, and keep the files that it saves for the tests."""

import contextlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def main() -> None:
    page = (ROOT / "docs" / "porting.md").read_text(encoding="utf-8")
    [code] = re.findall(r"(?s)```python\n(import torch\n.*?)```", page)
    folder = ROOT / "tests" / "references" / "porting"
    folder.mkdir(exist_ok=True)
    with contextlib.chdir(folder):
        exec(code, {"__name__": "porting"})


if __name__ == "__main__":
    main()
