"""Times asyncgrad beside ONNX Runtime's WebGPU provider, and checks both against transformers.

Needs: pip install ".[all]" torch transformers matplotlib onnx onnxruntime onnxruntime-ep-webgpu
The exit status is 1 if a job fails or a result is wrong. A missed target only shows in the table.
On lavapipe, the peer's attention is wrong from 32 tokens up, so some of its own checks fail there.
"""

import argparse
import asyncio
import gc
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, aclosing, closing
from fnmatch import fnmatch
from pathlib import Path

from benchmark.catalog import CORE, JOBS, start
from benchmark.peer import Peer
from benchmark.report import Report
from benchmark.timing import Check, Row

sys.path.append(str(Path(__file__).resolve().parents[1]))  # so that a bare checkout runs too


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "jobs",
        nargs="*",
        help=f"names or patterns (default: all): {', '.join(JOBS)}; core is {' '.join(CORE)}",
    )
    add("--device", default="gpu", help="the device under test (default: gpu)")
    add("--work", type=Path, metavar="DIR", help="keep checkpoints here between runs (about 15 GB for all)")
    add(
        "--tokenizers",
        type=Path,
        metavar="DIR",
        help="keep downloaded settings and sentences here, for offline runs",
    )
    add(
        "--small",
        action="store_true",
        help="shrink models and inputs, to check results on a software adapter",
    )
    add("--no-peer", action="store_true", help="leave out ONNX Runtime")
    add("--timeout", type=float, default=180, metavar="SECONDS", help="give up on a job after this long")
    add("--json", type=Path, metavar="FILE", help="save every sample, after each row")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the ratios to the peer")
    add("--from-json", type=Path, metavar="FILE", help="run nothing, and show a saved run")
    args = parser.parse_args()
    selected = []
    for pattern in args.jobs or ["*"]:
        names = CORE if pattern == "core" else [name for name in JOBS if fnmatch(name, pattern)]
        selected += names or parser.error(f"no job matches {pattern!r}; the jobs are {', '.join(JOBS)}")
    args.jobs = list(dict.fromkeys(selected))
    return args


async def run(args: argparse.Namespace, work: Path, peer: Peer | None) -> Report:
    from benchmark.context import Bench  # imports PyTorch, which the peer's process must not

    tokenizers = args.tokenizers or work / "tokenizers"
    work = work.resolve() / ("small" if args.small else "full")
    for folder in (work, tokenizers):
        folder.mkdir(parents=True, exist_ok=True)
    bench = Bench(args.device, work, tokenizers, args.small, peer)
    report = Report(await bench.describe())
    for name in args.jobs:
        began = time.perf_counter()
        gc.collect()
        gc.freeze()  # or the collector's walks over PyTorch's objects would be timed as ours
        try:
            async with asyncio.timeout(args.timeout), aclosing(start(name, bench)) as rows:
                async for row in rows:
                    report.add(row, args.json)
        except Exception as error:
            traceback.print_exc()
            report.add(Row(name, [], checks=[Check(False, f"{error!r:.200}")]), args.json)
        print(f"{name} took {time.perf_counter() - began:.1f} s", file=sys.stderr)
    return report


def main() -> int:
    args = parse()
    if args.from_json:
        report = Report.read(args.from_json)
    else:
        with ExitStack() as stack:
            work = args.work or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            peer = None if args.no_peer else stack.enter_context(closing(Peer(allow_software=args.small)))
            report = asyncio.run(run(args, work, peer))
    if args.chart:
        report.draw(args.chart)
    return int(not all(check.passed for row in report.rows for check in row.checks))


if __name__ == "__main__":
    sys.exit(main())
