"""What a capture says of itself, beside simulated traces, which have the kernels that a CPU's capture lacks."""

import json
import math
import shutil
from pathlib import Path

import pytest

import vprof
from tests.logs.support import server
from tests.record import standin
from tests.support import cli
from vprof.errors import VprofError

SAMPLES = Path(vprof.__file__).parents[1] / "sample_traces"
CONFIG = json.loads((SAMPLES / "simulated-moe" / "config.json").read_text())
SPARKS = SAMPLES / "simulated-two-sparks"
SETTINGS = {"tp": 2, "pp": 1, "dp": 1, "ep": 1, "nodes": 2, "draft_tokens": 0, "kv_cache_dtype": "auto"}


def described(folder, **fields):
    folder.mkdir(exist_ok=True)
    path = folder / "host.json"
    path.write_text(json.dumps({"vprof_capture": 1, "host": "host", "settings": SETTINGS, "config": CONFIG} | fields))
    return path


@pytest.fixture
def capture(tmp_path):
    def capture(**fields):
        """One node's report, which is all that need be named."""
        report = described(tmp_path / "capture", **fields).with_suffix(".sqlite")
        shutil.copy(SPARKS / "spark-0.sqlite", report)
        return report

    return capture


def finding(run, name):
    return next((found for found in run.summary().findings if found.id == name), None)


def test_ceiling_ops_and_plan_need_no_other_input(capture, tmp_path):
    report = capture(version="0.35.0")
    run, by_hand = vprof.load(report), vprof.load(SPARKS / "spark-0.sqlite", SAMPLES / "simulated-moe")
    assert run.ceiling().bytes_per_step == by_hand.ceiling().bytes_per_step
    assert run.ops().ops["op"].tolist() == by_hand.ops().ops["op"].tolist()
    assert run.summary().plan.baseline.measured_step_ms == by_hand.plan().baseline.measured_step_ms
    assert run.summary().deployment.sources["version"] == "plug-in"
    assert by_hand.summary().plan is None


def test_an_export_carries_it_and_counts_once_beside_it(capture, tmp_path):
    report = capture(experts={"top_k": 2, "counts": [[30, 10, 20, 20]]}, config=CONFIG | {"token": standin.SECRET})
    export = tmp_path / "export.sqlite"
    assert cli.vprof("export", report, "-o", export).status == 0
    assert standin.SECRET.encode() not in export.read_bytes()
    assert vprof.load(export).ceiling().bytes_per_step == vprof.load(report).ceiling().bytes_per_step
    assert vprof.load(export, report).moe().experts.tokens == vprof.load(export).moe().experts.tokens == 40


def test_that_of_another_run_is_left_out_with_all_that_it_holds(capture):
    run = vprof.load(capture(settings=SETTINGS | {"tp": 1}, experts={"top_k": 1, "counts": [[3, 1]]}))
    assert "the TP size is 1 in the description and" in finding(run, "inputs-disagree").text
    assert (run.summary().ceiling, run.moe().experts) == (None, None)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: text.replace('"tp": 2', '"tp": "two"'), r"is damaged .*settings\.tp"),
        (lambda text: text.replace('"vprof_capture": 1', '"vprof_capture": 2'), "Upgrade vprof"),
    ],
)
def test_a_damaged_or_newer_one_is_refused(capture, damage, message):
    path = capture().with_suffix(".json")
    path.write_text(damage(path.read_text()))
    with pytest.raises(VprofError, match=f"host.json: .*{message}"):
        vprof.load(path.parent)


def small_model(tmp_path, tp=2, config=None, dtype="bfloat16", more=None, **bytes_each):
    """The stand-in's model, with no trace. `bytes_each` is of a number in the weights whose names hold that word."""
    worker = standin.Worker(standin.config(tp))
    weights = [
        {"name": name, "bytes": int(math.prod(held.shape) * next((n for w, n in bytes_each.items() if w in name), 2))}
        for name, held in worker.get_model().named_parameters()
    ]
    sizes = {weight["name"]: weight["bytes"] for weight in weights} | (more or {})
    weights = [{"name": name, "bytes": size} for name, size in sizes.items() if size is not None]
    settings = SETTINGS | {"tp": tp, "nodes": tp, "dtype": dtype}
    path = described(tmp_path, config=config or standin.MODEL, weights=weights, settings=settings)
    return vprof.load(path, gpu="GB10")


def parts(run):
    return run.ceiling().parts.set_index("part")["bytes"].to_dict()


