"""Invented models of a usual size, and small logs and benchmarks of them."""

import json

from tests.logs.support import server, stats

# 8.0 billion parameters. A token takes 128 kB of KV cache.
DENSE = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "vocab_size": 128_000,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14_336,
    "max_position_embeddings": 32_768,
    "tie_word_embeddings": False,
}
MOE = DENSE | {
    "num_experts": 64,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 1024,
    "num_nextn_predict_layers": 1,
}
TOO_LARGE = MOE | {"num_experts": 192}  # 147 GiB


def write(folder, name, text):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def config(folder, fields=DENSE, name="model"):
    return write(folder, f"{name}/config.json", json.dumps(fields)).parent


def log(folder, rates, *more_lines, settings="", tp=1, gib=15):
    """`rates` has the tokens/s per request at each batch size."""
    lines = server(config=f"tensor_parallel_size={tp}, speculative_config=None, {settings}", gib=gib)
    windows = [stats(40 + 10 * n, batch * rates[batch], batch) for n, batch in enumerate(sorted(4 * [*rates]))]
    return write(folder, "server.log", "\n".join([*lines[:-2], *more_lines, *lines[-2:], *windows]))


def bench(folder, name="bench.json", concurrency=1, prompt=256, answer=256, **figures):
    totals = {"completed": 10, "total_input_tokens": 10 * prompt, "total_output_tokens": 10 * answer}
    return write(
        folder, name, json.dumps({"output_throughput": 9, "max_concurrency": concurrency, **totals, **figures})
    )


def nccl_tests(folder, time_us, hosts=()):
    rows = [f"{2**power} {2**power // 4} float sum -1 {time_us} 1 1 0 {time_us} 1 1 0" for power in range(3, 21)]
    head = [
        "# Collective test starting: all_reduce_perf",
        "# nThread 1 nGpus 1 minBytes 8 maxBytes 1048576 step: 2(factor) warmup iters: 5 iters: 20",
        *(f"#  Rank  {rank} Group  0 Pid 7 on {host} device  0 [0x1] A GPU" for rank, host in enumerate(hosts)),
        "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong",
    ]
    return write(folder, "nccl.txt", "\n".join([*head, *rows]))


def one(run, **change):
    return run.plan(change).outcomes[0]
