"""Benchmark results, /metrics pages and a server to read them from, all invented."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate

from tests.support.cli import vprof_json

NEW_FINDINGS = {"queueing", "prefill-interference", "throughput-collapse", "poor-speculation"}
GAP_BOUNDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1.0, float("inf"))


def result(concurrency=4, rate=50.0, ttft=100.0, requests=100, **more):
    """A sound run of 500 tokens in and 200 out."""
    token_ms, total = 1000 / rate, rate * concurrency
    return {
        "model_id": "ours/tiny",
        "max_concurrency": concurrency,
        "request_rate": "inf",
        "duration": 200 * requests / total,
        "completed": requests,
        "failed": 0,
        "total_input_tokens": 500 * requests,
        "total_output_tokens": 200 * requests,
        "output_throughput": total,
        **{f"{name}_ttft_ms": ttft * times for name, times in (("mean", 1), ("median", 0.9), ("p99", 1.5))},
        **{f"{name}_{kind}_ms": token_ms for name in ("mean", "median", "p99") for kind in ("tpot", "itl")},
    } | more


def saved(folder, name, *contents):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(each if isinstance(each, str) else json.dumps(each) for each in contents) + "\n")
    return path


def printed(figures):
    """As `vllm bench serve` lays it out."""
    labels = {
        "completed": "Successful requests",
        "failed": "Failed requests",
        "max_concurrency": "Maximum request concurrency",
        "duration": "Benchmark duration (s)",
        "total_input_tokens": "Total input tokens",
        "total_output_tokens": "Total generated tokens",
        "output_throughput": "Output token throughput (tok/s)",
        "peak": "Peak output token throughput (tok/s)",
    }
    for kind in ("ttft", "tpot", "itl"):
        labels |= {f"{name}_{kind}_ms": f"{name.title()} {kind.upper()} (ms)" for name in ("mean", "median", "p99")}
    figures = figures | {"peak": 9999}
    lines = [f"{label + ':':<40} {figures[key]:<10.2f}" for key, label in labels.items() if key in figures]
    return "\n".join([" Serving Benchmark Result ".center(50, "="), *lines, "=" * 50])


def benchy_table(*tests):
    """Each test is its concurrency, tokens/s in all, and the best second's tokens/s in all."""
    lines = ["| model | test | t/s (total) | t/s (req) | peak t/s | peak t/s (req) | e2e_ttft (ms) |", "|---" * 7 + "|"]
    for clients, total, peak in tests:
        lines.append(
            f"| m | pp512 @ d1000 (c{clients}) | 900.00 ± 2.00 | 9 ± 1 | | | {700 * clients}.00 ± {clients}00 |"
        )
        lines.append(
            f"| m | tg32 @ d1000 (c{clients}) | {total} ± 0.50 | {total / clients} | {peak} | {peak / clients} | |"
        )
    return "\n".join(lines)


def histogram(name, labels, seconds, bounds=GAP_BOUNDS):
    counts = [sum(low < each <= high for each in seconds) for low, high in zip((0, *bounds), bounds, strict=False)]
    ends = [str(bound).replace("inf", "+Inf") for bound in bounds]
    lines = [
        f'vllm:{name}_bucket{{{labels},le="{end}"}} {count}'
        for end, count in zip(ends, accumulate(counts), strict=True)
    ]
    return [*lines, f"vllm:{name}_count{{{labels}}} {len(seconds)}", f"vllm:{name}_sum{{{labels}}} {sum(seconds)}"]


def page(gaps=(0.02,) * 100, firsts=(0.06,) * 2, queued=(), engines=1, started=1000, batch=1, **series):
    """Of a server whose every engine saw these gaps and first tokens. Each keyword is one more series."""
    series = {
        "generation_tokens_total": len(gaps) + len(firsts),
        "prompt_tokens_total": 100 * len(firsts),
        "iteration_tokens_total_count": len(gaps) / batch,
        "num_requests_running": 0,
        "num_requests_waiting": 0,
        "kv_cache_usage_perc": 0,
    } | series
    lines = ["# TYPE python_info gauge", f"process_start_time_seconds {started}"]
    for engine in range(engines):
        labels = f'engine="{engine}",model_name="ours/tiny"'
        lines += [f"vllm:{name}{{{labels}}} {value}" for name, value in series.items()]
        lines.append(f'vllm:request_success_total{{{labels},finished_reason="stop"}} {len(firsts)}')
        lines += histogram("inter_token_latency_seconds", labels, gaps)
        lines += histogram("time_to_first_token_seconds", labels, firsts)
        lines += histogram("request_queue_time_seconds", labels, queued)
    return "\n".join(lines) + "\n"


def loads_in(*inputs):
    return vprof_json("requests", *inputs)["loads"]


def found_in(*inputs):
    return {finding["id"]: finding for finding in vprof_json("summarize", *inputs)["findings"]}


@contextmanager
def serving(routes):
    """A real server on loopback. A route has a list of bodies, given in turn, or a function that answers by itself.

    Yields its address, and the list of the requests that it got.
    """
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def parse_request(self):
            is_sound = super().parse_request()
            asked.append((self.command, self.path, self.headers.get("Authorization")) if is_sound else None)
            return is_sound

        def do_GET(self):
            answer = routes.get(self.path, lambda handler: handler.reply(404))
            with suppress(ConnectionError):
                if callable(answer):
                    answer(self)
                else:
                    self.reply(200, answer.pop(0) if len(answer) > 1 else answer[0])

        def reply(self, status, body="", **headers):
            data = body.encode() if isinstance(body, str) else body
            self.send_response(status)
            for name, value in ({"Content-Length": len(data)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()
