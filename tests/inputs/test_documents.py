"""Logs, tables, routes, benchmarks and configs, through the command: as people have them, and gone bad."""

import base64
import gzip
import io
import json
import random
import re

import numpy as np
import pytest

from tests.logs.support import server, stats
from tests.support.cli import finding_ids, vprof, vprof_json
from vprof.readers.kinds import Kind, folder_contents
from vprof.readers.source import Source


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def lines(*rows):
    return "".join(f"{row}\n" for row in rows).encode()


ROUTES = npy(np.random.default_rng(0).random((60, 3, 8)).argsort()[..., :2].astype("u1"))
CHOICE = {"routed_experts": base64.b64encode(ROUTES).decode()}
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 99, "num_attention_heads": 4, "intermediate_size": 96}
FILES = {
    "log": lines(*server(), *(stats(second, 9.0, 1) for second in (40, 50, 60))),
    "kernels": lines(
        "Time (%),Total Time (ns),Instances,Name",
        "60.0,6000000,30,fused_moe_kernel",
        "30.0,3000000,20,flash_fwd_kernel",
        "10.0,1000000,10,rms_norm_kernel",
    ),
    "counts": lines("layer,expert,count", *(f"{pair // 4},{pair % 4},{100 + pair}" for pair in range(12))),
    "reply": lines(json.dumps({"choices": [CHOICE]})),
    "bench": lines(json.dumps({"completed": 4, "output_throughput": 20.5, "median_tpot_ms": 50})),
    "config": lines(json.dumps({"architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16", **SIZES})),
    "nccl-tests": lines(
        "# size count type redop root time algbw busbw #wrong",
        "1024 256 float sum -1 20.0 0.05 0.05 0",
        "1048576 262144 float sum -1 100.0 10.49 10.49 0",
    ),
}
LOG = FILES["log"]
SOCKETS = lines("node:3:3 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0")


@pytest.fixture
def save(tmp_path):
    def save(data, name="input"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


def summary(*paths):
    return vprof_json("summarize", *paths, "--gpu", "GB10", "--tp", "1")


SAVED = {
    "crlf and bom": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
    "gzipped": gzip.compress,
    "blank rows": lambda data: data.replace(b"\n", b"\n\n"),
}


@pytest.mark.parametrize("kind", FILES)
def test_as_people_save_them(save, kind):
    def figures(data):
        return re.sub(r'"line": \d+', "", json.dumps(summary(save(data, "100% dé jà? #1"))))

    clean = figures(FILES[kind])
    assert [form for form, change in SAVED.items() if figures(change(FILES[kind])) != clean] == []


LOGS = {
    "rotated": bytes(200_000) + LOG,
    "hole": LOG.replace(b"\n", b"\n" + bytes(4096), 1),
    "after a config": FILES["config"] + LOG,
    "after a benchmark": FILES["bench"] + LOG,
    "after nccl-tests": FILES["nccl-tests"] + LOG,
    "with a reply": b"[job] begins\n" + LOG + FILES["reply"],
    "docker": lines(*(json.dumps({"log": line}) for line in LOG.decode().splitlines())),
}


@pytest.mark.parametrize("form", LOGS)
def test_a_log_with_other_things_in_it(save, form):
    assert [start["total_s"] for start in summary(save(LOGS[form]))["starts"]] == [30]


def test_files_beside_a_log(save, tmp_path):
    log, nccl = save(LOG, "job.out"), save(SOCKETS, "nccl.3")
    for paths in ([log, nccl], [tmp_path]):
        found = summary(*paths)
        assert (len(found["starts"]), "socket-transport" in finding_ids(found)) == (1, True)
    assert "only NCCL's lines" in vprof("summarize", nccl).err
    for text in (b"", b"Loading modules\n"):
        outcome = vprof("startup", log, save(text, "job.err"))
        assert (outcome.status, "job.err has none of vLLM's lines" in outcome.err) == (0, True)
    assert "is empty" in vprof("startup", save(b"", "job.err")).err
    assert vprof("summarize", log, save(b"", "run.nsys-rep")).status == 2


def test_a_models_weights_are_not_read_as_a_log(save, tmp_path):
    header = json.dumps({f"layers.{number}.weight": {"dtype": "BF16"} for number in range(3000)}).encode()
    save(len(header).to_bytes(8, "little") + header, "model.safetensors")
    save(random.Random(0).randbytes(99_000), "weights.bin")
    save(b'{"prompt": "a"}\n', "prompts.jsonl")
    save(FILES["config"], "config.json")
    save(LOGS["docker"], "docker.json")
    assert [kind for _, kind in folder_contents(Source.at(tmp_path))] == [Kind.MODEL, Kind.LOG]


def test_a_zeroed_trace_in_a_folder_is_not_passed_over(save, tmp_path):
    save(LOG)
    save(bytes(9000), "rank1.pt.trace.json")
    assert "rank1.pt.trace.json: is a binary file" in vprof("summarize", tmp_path).err


def test_routes_after_a_long_answer(save):
    long = lines(json.dumps({"choices": [{"text": "word " * 300_000, **CHOICE}]}))
    assert vprof_json("moe", save(long)) == vprof_json("moe", save(FILES["reply"]))


def test_the_top_of_a_kernel_table_keeps_its_shares(save):
    words = vprof("summarize", save(FILES["kernels"].rpartition(b"10.0,")[0])).words
    assert all(part in words for part in ("10.0 ms of summed", "MoE 6.00 ms 60%", "lists only its longest rows"))


BAD = {
    **{f"zeroed {kind}": (FILES[kind][:-30] + bytes(20) + FILES[kind][-10:], "NUL") for kind in ("kernels", "counts")},
    **{f"cut {kind}": (FILES[kind][:-9], "JSON") for kind in ("reply", "bench", "config")},
    **{f"nested {kind}": (FILES[kind][:-2] + b',"x":' + b"[" * 10**6, "JSON") for kind in ("reply", "bench", "config")},
    "cut counts": (FILES["counts"][:-16], "last layer has 2 of 4 experts"),
    "terabytes of routes": (ROUTES.replace(b"(60, 3, 2), }" + b" " * 10, b"(600000000000, 3, 2), }"), "it claims"),
    "absurd config": (FILES["config"].replace(b": 64", b": 64000000000"), "hidden_size must be"),
    "absurd head": (FILES["config"].replace(b"{", b'{"head_dim": 1e15,', 1), "head_dim must be"),
    "fenced": (b"```json\n" + FILES["bench"] + b"```", "code fence"),
    "code": (b"TOKENS, LAYERS, EXPERTS, TOP_K = 9, 3, 8, 2\nprint(TOKENS, LAYERS)\n", "is not a trace, a table"),
}


@pytest.mark.parametrize("form", BAD)
def test_a_bad_file_is_refused_with_its_cause(save, form):
    data, cause = BAD[form]
    outcome = vprof("summarize", path := save(data))
    assert (outcome.status, str(path) in outcome.err, cause in outcome.err) == (2, True, True), outcome


@pytest.mark.parametrize("kind", FILES)
def test_odd_values_never_give_a_traceback(save, kind):
    chance, data = random.Random(2), FILES[kind]
    odd = [b"0", b"-1", b"1e308", b"1e-320", b"NaN", b"null", b'""', b"[]", b"9" * 400, b"\xff", b""]
    for number in chance.choices(list(re.finditer(rb"\d+(\.\d+)?", data)), k=15):
        path = save(data[: number.start()] + chance.choice(odd) + data[number.end() :])
        assert vprof("summarize", path, "--json", "--gpu", "GB10", "--tp", "1").status in (0, 2)
