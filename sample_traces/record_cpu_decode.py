"""Records vllm-cpu-decode.nsys-rep with `vprof record`: vLLM's CPU build at TP 2, with random weights, decoding.

usage: python record_cpu_decode.py MODEL_FOLDER, with vllm, vprof and nsys on PATH.
It notes in vllm-cpu-decode.json what the client received during the window.
A report holds the host name, paths and the environments of other processes, so run this where those are fit to share.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.request import Request, urlopen

SERVER = "http://127.0.0.1:8000"
WARM_UP_STEPS = 8
REQUESTS, TOKENS = 4, 48
ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "HOME": os.environ["HOME"],
    "LANG": "C.UTF-8",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


def complete(requests, tokens):
    prompts = [f"Count on from {number}:" for number in range(requests)]
    body = json.dumps({"prompt": prompts, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}).encode()
    with urlopen(Request(f"{SERVER}/v1/completions", body, {"Content-Type": "application/json"})) as reply:
        return json.load(reply)["usage"]["completion_tokens"]


def wait_until_up(recorder):
    while recorder.poll() is None:
        try:
            return urlopen(f"{SERVER}/health").close()
        except OSError:
            time.sleep(1)
    sys.exit("The server did not start.")


def main(model):
    serve = ["vllm", "serve", model, "-tp", "2", "--load-format", "dummy", "--enforce-eager", "--host", "127.0.0.1"]
    serve += ["--max-model-len", "512", "--kv-cache-memory-bytes", str(1 << 27)]
    with tempfile.TemporaryDirectory() as folder:
        # Requests may reach the engine a step apart, so only a window of seconds is sure to hold all their tokens.
        record = ["vprof", "record", "-o", folder, "--skip", str(WARM_UP_STEPS), "--seconds", "10", "--"]
        with subprocess.Popen([*record, *serve], env=ENVIRONMENT) as recorder:
            try:
                wait_until_up(recorder)
                complete(1, WARM_UP_STEPS)
                received = complete(REQUESTS, TOKENS)
            except BaseException:
                recorder.terminate()
                raise
        if recorder.returncode:
            sys.exit(recorder.returncode)
        shutil.copyfile(next(Path(folder).glob("*.nsys-rep")), "vllm-cpu-decode.nsys-rep")
    note = {"requests": REQUESTS, "tokens_received": received}
    Path("vllm-cpu-decode.json").write_text(json.dumps(note) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
