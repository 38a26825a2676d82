"""A simulated vLLM worker's whole life, with no markers, as a PyTorch trace. Times are microseconds."""

import random

from tests.support.torch_trace import ALL_REDUCE, ARGMAX, ATTENTION, GEMM, NORM, Trace

KV_WRITE = "reshape_and_cache_flash_kernel"
SEND_RECV = "ncclDevKernel_SendRecv"
LAYERS = 8


class Worker(Trace):
    """`runner` is "v2", "v1" (which has an anchor) or "old". Workers made alike run in lock step."""

    def __init__(self, runner="v2", graphs="full", rank=0, ranks=1, reduces=None):
        super().__init__(pid=rank, device=rank, distributedInfo={"rank": rank, "world_size": ranks})
        self.runner, self.graphs, self.jitter = runner, graphs, random.Random(0)
        self.reduce = (ALL_REDUCE,) * (ranks > 1 if reduces is None else reduces)

    def idle(self, ms, in_call=None):
        if in_call:
            self.call(in_call, self.now + 5, 1000 * ms - 10)
        self.now += 1000 * ms
        return self

    def forward(self, tokens, graphs="none", layers=LAYERS, attends=True, each=200):
        each += self.jitter.randrange(-4, 5)

        def launch():
            return None if graphs == "none" else self.call("cudaGraphLaunch", self.now)

        graph = launch()
        for _ in range(layers):
            self.then(NORM, GEMM, each=each, correlation=graph)
            if attends:
                self.then(KV_WRITE, ATTENTION, each=50, grid=tokens, correlation=graph if graphs == "full" else None)
            graph = launch() if graphs == "piecewise" else graph
            self.then(GEMM, *self.reduce, GEMM, GEMM, each=each, correlation=graph)
        return self

    def prepare(self, requests, prompt=0):
        self.then("Memcpy HtoD")
        if self.runner == "v2":
            self.then(*["_prepare_prefill_inputs_kernel"] * bool(prompt), grid=requests)
            self.then("_prepare_pos_seq_lens_kernel", grid=requests + 1)
        return self.then(*["_compute_slot_mapping_kernel"] * (self.runner == "v1"), grid=requests + 1)

    def step(self, requests=1, prompt=0, drafts=0, drafter_layers=0):
        graphs = "none" if prompt > 512 else "piecewise" if prompt and self.graphs == "full" else self.graphs
        tokens = prompt + (requests - bool(prompt)) * (1 + drafts)
        self.prepare(requests, prompt).forward(tokens, graphs, each=200 + prompt).then(GEMM, ARGMAX)
        self.then(*["rejection_greedy_sample_kernel"] * bool(drafts and not prompt), grid=requests)
        for _ in range(drafts * bool(drafter_layers)):
            self.forward(requests, self.graphs, drafter_layers, each=20).then(GEMM, ARGMAX)
        return self.then("Memcpy DtoH")

    def serve(self, steps=10, requests=1, prompt=100, **more):
        self.step(1, prompt, **more)
        for _ in range(steps):
            self.step(requests, **more)
        return self

    def start(self, sizes=(64, 56, 48, 40, 32, 24, 16, 8, 4, 2, 1)):
        self.then(*["Memcpy HtoD", "repack"] * 20, each=5000).idle(3000, "cuModuleLoadData")
        self.forward(8192, attends=False, each=9000).idle(900, "cuModuleLoadData").then(GEMM, ARGMAX).idle(400)
        for attends in (False, True) * (self.graphs != "none"):
            for size in sizes:
                self.forward(size, attends=attends).idle(30, "cudaStreamBeginCapture")
                self.call("cudaStreamEndCapture", self.now - 2)
        if self.runner == "v2":
            self.prepare(256, 512).idle(700, "cuModuleLoadData").forward(512).then(GEMM, ARGMAX, "Memcpy DtoH")
            self.step(256)
        else:
            self.forward(256, attends=False).then(GEMM, ARGMAX)
        return self.idle(50).then("fill").idle(5000)
