"""The cache never gives a stale or partial answer."""

import os
import resource
import signal
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import psutil
import pytest

import vprof
from tests.support.cli import COMMAND, vprof_json, vprof_process
from tests.support.cli import vprof as command
from tests.support.simulator import Scenario, decode, simulate
from tests.support.torch_trace import GEMM, decoding
from vprof.readers import cache as cache_module
from vprof.readers.cache import Cache


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VPROF_CACHE", str(tmp_path / "cache"))
    return Cache()


@pytest.fixture
def run_files(tmp_path):
    return simulate(Scenario(decode(12, 2), ranks=4, hosts=2, experts=8, log=True), tmp_path).files


@pytest.fixture
def report(tmp_path, samples):
    (path := tmp_path / "run.nsys-rep").write_bytes((samples / "cpu-start.nsys-rep").read_bytes())
    return path


def stand_in(tmp_path, script):
    (path := tmp_path / "nsys").write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def test_results_are_identical_however_they_are_worked_out(cache, run_files):
    uncached = vprof.load(*run_files, no_cache=True).summary().to_dict()
    assert not cache.sizes()
    with ThreadPoolExecutor(1) as serial, ProcessPoolExecutor(2, get_context("spawn")) as processes:
        for executor in (serial, processes):
            cache.trim(0)
            assert vprof.load(*run_files, executor=executor).summary().to_dict() == uncached
    assert vprof.load(*run_files).summary().to_dict() == uncached


def test_a_second_question_reads_no_events(cache, run_files, monkeypatch):
    first = vprof_json("summarize", *run_files)
    monkeypatch.setattr("vprof.readers.traces.Store", None)
    assert vprof_json("summarize", *run_files) == first


def test_a_changed_input_flag_or_catalog_is_not_stale(cache, tmp_path, monkeypatch):
    path = decoding(40).save(tmp_path / "trace.json")
    stat, kernels = path.stat(), vprof_json("kernels", path)["kernels"]
    path.write_bytes(
        b"x".join(path.read_bytes().rsplit(GEMM[:1].encode() + GEMM[1:].encode(), 1)).replace(
            b'"x"', b'"%b"' % (b"x" * len(GEMM))
        )
    )
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size
    assert len(vprof_json("kernels", path)["kernels"]) == len(kernels) + 1
    assert len(vprof.load(path, window="0:0.001").steps()) == 2
    entries = len(cache.sizes())
    monkeypatch.setattr(cache_module, "_code_digest", lambda: "another catalog")
    vprof.load(path)
    assert len(cache.sizes()) == entries + 3


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"\1" * 9, lambda data: None]
)
def test_a_damaged_cache_rebuilds_itself(cache, run_files, report, nsys, damage):
    def answers():
        return vprof_json("summarize", report), vprof.load(*run_files).kernels["own_ns"].sum()

    expected = answers()
    for path in (cache.folder / "vprof-entries").glob("*/*"):
        if data := path.read_bytes():
            path.unlink() if damage(data) is None else path.write_bytes(damage(data))
    assert answers() == expected


def test_the_least_recently_used_goes_first_and_what_is_in_use_stays(cache):
    for key in "abc":
        cache.value(key, lambda: bytes(1000))
        time.sleep(0.02)  # file times are coarse
    cache.value("a", list)
    cache.trim(2500)
    assert list(cache.sizes()) == ["c", "a"]
    cache.use("c", list, lambda entry: cache.trim(0))
    assert list(cache.sizes()) == ["c"]


def test_clearing_leaves_other_files_alone(cache, run_files):
    vprof.load(*run_files)
    (mine := cache.folder / "mine.txt").write_text("keep")
    size = vprof_json("cache")["bytes"]
    assert size > 0
    assert [vprof_json("cache", "--clear")[key] for key in ("freed_bytes", "bytes")] == [size, 0]
    assert mine.exists()


@pytest.mark.parametrize("limit_gb", ["20", "0"])
def test_several_processes_share_the_cache(cache, run_files, limit_gb, monkeypatch):
    monkeypatch.setenv("VPROF_CACHE_GB", limit_gb)
    processes = [
        subprocess.Popen([*COMMAND, "summarize", *run_files, "--json"], stdout=subprocess.PIPE) for _ in range(3)
    ]
    assert len({process.communicate()[0] for process in processes}) == 1
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert bool(cache.sizes()) == (limit_gb != "0")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_export_is_never_trusted(cache, report, tmp_path, nsys, stop):
    slow = stand_in(
        tmp_path, f'"{nsys}" "$@"; truncate -s 50000 export.sqlite; echo $$ > "{tmp_path}/pid"; exec sleep 60'
    )
    process = subprocess.Popen(
        [*COMMAND, "summarize", report, "--nsys", slow],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not ((tmp_path / "pid").exists() and (pid := (tmp_path / "pid").read_text().strip())):
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(stop)
    assert b"Traceback" not in process.communicate()[1]
    if stop == signal.SIGKILL:
        os.kill(int(pid), signal.SIGKILL)
    else:
        assert (process.returncode, psutil.pid_exists(int(pid)), cache.sizes()) == (128 + stop, False, {})
    assert vprof_json("summarize", report)["starts"][0]["outcome"] == "ready"


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("exec sleep 60", "did nothing for"),
        (
            "echo 'Report was created in Nsight Systems version (9), newer than your current version (1)'; exit 1",
            "from a newer nsys",
        ),
        ("touch export.sqlite; echo 'Exportation error: database or disk is full'; exit 1", "filled up"),
        ("exit 0", "could not export"),
    ],
)
def test_an_nsys_that_fails(cache, report, tmp_path, monkeypatch, script, cause):
    monkeypatch.setenv("VPROF_NSYS_TIMEOUT", "0.5")
    outcome = command("summarize", report, "--nsys", stand_in(tmp_path, script))
    assert (outcome.status, cause in outcome.err, cache.sizes()) == (2, True, {})


def test_an_older_nsys_without_the_payload_option(cache, report, tmp_path, nsys):
    older = stand_in(
        tmp_path, f'case "$*" in *include-json*) echo "unrecognised option"; exit 1;; esac; exec "{nsys}" "$@"'
    )
    assert vprof_json("summarize", report, "--nsys", older)["starts"][0]["outcome"] == "ready"


def test_a_cache_that_cannot_be_written(cache, run_files):
    outcome = vprof_process(
        "summarize", *run_files, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    )
    assert (outcome.status, "cannot use the cache" in outcome.err, cache.sizes()) == (2, True, {})
