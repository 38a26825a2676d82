"""What the plug-in adds to one step while nsys records: a worker's and the scheduler's share together.

usage: python -m benchmarks.plugin_cost
"""

import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace as Data

import msgspec

from tests.record import standin
from vprof.nsys.find import INSTALL_HINT, find_nsys
from vprof.plugin import vprof_plugin
from vprof.plugin.vprof_plugin.signals import Signals

BATCHES = (1, 32, 256)
ROUNDS, STEPS = 100, 100


class Output(msgspec.Struct):
    """A struct, as vLLM's is."""

    new_token_ids: list


def engine_step(requests, wrapped):
    """One decode step of an engine whose methods do nothing."""
    scheduled = standin.batch(cached={f"request-{number}": (1, 9) for number in range(requests)})
    outputs = {0: Data(outputs=[Output([0]) for _ in range(requests)])}
    worker = Data(vllm_config=standin.config(), rank=0, execute_model=lambda _: None, sample_tokens=lambda _: None)
    scheduler = Data(
        vllm_config=standin.config(),
        has_requests=lambda: True,
        schedule=lambda: scheduled,
        update_from_output=lambda *_: outputs,
    )
    if wrapped:
        vprof_plugin.watch_worker(worker, Signals.of_the_recorder())
        vprof_plugin.watch_scheduler(scheduler, Signals.of_the_recorder())

    def step():
        scheduler.has_requests()  # vLLM asks twice a step
        scheduler.has_requests()
        worker.execute_model(scheduler.schedule())
        worker.sample_tokens(None)
        scheduler.update_from_output(scheduled, None)

    return step


def microseconds(step):
    """Of CPU time, which other work on the machine disturbs less. Inside the window the plug-in never waits."""
    start = time.thread_time()
    for _ in range(STEPS):
        step()
    return (time.thread_time() - start) / STEPS * 1e6


def measure(requests):
    sys.modules.update(standin.modules())
    vprof_plugin.register()
    bare, wrapped = engine_step(requests, False), engine_step(requests, True)
    cost = statistics.median(microseconds(wrapped) - microseconds(bare) for _ in range(ROUNDS))
    if vprof_plugin.hooks.broken:
        sys.exit("The plug-in stepped aside, so nothing was measured.")
    print(f"batch {requests:>3}: {cost:.1f} us a step")


def main():
    nsys = find_nsys() or sys.exit(INSTALL_HINT)
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    # A process for each batch, since a name that nsys has seen before costs less.
    for requests in BATCHES:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "opened-1").touch()
            variables = {"VPROF_PLUGIN": "1", "VPROF_SIGNALS": folder, "VPROF_SKIP": "0", "VPROF_SECONDS": "600"}
            profile = [nsys, "profile", "--trace=nvtx", "--sample=none", "--cpuctxsw=none", f"--output={folder}/report"]
            command = [*profile, sys.executable, "-m", "benchmarks.plugin_cost", str(requests)]
            said = subprocess.check_output(command, env=os.environ | variables, text=True)
        print(*(line for line in said.splitlines() if line.startswith("batch")))


if __name__ == "__main__":
    measure(int(sys.argv[1])) if sys.argv[1:] else main()
