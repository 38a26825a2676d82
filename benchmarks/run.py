"""Times vprof and its peers as whole processes, side by side: python -m benchmarks.run WORK_FOLDER

It needs VPROF_CORPUS, nsys, the dev extra and 12 GB of disk.
"""

import argparse
import compileall
import os
import platform
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import vprof
from benchmarks import inputs
from vprof.nsys.find import find_nsys

_HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
"""
# Every column that vprof reads, visited inside SQLite with nothing handed to Python.
_SCAN = """
import sqlite3, sys
for table, columns in (
    ("KERNEL", "globalPid + deviceId + streamId + demangledName + gridX + gridY + gridZ"),
    ("RUNTIME", "globalTid + nameId"),
):
    query = f"SELECT total(start + end + correlationId + {columns}) FROM CUPTI_ACTIVITY_KIND_{table}"
    for path in sys.argv[1:]:
        sqlite3.connect(path).execute(query).fetchall()
"""
_VLLM_TRACE = "torch/vllm-3090-gptoss20b.pt.trace.json.gz"
_WORKS = ("export", "report", "torch", "ranks", "large", "ops", "plan", "help")


@dataclass(frozen=True)
class Timing:
    seconds: float
    megabytes: float


class Bench:
    def __init__(self, work: Path, repeats: int) -> None:
        self._cache, self._repeats = work / "cache", repeats

    def time(self, title: str, command: Sequence[object], beside: Timing | None = None, cached: bool = False) -> Timing:
        runs = [self._once(command, cached) for _ in range(self._repeats)]
        timing = Timing(statistics.median(run.seconds for run in runs), max(run.megabytes for run in runs))
        ratio = timing.seconds / beside.seconds if beside else None
        against = (
            "" if ratio is None else f"{1 / ratio:.1f} times faster" if ratio < 0.5 else f"{ratio:.2f} times the time"
        )
        print(f"| {title} | {timing.seconds:.2f} | {timing.megabytes:,.0f} | {against} |", flush=True)
        return timing

    def summarize(self, title: str, path: Path, beside: Timing | None = None, cached: bool = False) -> Timing:
        return self.time(title, [sys.executable, "-m", "vprof", "summarize", path], beside, cached)

    def _once(self, command: Sequence[object], cached: bool) -> Timing:
        if not cached:
            shutil.rmtree(self._cache, ignore_errors=True)
        began, environment = time.perf_counter(), os.environ | {"VPROF_CACHE": str(self._cache)}
        process = subprocess.Popen(
            list(map(str, command)), env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"failed: {command}")
        return Timing(time.perf_counter() - began, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))


def _made_apart(name: str, *arguments: object) -> Path:
    """In another process, since a child's peak memory counts that of its parent."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(getattr(inputs, name), *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=_WORKS, default=_WORKS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--hta-python", help="a Python that has HolisticTraceAnalysis")
    asked = parser.parse_args()
    corpus, nsys, work = Path(os.environ["VPROF_CORPUS"]), find_nsys(), asked.work.absolute()
    work.mkdir(exist_ok=True)
    compileall.compile_dir(Path(vprof.__file__).parent, quiet=1)  # as pip does on installing
    bench = Bench(work, asked.repeats)
    described = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    processor = next((line.partition(": ")[2] for line in described if "model name" in line), platform.machine())
    print(f"{processor}, {os.cpu_count()} cores, Python {platform.python_version()}; medians of {asked.repeats}\n")
    print("| Work | Seconds | Peak MB | Beside the first of its group |\n|---|---|---|---|")

    if "export" in asked.only:
        export = _made_apart(
            "tiled_export", work / "tiled.sqlite", corpus / "nsys/decode-graph-level.nsys-rep", nsys, 6_000_000
        )
        size = f"{inputs.count_events(export) / 1e6:.1f} M events"
        peer = bench.time(
            f"`nsys stats`, three reports, {size}",
            [nsys, "stats", "-r", "cuda_gpu_kern_sum,cuda_api_sum,cuda_kern_exec_sum", export],
        )
        bench.time(
            "SQLite's own scan of its kernels and calls, one thread", [sys.executable, "-c", _SCAN, export], peer
        )
        bench.summarize("vprof, first run", export, peer)
        bench.summarize("vprof, cached", export, peer, cached=True)
    if "ranks" in asked.only:
        tenth = None
        for name, events in (("ranks-tenth", 6_000_000), ("ranks", 60_000_000)):
            ranks = _made_apart("simulated_ranks", work / name, events)
            size = f"{inputs.count_events(ranks) / 1e6:.0f} M simulated events in 16 ranks"
            tenth = bench.summarize(f"vprof, {size}", ranks, tenth)
        bench.time("SQLite's own scan of those, one thread", [sys.executable, "-c", _SCAN, *ranks.glob("*.sqlite")])
    if "report" in asked.only:
        for title, report in (
            ("2 M NVTX ranges", _made_apart("nvtx_report", work / "ranges.nsys-rep", nsys, 2_000_000)),
            ("74,000 events", corpus / "nsys/cnn-2020.qdrep"),
        ):
            peer = bench.time(
                f"`nsys export`, {title}",
                [nsys, "export", "-f", "true", "-t", "sqlite", "-o", work / "exported.sqlite", report],
            )
            bench.summarize("vprof, from the report", report, peer)
    if "torch" in asked.only:
        traces = corpus / "torch/sglang-gb300-qwen30b-tp4"
        peer = (
            bench.time("HolisticTraceAnalysis, four ranks", [asked.hta_python, "-c", _HTA, traces])
            if asked.hta_python
            else None
        )
        bench.summarize("vprof, the same four ranks", traces, peer)
    if "large" in asked.only:
        for maker, real, size, what in (
            ("tiled_torch_trace", _VLLM_TRACE, 10**9, "PyTorch trace"),
            ("long_log", "logs/v0.21.1-tp2-dsv4-tilelang-cold.log", 5 * 10**8, "log"),
        ):
            tenth = None
            for share in (10, 1):
                path = _made_apart(maker, work / f"{maker}-{share}", corpus / real, size // share)
                tenth = bench.summarize(f"vprof, a {what} of {path.stat().st_size / 1e6:,.0f} MB", path, tenth)
    if "ops" in asked.only:
        large = _made_apart("tiled_torch_trace", work / "tiled_torch_trace-10", corpus / _VLLM_TRACE, 10**8)
        ranks = _made_apart("simulated_ranks", work / "ranks-tenth", 6_000_000)
        for title, trace, config in (
            ("16 simulated ranks", ranks, _made_apart("simulated_config", work / "config.json")),
            ("four ranks' PyTorch traces", corpus / "torch/sglang-gb300-qwen30b-tp4", corpus / "models/Qwen3-30B-A3B"),
            ("one large PyTorch trace", large, corpus / "models/gpt-oss-20b"),
        ):
            alone = bench.summarize(f"`summarize` with no config, {title}", trace)
            bench.time("`ops` with the config", [sys.executable, "-m", "vprof", "ops", trace, config], alone)
    if "plan" in asked.only:
        for name, gpu, tp in (
            ("Llama-3.1-8B-Instruct", "L40S", 1),
            ("DeepSeek-V4-Flash", "GB10", 2),
            ("Kimi-K2.5-NVFP4", "B200", 8),
        ):
            flags = [corpus / "models" / name, "--gpu", gpu, "--tp", tp, "--rate", 13]
            bench.time(f"`plan` from the config of {name}", [sys.executable, "-m", "vprof", "plan", *flags])
    if "help" in asked.only:
        bench.time("`vprof --help`", [sys.executable, "-m", "vprof", "--help"])
        bench.time("Start-up: importing pandas and PyArrow alone", [sys.executable, "-c", "import pandas, pyarrow"])


if __name__ == "__main__":
    main()
