"""Records a folder of vllm-cpu-server/: vLLM's CPU build, with random weights, under a load of streaming clients.

usage: python record_cpu_server.py MODEL_FOLDER OUTPUT_FOLDER [OPTION...] [-- FLAG OF VLLM...], with vllm and vprof on
PATH. It saves the pages that vprof would read, and in client.json what the clients' own clocks saw between the two
/metrics pages. It then runs `vprof summarize` on the live server, and prints that beside the clients' figures.
The log and the pages hold the model's path, so give a short relative one.
"""

import argparse
import gzip
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import Request, urlopen

from record_cpu_decode import ENVIRONMENT, SERVER

WARM_UP_S, BETWEEN_PAGES_S = 12, 5
SHORT_PROMPT = 16


class Clients:
    """Each sends its next request when the last has ended, or after a pause."""

    def __init__(self):
        self.stopped, self.threads = threading.Event(), []
        self.first_tokens, self.gaps = [], []  # (when, seconds, prompt tokens) and (when, seconds, tokens)

    def add(self, prompt_tokens, output_tokens, pause_s=0):
        def ask_again_and_again():
            while not self.stopped.wait(pause_s):
                self.stream(prompt_tokens, output_tokens)

        self.threads.append(threading.Thread(target=ask_again_and_again))
        self.threads[-1].start()

    def stream(self, prompt_tokens, output_tokens):
        asked = {
            "prompt": random.choices(range(100, 40_000), k=prompt_tokens),
            "max_tokens": round(output_tokens * random.uniform(0.7, 1.3)),
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        request = Request(f"{SERVER}/v1/completions", json.dumps(asked).encode(), {"Content-Type": "application/json"})
        last, received = time.monotonic(), 0
        with urlopen(request) as reply:
            for chunk in (json.loads(line[6:]) for line in reply if line.startswith(b"data: {")):
                now, tokens = time.monotonic(), chunk["usage"]["completion_tokens"] - received
                if tokens and received:
                    self.gaps.append((now, now - last, tokens))
                elif tokens:
                    self.first_tokens.append((now, now - last, prompt_tokens))
                last, received = now, received + tokens

    def seen(self, start, end):
        gaps = [(seconds, tokens) for when, seconds, tokens in self.gaps if start <= when < end]
        firsts = [(seconds, prompt) for when, seconds, prompt in self.first_tokens if start <= when < end]
        long_firsts = [seconds for seconds, prompt in firsts if prompt > SHORT_PROMPT]
        times, tokens = [seconds for seconds, _ in gaps], sum(tokens for _, tokens in gaps)
        usual = statistics.median(times)
        return {
            "seconds": end - start,
            "tokens_per_s_per_request": tokens / sum(times),
            "tokens_per_s": (tokens + len(firsts)) / (end - start),
            "ttft_ms": 1000 * statistics.mean(seconds for seconds, _ in firsts) if firsts else None,
            "long_prompts_ttft_ms": 1000 * statistics.mean(long_firsts) if long_firsts else None,
            "median_gap_ms": 1000 * usual,
            "longest_gap_ms": 1000 * max(times),
            "lost_share": sum(gap - usual for gap in times if gap > 2 * usual) / sum(times),
        }

    def stop(self):
        self.stopped.set()
        for thread in self.threads:
            thread.join()


def page(path):
    with urlopen(SERVER + path) as reply:
        return reply.read()


def wait_until_ready(server):
    while server.poll() is None:
        with suppress(OSError):
            return page("/health")
        time.sleep(1)
    sys.exit("vLLM did not start: see server.log")


def save_pages(clients, folder):
    (folder / "models.json").write_bytes(page("/v1/models"))
    (folder / "version.json").write_bytes(page("/version"))
    before, start = page("/metrics"), time.monotonic()
    time.sleep(BETWEEN_PAGES_S)
    after, end = page("/metrics"), time.monotonic()
    for name, text in (("before", before), ("after", after)):
        (folder / f"{name}.txt.gz").write_bytes(gzip.compress(text, mtime=0))
    (folder / "client.json").write_text(json.dumps(clients.seen(start, end), indent=1) + "\n")


def ask_vprof(clients, log_path):
    """The server's log shows when vprof read each page, and the clients' figures are of the time between."""
    reads = []
    with log_path.open() as log:
        log.read()
        with subprocess.Popen(["vprof", "summarize", SERVER, "--json"], stdout=subprocess.PIPE) as asking:
            while len(reads) < 2 and asking.poll() is None:
                reads += [time.monotonic()] * log.read().count("GET /metrics")
                time.sleep(0.005)
            summary = json.load(asking.stdout)
    print(json.dumps({"clients": clients.seen(*reads), "vprof": summary}), flush=True)


def main():
    own = list(itertools.takewhile(lambda word: word != "--", sys.argv[1:]))
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--long-prompts", type=int, metavar="TOKENS", help="one more client, which sends these")
    parser.add_argument("--pause", type=float, default=0.5, help="seconds between the long prompts")
    parser.add_argument("--asks", type=int, default=1, help="how often to run vprof")
    options = parser.parse_args(own)
    options.folder.mkdir(parents=True, exist_ok=True)
    command = ["vllm", "serve", options.model, "--load-format", "dummy", "--enforce-eager", "--host", "127.0.0.1"]
    environment = ENVIRONMENT | {"TMPDIR": os.environ.get("TMPDIR", "/tmp")}
    with (options.folder / "server.log").open("w") as log:
        server = subprocess.Popen(command + sys.argv[len(own) + 2 :], stdout=log, stderr=log, env=environment)
    try:
        wait_until_ready(server)
        clients = Clients()
        for _ in range(options.clients):
            clients.add(SHORT_PROMPT, options.output_tokens)
        if options.long_prompts:
            clients.add(options.long_prompts, 1, options.pause)
        try:
            time.sleep(WARM_UP_S)
            save_pages(clients, options.folder)
            for _ in range(options.asks):
                ask_vprof(clients, options.folder / "server.log")
        finally:
            clients.stop()
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    main()
