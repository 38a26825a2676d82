"""Simulated inputs of every kind. `python -m tests.exports.inputs FOLDER` exports them in both formats."""

import json
import os
import sys
import tempfile
from pathlib import Path

from tests.ceiling.models import MOE
from tests.logs.support import SimulatedCapture
from tests.support.cli import vprof
from tests.support.simulator import Late, Scenario, decode, prefill, simulate

SCENARIO = Scenario(
    prefill(64) + decode(6, batch=2),
    ranks=2,
    hosts=2,
    layers=2,
    markers="plugin",
    graph_trace="graph",
    late=Late(1, "slow_kernels"),
    clock_offsets_s=(0, 3.5),
    utc_errors_ms=(0, 2),
)
_TENSORS = ("lm_head.weight", "model.layers.0.mlp.gate.weight", "model.layers.1.mlp.gate.weight")
_HEADER = json.dumps({name: {"dtype": "U8", "shape": [64], "data_offsets": [0, 64]} for name in _TENSORS}).encode()
_STATS = "Engine 000: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 25.8 tokens/s, Running: 2 reqs"


def server_log(arguments="", ready_s=52):
    lines = [
        (0, "vLLM server version 0.35.0, serving model simulated"),
        (1, f"non-default args: {{'tensor_parallel_size': 2{arguments}}}"),
        (4, "Initializing a V1 LLM engine (v0.35.0) with config: model='simulated', tensor_parallel_size=2"),
        (38, "Loading weights took 30.00 seconds"),
        (ready_s, "Starting vLLM server on http://127.0.0.1:8000"),
        *((second, _STATS) for second in range(60, 120, 10)),
    ]
    stamp = "(APIServer pid=100) INFO 01-15 11:{:02}:{:02} [server.py:1] "
    return "".join(f"{stamp.format(*divmod(second, 60))}{text}\n" for second, text in lines)


DOCUMENTS = {
    "server.log": server_log().encode(),
    "config.json": json.dumps(MOE | {"architectures": ["SimulatedForCausalLM"]}).encode(),
    "model.safetensors": len(_HEADER).to_bytes(8, "little") + _HEADER + bytes(64),
    "counts.csv": b"layer,expert,count\n" + b"".join(b"%d,%d,%d\n" % (n // 8, n % 8, 1 + n % 8) for n in range(16)),
    "kernels.csv": b"Time (%),Total Time (ns),Instances,Name\n75.0,1500000,12,my_gemm\n25.0,500000,4,fused_moe\n",
    "bench.json": b'{"model_id": "simulated", "max_concurrency": 2, "completed": 2, "total_output_tokens": 64, '
    b'"output_throughput": 70.0, "median_tpot_ms": 25}',
    "link.txt": b"# Collective test starting: all_reduce_perf\n"
    b"#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong\n"
    b"  16384  8192  half  sum  -1  20.0  0.82  0.82  0  21.0  0.78  0.78  0\n",
}


def write_inputs(folder):
    truth = simulate(SCENARIO, folder)
    start = SimulatedCapture()
    start.mark("vprof/1 rank rank=0 world=2 tp=2 pp=1 dp=1 ep=1", 5, pid=3)
    start.mark("vprof/1 phase name=load_model", 5, 20, pid=3)
    start.compiler(21, 30)
    start.write(folder / "start.sqlite")
    for name, content in DOCUMENTS.items():
        (folder / name).write_bytes(content)
    return truth


def export(output, *arguments):
    """The name's ending chooses the format."""
    outcome = vprof("export", *arguments, "-o", output, "--format", Path(output).suffix[1:])
    assert outcome.status == 0, outcome.err
    return output


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # an export names its inputs as they were typed
        write_inputs(Path.cwd())
        export("table.sqlite", "kernels.csv")  # beside a trace, the file itself would be passed over
        for form in ("sqlite", "parquet"):
            export(target / f"format-1.{form}", ".")
