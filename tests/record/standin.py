"""A small stand-in for vLLM: its plug-in loading, class names, batch queue and HTTP server, with a thread for a GPU."""

import argparse
import itertools
import json
import multiprocessing
import os
import queue
import sys
import threading
import time
import uuid
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import entry_points
from multiprocessing.connection import Client, Listener
from types import ModuleType
from types import SimpleNamespace as Data

import nvtx

REQUESTS = ("a", "b", "c")
PROMPT_TOKENS = 7
MAX_MODEL_LEN = 1000
SECRET = "hf_" + "s3cret" * 6
MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"],
    **{"hidden_size": 64, "intermediate_size": 128, "vocab_size": 1000, "num_hidden_layers": 2, "dtype": "bfloat16"},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "mlp_only_layers": [0]},
    **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "token": SECRET},
}
# At TP 1. Only the router is not split among ranks.
WEIGHTS = {
    "model.embed_tokens.weight": (1000, 64),
    **{f"model.layers.{layer}.self_attn.qkv_proj.weight": (128, 64) for layer in (0, 1)},
    **{f"model.layers.{layer}.self_attn.o_proj.weight": (64, 64) for layer in (0, 1)},
    "model.layers.0.mlp.gate_up_proj.weight": (256, 64),
    "model.layers.0.mlp.down_proj.weight": (64, 128),
    "model.layers.1.mlp.gate.weight": (4, 64),
    "model.layers.1.mlp.experts.w13_weight": (4, 64, 64),
    "model.layers.1.mlp.experts.w2_weight": (4, 64, 32),
    "lm_head.weight": (1000, 64),
}


def config(tp=1, routes=False, fills_memory=False, **parallel):
    defaults = {
        "tensor_parallel_size": tp,
        "pipeline_parallel_size": 1,
        "data_parallel_size": 1,
        "data_parallel_rank": 0,
        "enable_expert_parallel": False,
        "distributed_executor_backend": "mp",
        "nnodes": 1,
    }
    model = Data(model="stand-in", hf_token=SECRET, enforce_eager=False, enable_return_routed_experts=routes)
    model.hf_config = Data(to_dict=MODEL.copy)
    return Data(
        parallel_config=Data(**defaults | parallel),
        model_config=model,
        cache_config=Data(cache_dtype="auto", enable_extensible_kv_cache=fills_memory, gpu_memory_utilization=None),
        scheduler_config=Data(max_num_seqs=64),
        speculative_config=None,
    )


def batch(new=(), cached=(), drafts=(), resumed=()):
    """`new` maps requests to tokens; `cached` to tokens and how many have been output."""
    new, cached = dict(new), dict(cached)
    tokens = new | {request: count for request, (count, _) in cached.items()}
    outputs = [done for _, done in cached.values()]
    return Data(
        total_num_scheduled_tokens=sum(tokens.values()),
        num_scheduled_tokens=tokens,
        scheduled_new_reqs=[Data(req_id=request) for request in new],
        scheduled_cached_reqs=Data(
            req_ids=list(cached),
            resumed_req_ids=set(resumed),
            num_output_tokens=outputs,
            num_computed_tokens=[PROMPT_TOKENS + done - 1 for done in outputs],
        ),
        scheduled_spec_decode_tokens=dict(drafts),
    )