@pytest.mark.parametrize("tp", [1, 2])
def test_loaded_sizes_outrank_the_config(tmp_path, tp):
    plain, smaller = (parts(small_model(tmp_path, tp, **sizes)) for sizes in ({}, {"lm_head": 1, "experts": 0.5}))
    assert plain["output head"] == 1000 * 64 * 2 / tp
    assert smaller == plain | {"output head": plain["output head"] / 2, "routed experts": plain["routed experts"] / 4}


@pytest.mark.parametrize("missing", [{"o_proj": 0}, {"experts": 0.01}, {"o_proj": 4}])
def test_weights_that_a_kernel_has_taken_away_or_copied_leave_the_config_to_count(tmp_path, missing):
    run = small_model(tmp_path, **missing)
    assert parts(run) == parts(small_model(tmp_path))
    assert any("does not list them all" in words for words in run.ceiling().assumptions)


def test_mla_reads_the_halves_of_kv_b_proj_and_not_the_whole_as_well(tmp_path):
    attention = "model.layers.0.self_attn"
    copies = {f"{attention}.o_proj.weight": None, f"{attention}.kv_b_proj.weight": 64 * 64}
    copies |= {f"{attention}.mla_attn.{half}": 32 * 64 for half in ("W_UV", "W_UK_T")}
    run = small_model(tmp_path, more=copies)
    assert parts(run) == parts(small_model(tmp_path))
    assert "The weights' sizes are those that vLLM loaded." in run.ceiling().assumptions


def test_a_tied_model_served_in_32_bits_reads_twice_as_much(tmp_path):
    tied = {"config": standin.MODEL | {"tie_word_embeddings": True}, "more": {"lm_head.weight": None}}
    narrow, wide = small_model(tmp_path, **tied), small_model(tmp_path, **tied, dtype="float32", weight=4)
    assert parts(wide) == {part: 2 * size for part, size in parts(narrow).items()}
    assert wide.summary().deployment.kv_dtype == "float32"


def test_the_log_knows_of_replicas_that_a_node_does_not(tmp_path):
    log = tmp_path / "head.log"
    log.write_text("INFO 01-01 00:00:00 [utils.py:1] non-default args: {'model': 'm', 'data_parallel_size': 2}\n")
    path = described(tmp_path, config=None, settings={"tp": 1, "dp": 1, "nodes": 1})
    assert vprof.load(path, log).summary().deployment.dp == 2


def test_the_config_is_read_as_vllm_leaves_it(tmp_path):
    modelopt = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    quantised = described(tmp_path, config=standin.MODEL | {"quantization_config": modelopt})
    assert "FP8" in set(vprof.load(quantised, gpu="GB10").ceiling().parts["dtype"])
    dense = described(tmp_path, config=standin.MODEL | {"num_experts": 0})
    assert vprof.load(dense, gpu="GB10").ceiling().is_moe is False


def gpu(name, mhz, reasons=0, busy=96, max_mhz=3003, uuid="GPU-a"):
    samples = [
        {"mhz": each, "max_mhz": max_mhz, "watts": 14, "busy_percent": busy, "celsius": 50, "reasons": reasons}
        for each in mhz
    ]
    return {"index": 0, "uuid": uuid, "name": name, "samples": samples}


@pytest.mark.parametrize(
    ("watched", "advice"),
    [
        (gpu("NVIDIA GB10", [721, 721, 708]), "unplug its power supply"),
        (gpu("NVIDIA GB10", [513, 513], reasons=0x4), "unplug its power supply"),
        (gpu("NVIDIA GB10", [900, 950], reasons=0x20), "fans"),
        (gpu("NVIDIA H100", [345, 345], reasons=0x88, max_mhz=1980), "power supply and cables"),
        (gpu("NVIDIA H100", [600, 600], reasons=0x2, max_mhz=1980), "--reset-applications-clocks"),
        (gpu("NVIDIA GB10", [2411, 2398]), None),
        (gpu("NVIDIA GB10", [2100, 2100], reasons=0x2), None),  # capped against heat, as some owners do
        (gpu("NVIDIA GB10", [208, 208, 2411]), None),  # waking up
        (gpu("NVIDIA GB10", [208, 208, 208], busy=0), None),
        (gpu("NVIDIA GB10", [721]), None),
        (gpu("NVIDIA GB10", [None, None]), None),
        (gpu("NVIDIA GB10", [721, 721], uuid="GPU-theirs"), None),
        (gpu("NVIDIA L4", [1000, 1000], reasons=0x4, max_mhz=2040), None),  # its usual state under load
    ],
)
def test_a_low_clock_is_told_with_its_remedy(tmp_path, watched, advice):
    found = finding(vprof.load(described(tmp_path, gpus=[watched], workers=[{"rank": 0, "uuid": "a"}])), "low-clock")
    assert advice in found.fix if advice else found is None


