"""The catalog against real kernel names."""

import csv
import gzip
import json
import sqlite3
import subprocess
from collections import Counter
from contextlib import closing

import msgspec
import pytest

from vprof.catalog.kernels import classify


class Event(msgspec.Struct):
    cat: str = ""
    name: str = ""
    dur: float = 0


class Trace(msgspec.Struct):
    traceEvents: list[Event]


def torch_kernels(path):
    events = msgspec.json.decode(gzip.decompress(path.read_bytes()), type=Trace).traceEvents
    return [(event.name, event.dur) for event in events if event.cat == "kernel"]


def nsys_kernels(nsys, path, folder):
    if path.suffix != ".sqlite":
        report, path = path, folder / "export.sqlite"
        subprocess.run([nsys, "export", "-t", "sqlite", "-o", path, report], check=True, capture_output=True)
    query = "select value, end - start from CUPTI_ACTIVITY_KIND_KERNEL join StringIds on id = demangledName"
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
        return database.execute(query).fetchall()


def shares(kernels):
    times = Counter()
    for name, time in kernels:
        times[classify(name).role] += time
    return Counter({role: time / times.total() for role, time in times.items()})


def collectives(kernels):
    return sum(classify(name).is_call for name, _ in kernels)


def expected_collectives(corpus, key):
    return [rank["collectives"] for rank in json.loads((corpus / "expected.json").read_text())[key]["ranks"]]


@pytest.mark.parametrize(
    ("name", "largest", "is_moe"),
    [
        ("lightllm-h200-deepep8", "comm", True),
        ("lightllm-h200-tp8", "moe", True),
        ("sglang-b300-qwen30b-tp1.json.gz", "moe", True),
        ("sglang-gb300-qwen30b-tp4", "comm", True),
        ("vllm-3090-gptoss20b.pt.trace.json.gz", "moe", True),
        ("vllm-amd-decode.json.gz", "moe", True),
        ("vllm-b200-tp8-rank0-only.json.gz", "moe", True),
        ("vllm-gb10-qwen27b-decode", "gemm", False),
    ],
)
def test_torch_traces(corpus, name, largest, is_moe):
    path = corpus / "torch" / name
    kernels = torch_kernels(next(path.glob("*0.*gz")) if path.is_dir() else path)
    found = shares(kernels)
    assert found["other"] < 0.03
    assert found.most_common(1)[0][0] == largest
    assert (found["moe"] > 0) == is_moe
    assert found["attention"] > 0
    assert is_moe or found["gemm"] > 0.9
    if name != "lightllm-h200-deepep8":
        assert collectives(kernels) == expected_collectives(corpus, f"torch/{name}")[0]
    else:
        assert collectives(kernels) == 58 + 58


@pytest.mark.parametrize(
    "name", ["decode-graph-level.nsys-rep", "vllm-2xh100-80k.nsys-rep", "training-2gpu-before.sqlite"]
)
def test_nsys_reports(corpus, nsys, tmp_path, name):
    kernels = nsys_kernels(nsys, corpus / "nsys" / name, tmp_path)
    assert shares(kernels)["other"] < 0.03
    assert "moe" not in shares(kernels)
    assert collectives(kernels) == sum(expected_collectives(corpus, f"nsys/{name}"))


def test_a_convolutional_network_has_no_language_model_roles(corpus, nsys, tmp_path):
    kernels = nsys_kernels(nsys, corpus / "nsys/cnn-2020.qdrep", tmp_path)
    assert set(shares(kernels)) == {"gemm", "norm_act", "other"}


@pytest.mark.parametrize(("name", "column"), [("dsv4-sm120-tp2.csv", "kernel"), ("qwen27b-gb10.csv", "kernel_symbol")])
def test_lists_of_names(corpus, name, column):
    rows = csv.DictReader((corpus / "kernel-names" / name).read_text().splitlines())
    assert shares([(row[column], float(row["total_ms"])) for row in rows])["other"] < 0.03
