"""Writes simulated-two-nodes/: the logs of a made-up vLLM server on two nodes. No figure in them was measured.

The start takes 240 s, the second node reads its weights more slowly, and the compile cache is cold.
"""

import random
from datetime import datetime, timedelta
from pathlib import Path

BEGINNING = datetime(2026, 3, 2, 9, 0, 0)
MODEL = "example/simulated-moe"
VERSION = "0.25.0"
API, ENGINE = "APIServer pid=1", "EngineCore pid=120"


def line(second, process, message, level="INFO"):
    stamp = f"{BEGINNING + timedelta(seconds=second):%m-%d %H:%M:%S}"
    return second, f"{f'({process}) ' if process else ''}{level} {stamp} [simulated.py:1] {message}"


def worker(rank, host, pid, reading_s):
    name = f"Worker_TP{rank} pid={pid}"
    nccl = f"{host}:{pid}:{pid} [0] NCCL INFO"
    return [
        line(18, name, f"world_size=2 rank={rank} local_rank=0 distributed_init_method=tcp://192.0.2.1:29501"),
        (20, f"{nccl} comm 0x1 rank {rank} nRanks 2 nNodes 2 localRanks 1 localRank 0 MNNVL 0"),
        (21, f"{nccl} Channel 00/0 : {rank}[0] -> {1 - rank}[0] [send] via NET/IB/0"),
        line(24, name, "This log is simulated: no figure in it was measured"),
        line(24, name, f"rank {rank} in world size 2 is assigned as DP rank 0, PP rank 0, TP rank {rank}"),
        line(24, name, f"Starting to load model {MODEL}..."),
        line(26 + reading_s, name, f"Loading weights took {reading_s:.2f} seconds"),
        line(28 + reading_s, name, f"Model loading took 56.00 GiB memory and {reading_s + 4:.6f} seconds"),
        line(134, name, "Dynamo bytecode transform time: 10.00 s"),
        line(172, name, "Compiling a graph for compile range (1, 8192) takes 38.00 s"),
        line(172, name, "torch.compile took 48.00 s in total"),
        line(202, name, "Available KV cache memory: 30.00 GiB"),
        line(236, name, "Graph capturing finished in 30 secs, took 1.00 GiB"),
    ]


def serving():
    noise = random.Random(1)
    loads = [(1, 31.0)] * 6 + [(4, 84.0)] * 6 + [(8, 126.0)] * 6
    for window, (requests, rate) in enumerate(loads):
        arriving = window % 6 == 0
        yield line(
            260 + 10 * window,
            API,
            f"Engine 000: Avg prompt throughput: {requests * 100.0 * arriving} tokens/s, "
            f"Avg generation throughput: {rate * (0.5 if arriving else noise.uniform(0.98, 1.02)):.1f} tokens/s, "
            f"Running: {requests} reqs, Waiting: 0 reqs, GPU KV cache usage: {requests * 1.5}%",
        )


def main():
    config = f"model='{MODEL}', dtype=torch.bfloat16, tensor_parallel_size=2, enforce_eager=False"
    head = [
        line(0, API, f"vLLM server version {VERSION}, serving model {MODEL}"),
        line(0, API, f"non-default args: {{'model': '{MODEL}', 'nnodes': 2, 'tensor_parallel_size': 2}}"),
        line(10, ENGINE, f"Initializing a V1 LLM engine (v{VERSION}) with config: {config}"),
        *worker(0, "node-a", 180, 62),
        line(203, ENGINE, "GPU KV cache size: 320,000 tokens"),
        line(237, ENGINE, "init engine (profile, create kv cache, warmup model) took 113.00 s"),
        line(240, API, "Starting vLLM server on http://0.0.0.0:8000"),
        *serving(),
    ]
    other = [line(3, "", f"Launching vLLM (v{VERSION}) headless multiproc executor"), *worker(1, "node-b", 90, 96)]
    folder = Path(__file__).with_name("simulated-two-nodes")
    folder.mkdir(exist_ok=True)
    for name, lines in (("head.log", head), ("worker.log", other)):
        (folder / name).write_text("".join(f"{text}\n" for _, text in sorted(lines, key=lambda item: item[0])))


if __name__ == "__main__":
    main()
