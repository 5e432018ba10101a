"""Search a folder of text by meaning: an embedder finds candidates, and a reranker orders them.

python scripts/semantic_search.py docs "How do I choose a GPU?"
"""

import argparse
import asyncio
import sys
import textwrap
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asyncgrad import AsyncgradError, Embedder, Reranker

SUFFIXES = (".txt", ".md", ".rst")
CANDIDATES = 50  # The reranker reads query and passage together, which is too slow for every passage.
WIDTH = 400  # Characters: few enough that the embedder reads all of them, even in code and tables.


class Passage(NamedTuple):
    path: Path
    line: int  # Where its paragraph starts.
    text: str


def read_passages(folder: Path) -> Iterator[Passage]:
    """Each paragraph, with long ones cut between words. Hidden files and folders are left out."""
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if hidden or path.suffix.lower() not in SUFFIXES or not path.is_file():
            continue
        try:
            lines = path.read_text(encoding="utf-8-sig").split("\n")
        except UnicodeDecodeError:
            print(f"skipping {path}: it is not UTF-8", file=sys.stderr)
            continue
        for _, group in groupby(enumerate(lines, 1), key=lambda entry: not entry[1].strip()):
            numbers, paragraph = zip(*group, strict=True)
            for text in textwrap.wrap(" ".join(paragraph), WIDTH):
                yield Passage(path, numbers[0], text)


async def search(args: argparse.Namespace) -> None:
    passages = list(read_passages(args.folder))
    if not passages:
        sys.exit(f"{args.folder} has no text in files that end with {', '.join(SUFFIXES)}")
    async with (
        await Embedder.load(args.embedder, device=args.device, progress=sys.stderr.isatty()) as embedder,
        await Reranker.load(args.reranker, device=args.device, progress=sys.stderr.isatty()) as reranker,
    ):
        index = await embedder.embed([passage.text for passage in passages], normalize=True)

        async def best_for(query: str) -> list[tuple[float, Passage]]:
            similarity = index @ await embedder.embed(query, normalize=True)
            nearest = [passages[place] for place in np.argsort(-similarity)[: max(CANDIDATES, args.top_k)]]
            scores = await reranker.score(query, [passage.text for passage in nearest])
            return sorted(zip(scores.tolist(), nearest, strict=True), reverse=True)[: args.top_k]

        results = await asyncio.gather(*map(best_for, args.queries))
    for query, best in zip(args.queries, results, strict=True):
        print(query)
        for score, passage in best:
            print(f"{score:8.2f}  {passage.path}:{passage.line}  {passage.text[:120]}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("queries", nargs="+")
    parser.add_argument("--top-k", type=int, default=3)
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    if not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")
    if args.top_k < 1:
        parser.error("--top-k must be at least 1")
    try:
        asyncio.run(search(args))
    except (AsyncgradError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