class Worker:
    def __init__(self, vllm_config, rank=0, gpu_s=0):
        self.vllm_config, self.rank, self.gpu_s = vllm_config, rank, gpu_s
        self.gpu = ThreadPoolExecutor(1)
        self.device = Data(type="cuda")

    def init_device(self):
        return "device"

    def get_model(self):
        def held(name, shape):
            ways = 1 if name.endswith("gate.weight") else self.vllm_config.parallel_config.tensor_parallel_size
            shape = (*shape[:-1], shape[-1] // ways)
            return name, Data(shape=shape, dtype="torch.bfloat16", numel=lambda: 1, element_size=lambda: 2)

        return Data(named_parameters=lambda: itertools.starmap(held, WEIGHTS.items()))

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


def request(tokens):
    return Data(id=uuid.uuid4().hex, wanted=tokens, scheduled=0, received=queue.SimpleQueue(), done=0)


class Scheduler:
    """A prompt takes one step. Every fifth step is empty, and so is the one after the last request has finished."""

    def __init__(self, vllm_config):
        self.vllm_config, self.calls = vllm_config, itertools.count(1)
        self.number, self.owes_an_empty_step = 0, False
        self.requests = {}

    def has_unfinished_requests(self):
        return bool(self.requests)

    def has_requests(self):
        return self.owes_an_empty_step or bool(self._runnable())

    def _runnable(self):
        return [each for each in list(self.requests.values()) if each.scheduled < each.wanted]

    def schedule(self):
        self.owes_an_empty_step, runnable = False, self._runnable()
        if next(self.calls) % 5 == 0 or not runnable:
            return batch()
        new = {each.id: PROMPT_TOKENS for each in runnable if not each.scheduled}
        output = batch(new, {each.id: (1, each.scheduled) for each in runnable if each.scheduled})
        for each in runnable:
            each.scheduled += 1
        self.number = output.number = self.number + 1
        return output

    def update_from_output(self, scheduler_output, model_output):
        outputs = [
            Data(request=self.requests[name], new_token_ids=[0]) for name in scheduler_output.num_scheduled_tokens
        ]
        for output in outputs:
            output.request.done += 1
            if self.vllm_config.model_config.enable_return_routed_experts:
                import numpy as np

                # The first layer is dense. In the other, every token takes expert 3, and 0 and 1 take turns.
                output.routed_experts = np.array([[[0, 0], [3, output.request.done % 2]]], np.uint8)
            if output.request.done == output.request.wanted:
                del self.requests[output.request.id]
                self.owes_an_empty_step = True
        return {0: Data(outputs=outputs)}


def modules():
    """Subclasses, so that what one test patches does not reach the next."""
    homes = {"vllm.v1.worker.worker_base": WorkerWrapperBase, "vllm.v1.core.sched.scheduler": Scheduler}
    found = {name: ModuleType(name) for name in homes}
    for name, base in homes.items():
        setattr(found[name], base.__name__, type(base.__name__, (base,), {}))
    gpu = Data(name="NVIDIA GB10", uuid="ours")
    return found | {"vllm": Data(__version__="0.35.0"), "torch": Data(cuda=Data(get_device_properties=lambda _: gpu))}


def load_plugins():
    sys.modules.update(modules())
    for plugin in entry_points(group="vllm.general_plugins"):
        plugin.load()()


def settings_of(options, replica=0):
    return config(
        options.tp,
        options.enable_return_routed_experts,
        options.fills_memory,
        nnodes=2 if options.head or options.headless else 1,
        node_rank_within_dp=int(bool(options.headless)),
        data_parallel_index=replica,
        distributed_executor_backend=options.backend,
    )


def start_worker(options, rank, replica=0):
    worker = Worker(settings_of(options, replica), rank, options.gpu_s)
    sys.modules["vllm.v1.worker.worker_base"].WorkerWrapperBase(worker).init_device()
    if options.hang:
        print("hanging", flush=True)
        time.sleep(600)
    worker.compile_or_warm_up_model()
    return worker


def run_step(worker, scheduled):
    worker.execute_model(scheduled)
    return worker.sample_tokens(None) if scheduled.total_num_scheduled_tokens else worker.gpu.submit(int)


def work(options, rank, connection):
    load_plugins()
    worker = start_worker(options, rank)
    connection.send("ready")
    while True:
        try:
            run_step(worker, connection.recv()).add_done_callback(lambda _: connection.send("done"))
        except (EOFError, OSError):
            time.sleep(600)  # as vLLM's workers do, it outlives its engine


class Engine:
    def __init__(self, options, replica=0):
        load_plugins()
        self.options, self.connections, self.processes = options, [], []
        if options.head:
            self.connections.append(Listener(options.head).accept())
        spawn = multiprocessing.get_context("spawn")
        for rank in range(options.tp - len(self.connections) if options.tp > 1 else 0):
            ours, theirs = spawn.Pipe()
            self.processes.append(spawn.Process(target=work, args=(options, rank, theirs), name=f"VllmWorker-{rank}"))
            self.processes[-1].start()
            self.connections.append(ours)
        self.local = None if self.connections else start_worker(options, 0, replica)
        for connection in self.connections:
            connection.recv()
        self.scheduler = sys.modules["vllm.v1.core.sched.scheduler"].Scheduler(settings_of(options, replica))

    def run_until_idle(self):
        """The host runs one step ahead of the GPU."""
        scheduler, in_flight = self.scheduler, deque()
        while in_flight or scheduler.has_requests():
            if scheduler.has_requests():
                scheduled = scheduler.schedule()
                for connection in self.connections:
                    connection.send(scheduled)
                in_flight.append((scheduled, self.local and run_step(self.local, scheduled)))
                if len(in_flight) < 2:
                    continue
            self._finish(*in_flight.popleft())

    def _finish(self, scheduled, future):
        if future:
            future.result()
        for connection in self.connections:
            connection.recv()
        for output in self.scheduler.update_from_output(scheduled, None)[0].outputs:
            output.request.received.put(output.request.done)
        if number := getattr(scheduled, "number", None):
            print(f"finished step {number}", flush=True)
            if number == self.options.crash_at:
                print("RuntimeError: the stand-in crashed", file=sys.stderr, flush=True)
                if not self.options.crash_status:  # as vLLM's API server ends when its engine has
                    print("vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.", flush=True)
                os._exit(self.options.crash_status)


class Api(BaseHTTPRequestHandler):
    def do_GET(self):
        if self._begin():
            self.wfile.write(json.dumps({"data": [{"id": "stand-in", "max_model_len": MAX_MODEL_LEN}]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._begin():
            return
        asked = request(body["max_tokens"])
        self.server.scheduler.requests[asked.id] = asked
        for _ in range(asked.wanted):
            asked.received.get()
            self._send({"choices": [{"text": "x"}]})
        usage = {"prompt_tokens": body.get("truncate_prompt_tokens") or 1, "completion_tokens": asked.wanted}
        self._send({"choices": [], "usage": usage})
        self.wfile.write(b"data: [DONE]\n\n")

    def _begin(self):
        is_allowed = not self.server.key or self.headers["Authorization"] == f"Bearer {self.server.key}"
        self.send_response(200 if is_allowed else 401)
        self.end_headers()
        return is_allowed

    def _send(self, chunk):
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def log_message(self, *_):
        pass


def serve(options, replica=0, port=0):
    """Replicas share one port, and the system deals the connections among them."""
    engine = Engine(options, replica)
    ThreadingHTTPServer.allow_reuse_port = True
    server = ThreadingHTTPServer(("127.0.0.1", port), Api)
    server.scheduler, server.key = engine.scheduler, options.api_key
    threading.Thread(target=server.serve_forever, daemon=True).start()
    if replica + 1 < options.dp:
        multiprocessing.get_context("spawn").Process(
            target=serve, args=(options, replica + 1, server.server_port)
        ).start()
    else:
        print(
            f"INFO 01-01 00:00:00 [entry.py:1] Starting vLLM server on http://0.0.0.0:{server.server_port}", flush=True
        )
        if not options.quiet:
            print("INFO:     Application startup complete.", file=sys.stderr, flush=True)
    while True:
        engine.run_until_idle()
        time.sleep(0.005)


def run_a_script(options):
    engine = Engine(options)
    print("INFO:     Application startup complete.", file=sys.stderr, flush=True)
    time.sleep(options.idle_s)
    engine.scheduler.requests = {each.id: each for each in (request(options.steps) for _ in REQUESTS)}
    engine.run_until_idle()
    time.sleep(options.linger_s)
    for process in engine.processes:
        process.terminate()
        process.kill()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--serve", action="store_true", help="take requests over HTTP, and make none")
    parser.add_argument("--api-key")
    parser.add_argument("--quiet", action="store_true", help="as with --uvicorn-log-level warning")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--dp", type=int, default=1)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--gpu-s", type=float, default=0.02)
    parser.add_argument("--idle-s", type=float, default=0, help="before the first request")
    parser.add_argument("--linger-s", type=float, default=0, help="after the last")
    parser.add_argument("--crash-at", type=int)
    parser.add_argument("--crash-status", type=int, default=7)
    parser.add_argument("--hang", action="store_true", help="never become ready")
    parser.add_argument("--fills-memory", action="store_true")
    parser.add_argument("--enable-return-routed-experts", action="store_true")
    parser.add_argument("--backend", default="mp")
    parser.add_argument("--head", metavar="SOCKET", help="the last rank is on another node")
    parser.add_argument("--headless", metavar="SOCKET")
    options = parser.parse_args()
    if not options.headless:
        (serve if options.serve else run_a_script)(options)
        return
    while not os.path.exists(options.headless):  # noqa: PTH110
        time.sleep(0.05)
    work(options, options.tp - 1, Client(options.headless))


if __name__ == "__main__":
    main()