@pytest.mark.parametrize(("mhz", "status"), [(700, "confirmed"), (2400, "ruled out"), (1500, "possible")])
def test_the_clock_settles_whether_it_explains_a_low_rate(tmp_path, mhz, status):
    watched = [gpu("NVIDIA GB10", [mhz] * 3), gpu("NVIDIA GB10", [2400] * 3) | {"index": 1}]
    causes = vprof.load(described(tmp_path, gpus=watched), gpu="GB10", rate=8).summary().expected.causes
    assert [cause.status for cause in causes if cause.name == "a low GPU clock"] == [status]


@pytest.mark.parametrize(("device", "advised"), [({"gpu": "NVIDIA GB10"}, True), ({"read_gb_s": 40.0}, False)])
def test_nodes_without_gpus_are_not_asked_for_nccls_log(tmp_path, device, advised):
    (tmp_path / "host.log").write_text("\n".join(server(args=", 'nnodes': 2")))
    run = vprof.load(
        described(tmp_path, config=None, settings={}, workers=[{"rank": 0} | device]), tmp_path / "host.log"
    )
    assert ("transport-unknown" in [finding.id for finding in run.summary().findings]) is advised


def test_a_low_clock_is_worth_no_more_than_the_kernels_time(capture):
    run = vprof.load(capture(gpus=[gpu("NVIDIA GB10", [600, 600])]))
    decode = run.summary().phases["decode"]
    saved = 0.75 * decode.share("attention", "gemm", "moe", "norm_act", "sampling", "memory", "other")
    assert finding(run, "low-clock").gain_percent == pytest.approx(100 * saved / (1 - saved), rel=0.05)


@pytest.mark.parametrize(("speedup", "is_a_fault"), [(1.02, False), (1.3, True)])
def test_the_steps_before_the_window_give_the_profilers_cost(capture, speedup, is_a_fault):
    decode = vprof.load(SPARKS / "spark-0.sqlite").summary().phases["decode"]
    like, other_batch = [decode.batch, 100, decode.step_ms / speedup], [decode.batch + 1, 100, 1.0]
    run = vprof.load(capture(skipped_steps=[[decode.batch, 100, 900.0], *[like] * 8, *[other_batch] * 20]))
    (cost,) = run.summary().profiler_cost
    assert (cost.requests, cost.cost_percent) == (decode.batch, pytest.approx(100 * (speedup - 1)))
    assert bool(finding(run, "profiler-overhead")) is is_a_fault
    assert any("profiler's cost" in note for note in run.summary().notes) is not is_a_fault
    unprofiled = run.summary().phases["decode"].unprofiled_step_ms
    assert unprofiled.likely == pytest.approx(max(decode.mean_step_ms / speedup, unprofiled.low))


def test_too_few_skipped_steps_give_no_cost(capture):
    decode = vprof.load(SPARKS / "spark-0.sqlite").summary().phases["decode"]
    assert vprof.load(capture(skipped_steps=[[decode.batch, 100, 1.0]] * 7)).summary().profiler_cost == []


def test_a_worker_nodes_start_is_over_once_its_workers_have_described_themselves(tmp_path):
    log = SAMPLES / "simulated-two-nodes" / "worker.log"
    assert finding(vprof.load(log), "start-unfinished")
    run = vprof.load(log, described(tmp_path, config=None, settings={}))
    assert [start.outcome for start in run.summary().starts] == ["ready"]
    assert not finding(run, "start-unfinished")


def test_format_1_opens_whole():
    """The file is of the stand-in engine, and is never made again: every release must read it as it is."""
    summary = vprof.load(Path(__file__).with_name("format-1.json")).summary()
    assert (summary.deployment.version, summary.deployment.tp, summary.deployment.max_num_seqs) == ("0.35.0", 2, 64)
    assert summary.loads[0].tokens_per_s == pytest.approx(44.442, abs=0.001)
    assert (summary.moe.experts.tokens, summary.gpu_clocks[0].mhz) == (681, 721)
    assert "The weights' sizes are those that vLLM loaded." in summary.ceiling.assumptions
