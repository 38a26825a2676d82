"""Load for real vLLM. Each mode writes to RESULT how many tokens the client received in the recorded window.

usage: vllm_load.py serve RESULT RECORD_COMMAND...
       vllm_load.py offline RESULT MODEL [SPECULATIVE_CONFIG]
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import Request, urlopen

SKIP, STEPS = 3, 16
PORT = 8137
PROMPT = "one two three four " * 8
# Random weights repeat themselves only when few tokens are allowed, and n-gram drafts need repeats.
ALLOWED_TOKENS = [100, 200]


def complete(tokens):
    body = {"prompt": PROMPT, "max_tokens": tokens, "ignore_eos": True, "allowed_token_ids": ALLOWED_TOKENS}
    request = Request(
        f"http://127.0.0.1:{PORT}/v1/completions",
        json.dumps(body | {"temperature": 0}).encode(),
        {"Content-Type": "application/json"},
    )
    with urlopen(request, timeout=600) as reply:
        return json.load(reply)["usage"]["completion_tokens"]


def serve(*command):
    recorder = subprocess.Popen(command)
    try:
        while recorder.poll() is None:
            try:
                urlopen(f"http://127.0.0.1:{PORT}/health", timeout=5).close()
                break
            except OSError:
                time.sleep(0.5)
        for _ in range(SKIP):
            complete(1)
        received = complete(STEPS)
    except BaseException:
        recorder.terminate()
        raise
    finally:
        status = recorder.wait()
    assert status == 0
    return received


def offline(result, model, speculative_config="null"):
    from vllm import LLM, SamplingParams

    engine = LLM(
        model,
        load_format="dummy",
        enforce_eager=True,
        max_model_len=512,
        kv_cache_memory_bytes=1 << 27,
        speculative_config=json.loads(speculative_config),
    ).llm_engine
    sampling = SamplingParams(max_tokens=200, ignore_eos=True, temperature=0, allowed_token_ids=ALLOWED_TOKENS)
    engine.add_request("only", PROMPT, sampling)
    so_far = [0]
    while len(so_far) <= SKIP + STEPS:
        so_far += [len(output.outputs[0].token_ids) for output in engine.step()]
    Path(result).write_text(str(so_far[SKIP + STEPS] - so_far[SKIP]))


if __name__ == "__main__":
    mode, result, *rest = sys.argv[1:]
    if mode == "serve":
        Path(result).write_text(str(serve(*rest)))
    else:
        offline(result, *rest)
