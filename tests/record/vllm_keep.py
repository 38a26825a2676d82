"""A user's commands around real vLLM. They are one program, as they may have to share a network of their own.

usage: python -m tests.record.vllm_keep NSYS FOLDER SCENE SERVER_COMMAND...
"""

import base64
import io
import json
import os
import re
import signal
import sys
import time
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np

from tests.record.support import PATIENCE_S, VPROF, Recorder
from tests.record.vllm_load import PORT

AGAIN = ("--load 2", "--load 1 --prompt-tokens 64", "--load 4 --reply-tokens 32")
KEPT = "The server keeps running"


def record(options, *server):
    command = [*VPROF, "record", *options.split(), *(["-o", "out", "--", *server] if server else [])]
    return Recorder(command, folder, nsys, os.environ)


def keep(server):
    kept = record("--load 1,4 --keep", *server)
    kept.wait_for(KEPT)
    for options in AGAIN:
        record(f"--again out {options}").finish()
    kept.ctrl_c()
    kept.finish()


def follow(server):
    """On another node."""
    kept = record("", *server)
    kept.wait_for("Writing the report")
    while not list(folder.glob(f"out-{len(AGAIN) + 1}/*.sqlite")):
        assert kept.process.poll() is None
        time.sleep(1)
    time.sleep(10)  # for the head to stop first
    kept.ctrl_c()
    kept.finish()


def interrupt(server):
    recorder = record("--load 1,4 --keep", *server)
    recorder.wait_for(os.environ["STAGE"])
    recorder.ctrl_c()
    recorder.finish(int(os.environ["STATUS"]))


def kill_the_engine(server):
    kept = record("--load 1 --keep", *server)
    kept.wait_for(KEPT)
    os.kill(int(re.search(r"\(EngineCore\w* pid=(\d+)\)", kept.said.read_text())[1]), signal.SIGKILL)
    kept.finish(2)


def outlive_the_head(server):
    """On another node, where the user presses Ctrl-C once the head has ended, unless this has ended with it."""
    recorder = record("", *server)
    while not (folder.parent / "head-ended").exists():
        time.sleep(0.5)
    if recorder.process.poll() is None:
        recorder.ctrl_c()
    recorder.finish(recorder.process.wait(PATIENCE_S))


def routes(server):
    """Saves the routes of replies that begin before the window, and end after it."""
    recorder = record("--experts --skip 5 --steps 30", *server)
    recorder.wait_for("Application startup complete")
    replies = [
        complete(prompt, 20) for prompt in ("one two three " * 20, "Why is the sky blue?", "one two three " * 20)
    ]
    recorder.finish()
    arrays = [np.load(io.BytesIO(base64.b64decode(reply["choices"][0]["routed_experts"]))) for reply in replies]
    np.save(folder / "routes.npy", np.concatenate(arrays))


def preempt(server):
    recorder = record("--load 4 --prompt-tokens 100 --reply-tokens 200", *server)
    recorder.finish()


def complete(prompt, tokens):
    body = json.dumps({"prompt": prompt, "max_tokens": tokens, "ignore_eos": True}).encode()
    request = Request(f"http://127.0.0.1:{PORT}/v1/completions", body, {"Content-Type": "application/json"})
    with urlopen(request, timeout=600) as reply:
        return json.load(reply)


if __name__ == "__main__":
    nsys, folder, scene = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    scenes = (keep, follow, interrupt, kill_the_engine, outlive_the_head, routes, preempt)
    {each.__name__: each for each in scenes}[scene](sys.argv[4:])
