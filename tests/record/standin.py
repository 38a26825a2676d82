"""A small stand-in for vLLM: its plug-in loading, class names and batch queue, with a thread in place of the GPU."""

import argparse
import itertools
import multiprocessing
import os
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import entry_points
from multiprocessing.connection import Client, Listener
from types import ModuleType
from types import SimpleNamespace as Data

import nvtx

REQUESTS = ("a", "b", "c")
PROMPT_TOKENS = 7


def config(tp=1, **parallel):
    defaults = {
        "tensor_parallel_size": tp,
        "pipeline_parallel_size": 1,
        "data_parallel_size": 1,
        "data_parallel_rank": 0,
        "enable_expert_parallel": False,
        "distributed_executor_backend": "mp",
    }
    return Data(parallel_config=Data(**defaults | parallel), model_config=Data())


def batch(new=(), cached=(), drafts=()):
    """`new` maps requests to tokens; `cached` to tokens and how many have been output."""
    new, cached = dict(new), dict(cached)
    tokens = new | {request: count for request, (count, _) in cached.items()}
    return Data(
        total_num_scheduled_tokens=sum(tokens.values()),
        num_scheduled_tokens=tokens,
        scheduled_new_reqs=[Data(req_id=request) for request in new],
        scheduled_cached_reqs=Data(req_ids=list(cached), num_output_tokens=[done for _, done in cached.values()]),
        scheduled_spec_decode_tokens=dict(drafts),
    )


class Worker:
    def __init__(self, vllm_config, rank=0, gpu_s=0):
        self.vllm_config, self.rank, self.gpu_s = vllm_config, rank, gpu_s
        self.gpu = ThreadPoolExecutor(1)

    def init_device(self):
        return "device"

    def compile_or_warm_up_model(self):
        self.execute_model(batch(new={"warm-up": 1}))
        self.sample_tokens(None).result()

    def execute_model(self, scheduler_output):
        if scheduler_output.total_num_scheduled_tokens:
            self.gpu.submit(self._kernel, getattr(scheduler_output, "number", 0))

    def sample_tokens(self, grammar_output):
        return self.gpu.submit(int)

    def _kernel(self, number):
        with nvtx.annotate(f"kernel {number}"):
            time.sleep(self.gpu_s)


class WorkerWrapperBase:
    def __init__(self, worker):
        self.worker = worker

    def init_device(self):
        return self.worker.init_device()


class Scheduler:
    def __init__(self, vllm_config, steps=0):
        self.vllm_config, self.steps, self.calls = vllm_config, steps, itertools.count(1)
        self.number = 0

    def has_requests(self):
        return self.number < self.steps

    def schedule(self):
        if next(self.calls) % 5 == 0:
            return batch()
        self.number += 1
        if self.number == 1:
            output = batch(new=dict.fromkeys(REQUESTS, PROMPT_TOKENS))
        else:
            output = batch(cached=dict.fromkeys(REQUESTS, (1, self.number)))
        output.number = self.number
        return output

    def update_from_output(self, scheduler_output, model_output):
        return {0: Data(outputs=[Data(new_token_ids=[0]) for _ in scheduler_output.num_scheduled_tokens])}


def modules():
    """Subclasses, so that what one test patches does not reach the next."""
    homes = {"vllm.v1.worker.worker_base": WorkerWrapperBase, "vllm.v1.core.sched.scheduler": Scheduler}
    found = {name: ModuleType(name) for name in homes}
    for name, base in homes.items():
        setattr(found[name], base.__name__, type(base.__name__, (base,), {}))
    return found


def load_plugins():
    sys.modules.update(modules())
    for plugin in entry_points(group="vllm.general_plugins"):
        plugin.load()()


def start_worker(options, rank):
    remote = bool(options.headless)
    worker = Worker(config(options.tp, node_rank_within_dp=int(remote)), rank, options.gpu_s)
    sys.modules["vllm.v1.worker.worker_base"].WorkerWrapperBase(worker).init_device()
    if options.hang:
        print("hanging", flush=True)
        time.sleep(600)
    worker.compile_or_warm_up_model()
    return worker


def run_step(worker, scheduled):
    worker.execute_model(scheduled)
    return worker.sample_tokens(None) if scheduled.total_num_scheduled_tokens else worker.gpu.submit(int)


def serve(options, rank, connection):
    load_plugins()
    worker = start_worker(options, rank)
    connection.send("ready")
    while True:
        try:
            run_step(worker, connection.recv()).add_done_callback(lambda _: connection.send("done"))
        except (EOFError, OSError):
            time.sleep(600)  # as vLLM's workers do, it outlives its engine


def run_engine(options):
    load_plugins()
    connections, processes = [], []
    if options.head:
        connections.append(Listener(options.head).accept())
    for rank in range(options.tp - len(connections) if options.tp > 1 else 0):
        ours, theirs = multiprocessing.get_context("spawn").Pipe()
        processes.append(
            multiprocessing.get_context("spawn").Process(
                target=serve, args=(options, rank, theirs), name=f"VllmWorker-{rank}"
            )
        )
        processes[-1].start()
        connections.append(ours)
    local = None if connections else start_worker(options, 0)
    for connection in connections:
        connection.recv()
    settings = config(options.tp, nnodes=2 if options.head else 1, distributed_executor_backend=options.backend)
    scheduler = sys.modules["vllm.v1.core.sched.scheduler"].Scheduler(settings, options.steps)
    print("INFO:     Application startup complete.", file=sys.stderr, flush=True)
    time.sleep(options.idle_s)
    queue = deque()
    while queue or scheduler.has_requests():
        if scheduler.has_requests():
            scheduled = scheduler.schedule()
            for connection in connections:
                connection.send(scheduled)
            queue.append((scheduled, local and run_step(local, scheduled)))
            if len(queue) < 2:
                continue
        scheduled, future = queue.popleft()
        if future:
            future.result()
        for connection in connections:
            connection.recv()
        scheduler.update_from_output(scheduled, None)
        if number := getattr(scheduled, "number", None):
            print(f"finished step {number}", flush=True)
            if number == options.crash_at:
                print("RuntimeError: the stand-in crashed", file=sys.stderr, flush=True)
                os._exit(7)
    time.sleep(options.linger_s)
    for process in processes:
        process.terminate()
        process.kill()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--steps", type=int, default=10**6)
    parser.add_argument("--gpu-s", type=float, default=0.02)
    parser.add_argument("--idle-s", type=float, default=0, help="before the first request")
    parser.add_argument("--linger-s", type=float, default=0, help="after the last")
    parser.add_argument("--crash-at", type=int)
    parser.add_argument("--hang", action="store_true", help="never become ready")
    parser.add_argument("--backend", default="mp")
    parser.add_argument("--head", metavar="SOCKET", help="the last rank is on another node")
    parser.add_argument("--headless", metavar="SOCKET")
    options = parser.parse_args()
    if not options.headless:
        run_engine(options)
        return
    while not os.path.exists(options.headless):  # noqa: PTH110
        time.sleep(0.05)
    serve(options, options.tp - 1, Client(options.headless))


if __name__ == "__main__":
    main()
