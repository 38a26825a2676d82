import gzip
import json
import random
from collections import defaultdict

import pandas as pd
import pytest

import vprof as api
from tests.exports.inputs import export
from tests.support.cli import vprof
from tests.support.simulator import Late, Scenario, decode, simulate
from vprof.render.exports.perfetto import assign_lanes

METADATA = {
    "process_name": "name",
    "thread_name": "name",
    "process_sort_index": "sort_index",
    "thread_sort_index": "sort_index",
}


def assert_nested(slices):
    open_ends = []
    for start, end in sorted(slices, key=lambda pair: (pair[0], -pair[1])):
        while open_ends and open_ends[-1] <= start:
            open_ends.pop()
        assert not open_ends or end <= open_ends[-1]
        open_ends.append(end)


def checked_slices(text):
    """The complete events of a file that keeps to the trace event format, with their processes' names."""
    trace = json.loads(text, parse_constant=pytest.fail)
    assert trace["displayTimeUnit"] in ("ms", "ns")
    processes, threads, tracks, rows = {}, set(), defaultdict(list), []
    for event in trace["traceEvents"]:
        assert all(type(event[key]) is int and 0 <= event[key] < 2**31 for key in ("pid", "tid"))
        assert isinstance(event["name"], str) and isinstance(event["args"], dict)
        track = event["pid"], event["tid"]
        if event["ph"] == "M":
            assert set(event["args"]) == {METADATA[event["name"]]}
            if event["name"] == "process_name":
                processes[event["pid"]] = event["args"]["name"]
            elif event["name"] == "thread_name":
                assert event["tid"] not in {tid for _, tid in threads}
                threads.add(track)
            continue
        assert event["ph"] == "X" and event["ts"] >= 0 and event["dur"] >= 0 and track in threads
        start, duration = round(event["ts"] * 1000), round(event["dur"] * 1000)
        tracks[track].append((start, start + duration))
        start -= trace["otherData"]["first_gpu_operation_s"] * 10**9
        rows.append((processes[event["pid"]], event["tid"], event["cat"], event["name"], start, start + duration))
    for slices in tracks.values():
        assert_nested(slices)
    return pd.DataFrame(rows, columns=["process", "track", "category", "name", "start_ns", "end_ns"])


def test_two_nodes_share_a_clock_with_steps_and_waiting_marked(tmp_path):
    late, clocks = Late(1, "slow_kernels"), {"clock_offsets_s": (0, 7.25), "utc_errors_ms": (0, 3)}
    scenario = Scenario(decode(12, 2), ranks=2, hosts=2, layers=2, markers="plugin", overlap=0.4, late=late, **clocks)
    truth = simulate(scenario, tmp_path / "run")
    slices = checked_slices(export(tmp_path / "out.perfetto", tmp_path / "run").read_text())
    ranks = [slices[slices["process"].str.match(rf"rank {rank} .*simulated")] for rank in (0, 1)]
    for rank, own in enumerate(ranks):
        assert own["name"][own["category"] == "step"].tolist() == ["decode step"] * 12
        kernels = own[(own["category"] == "gpu") & ~own["name"].str.startswith("Mem")]
        assert len(kernels) == truth.kernels[rank] and kernels["track"].nunique() > 1
        assert (kernels["end_ns"] - kernels["start_ns"]).sum() == truth.kernel_ns[rank]
        waits = own[own["category"] == "wait"]
        assert (waits["end_ns"] - waits["start_ns"]).sum() / 1e6 == pytest.approx(truth.wait_ms[rank], abs=0.01)
    ends = [own["end_ns"][own["name"].str.startswith("ncclDev")].sort_values().to_numpy() for own in ranks]
    assert len(ends[0]) == truth.collectives and abs(ends[0] - ends[1]).max() < 5000


@pytest.mark.parametrize("name", ["nsys/graph-nodes-pdl.nsys-rep", "torch/sglang-b300-qwen30b-tp1.json.gz"])
def test_real_traces_lose_no_event(tmp_path, corpus, nsys, name):
    assert vprof("export", corpus / name, "-o", tmp_path / "out.json.gz", "--format", "perfetto").status == 0
    counts = checked_slices(gzip.decompress((tmp_path / "out.json.gz").read_bytes()))["category"].value_counts()
    run = api.load(corpus / name)
    assert counts["gpu"] == len(run.kernels) + len(run.memcpys) + len(run.graphs)
    assert (counts["call"], counts.get("range", 0)) == (len(run.api_calls), len(run.nvtx))


def test_it_is_no_input(tmp_path, everything):
    outcome = vprof("summarize", export(tmp_path / "out.perfetto", everything))
    assert outcome.status == 2 and "export for Perfetto" in outcome.err


def test_lanes():
    starts, ends = [0, 1, 5, 6, 10, 12], [10, 4, 12, 13, 11, 14]
    assert assign_lanes(starts, ends, nest=True) == [0, 0, 1, 2, 0, 0]
    assert assign_lanes(starts, ends, nest=False) == [0, 1, 1, 2, 0, 0]


@pytest.mark.parametrize("nest", [False, True])
def test_no_two_slices_in_a_lane_cross(nest):
    chance = random.Random(0)
    slices = [(start := chance.randrange(500), start + chance.randrange(30)) for _ in range(1000)]
    slices.sort(key=lambda pair: (pair[0], -pair[1]))
    lanes = assign_lanes(*zip(*slices, strict=True), nest)
    for lane in set(lanes):
        assert_nested(pair for pair, own in zip(slices, lanes, strict=True) if own == lane)
