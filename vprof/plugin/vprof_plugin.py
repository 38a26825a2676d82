"""A vLLM plug-in that labels steps with NVTX ranges and tells `vprof record` when to start and stop nsys.

It needs nothing of vprof, is off unless VPROF_PLUGIN=1, and never synchronises the GPU.
The ranges' names are a stored format: see docs/capture/plugin.md.
"""

import contextlib
import functools
import importlib
import math
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

STARTUP_METHODS = (
    "init_device",
    "load_model",
    "determine_available_memory",
    "initialize_from_config",
    "compile_or_warm_up_model",
)
RANK_EVERY_STEPS = 16  # so that a capture begun by hand also holds one
PATIENCE_S = 120  # under the 300 s after which vLLM gives up on a worker
OTHER_NODES_S = 3  # for the other nodes' nsys to start, and for their windows to end
CLOCK_SLACK_S = 1  # a node with no scheduler takes a step that comes this late for one past the window

_Args = tuple[Any, ...]
_Hook = Callable[..., Any]

_registered = False
_broken = False
_push: Callable[[str], Any]
_pop: Callable[[], Any]


def register() -> None:
    """vLLM calls this in each of its processes."""
    global _registered
    if os.environ.get("VPROF_PLUGIN") == "1" and not _registered:
        _registered = True
        _guarded(_install)


def _install() -> None:
    global _push, _pop
    window = Window()
    _push, _pop = _nvtx_functions()
    wrapper = _vllm_class("WorkerWrapperBase", "vllm.v1.worker.worker_base", "vllm.worker.worker_base")
    scheduler = _vllm_class("Scheduler", "vllm.v1.core.sched.scheduler")
    # Instances are wrapped, not classes, since platforms and users subclass both and override methods.
    _wrap(wrapper, "init_device", before=lambda args: WorkerLabels(args[0].worker, window))
    _wrap(scheduler, "__init__", after=lambda args, _: SchedulerLabels(args[0], window))
    if window.folder:
        _wrap(BaseProcess, "terminate", before=lambda args: window.close_before_killing(args[0]))


def _nvtx_functions() -> tuple[Callable[[str], Any], Callable[[], Any]]:
    with contextlib.suppress(ImportError):
        import nvtx

        # Under nsys 2024.3 the package, from 0.2.13 at least, believes that no profiler listens and drops every range.
        if type(getattr(nvtx, "get_domain", object)()).__name__ != "DummyDomain":
            return nvtx.push_range, nvtx.pop_range
    torch_nvtx = importlib.import_module("torch.cuda.nvtx")
    return torch_nvtx.range_push, torch_nvtx.range_pop


def _vllm_class(name: str, *modules: str) -> Any:
    for module in modules:
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(module), name)
    raise LookupError(f"this vLLM has no {modules[0]}.{name}")


def _guarded(function: Callable[..., Any], args: _Args = ()) -> Any:
    """The function's result. After the first exception the whole plug-in does nothing."""
    global _broken
    if _broken:
        return None
    try:
        return function(*args)
    except Exception as error:
        _broken = True
        _step_aside(f"{type(error).__name__}: {error}")
        return None


def _step_aside(reason: str) -> None:
    try:
        if folder := os.environ.get("VPROF_SIGNALS"):
            # Only the first of vLLM's processes can create the file, so there is one warning in all.
            Path(folder, "broken").touch(exist_ok=False)
    except FileExistsError:
        return
    except OSError:
        pass
    with contextlib.suppress(OSError, ValueError):
        print(f"vprof's plug-in steps aside, and vLLM runs as it would without it ({reason})", file=sys.stderr)


def _wrap(owner: Any, name: str, before: _Hook | None = None, after: _Hook | None = None) -> None:
    """Call `before(args)`, the method, then `after(args, result)`. `before` returns True if it began a range."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values()) if kwargs else args
        began = before and _guarded(before, (values,))
        try:
            result = method(*args, **kwargs)
        finally:
            if began is True:
                _guarded(_pop)
        if after:
            _guarded(after, (values, result))
        return result

    setattr(owner, name, wrapped)


def _begin(text: str) -> bool:
    _push(f"vprof/1 {text}")
    return True


def _mark(text: str) -> None:
    _begin(text)
    _pop()


class Window:
    """The steps to record. Empty files in a folder carry requests to `vprof record`, and its answers back."""

    def __init__(self) -> None:
        folder = os.environ.get("VPROF_SIGNALS")
        self.folder = Path(folder) if folder and Path(folder).is_dir() else None
        asked = os.environ if self.folder else {}
        self.skip = float(asked.get("VPROF_SKIP", math.inf))
        self.last = self.skip + float(asked.get("VPROF_STEPS", math.inf))
        self.seconds = float(asked.get("VPROF_SECONDS", math.inf))
        self.deadline = math.inf
        self.opened = self.closed = False

    def tell(self, signal: str) -> None:
        if self.folder and self.folder.is_dir():
            (self.folder / signal).touch()

    def heard(self, signal: str) -> bool:
        return self.folder is not None and (self.folder / signal).exists()

    def opens_after(self, steps: int) -> bool:
        return steps == self.skip and not self.opened

    def closes_after(self, steps: int, slack_s: float = 0) -> bool:
        return not self.closed and (steps >= self.last or time.monotonic() > self.deadline + slack_s)

    def open(self, pause_s: float = 0) -> None:
        self.opened = True
        self._ask("open", "opened", pause_s)
        self.tell("stepping")
        self.deadline = time.monotonic() + self.seconds

    def close(self, pause_s: float = 0) -> None:
        self.closed = True
        self._ask("close", "closed", pause_s)

    def close_before_killing(self, process: BaseProcess) -> None:
        """vLLM kills its engine and workers when it ends, and their last events would die with them."""
        if process.name.startswith(("EngineCore", "VllmWorker")) and self.heard("opened"):
            self._ask("ending", "closed", 0)

    def _ask(self, request: str, answer: str, pause_s: float) -> None:
        self.tell(request)
        give_up = time.monotonic() + PATIENCE_S
        while self.folder and self.folder.is_dir() and time.monotonic() < give_up:
            if self.heard(answer) or self.heard("closed"):
                break
            time.sleep(0.005)
        time.sleep(pause_s)


class SchedulerLabels:
    """Counts accepted tokens, and holds the engine at each edge of the window.

    A step's output proves that its GPU work is done. So at an edge nothing more is scheduled until every output
    is in, and nsys starts or stops while all ranks are idle.
    """

    def __init__(self, scheduler: Any, window: Window) -> None:
        self.window = window
        self.scheduled = self.finished = 0
        parallel = scheduler.vllm_config.parallel_config
        self.pause_s = OTHER_NODES_S if getattr(parallel, "nnodes", 1) > 1 else 0
        _wrap(scheduler, "schedule", after=self._after_schedule)
        _wrap(scheduler, "update_from_output", after=self._after_output)
        if window.folder:
            has_requests = scheduler.has_requests
            scheduler.has_requests = lambda *args, **kwargs: (
                not _guarded(self._draining) and has_requests(*args, **kwargs)
            )
        if parallel.distributed_executor_backend == "ray":
            window.tell("ray")
        if self.pause_s:
            window.tell("nodes")
        window.tell("scheduler")
        window.tell("ready")

    def _draining(self) -> bool:
        steps = self.scheduled
        return self.finished < steps and (self.window.opens_after(steps) or self.window.closes_after(steps))

    def _close_if_due(self) -> None:
        if self.finished == self.scheduled and self.window.closes_after(self.scheduled):
            self.window.close(self.pause_s)

    def _after_schedule(self, _: _Args, output: Any) -> None:
        self._close_if_due()
        if output.total_num_scheduled_tokens:
            if self.window.opens_after(self.scheduled):
                self.window.open(self.pause_s)
            self.scheduled += 1

    def _after_output(self, args: _Args, outputs: dict[int, Any]) -> None:
        if not args[0].total_num_scheduled_tokens or self.window.closed:
            return
        self.finished += 1
        tokens = sum([len(request.new_token_ids) for client in outputs.values() for request in client.outputs])
        _mark(f"output n={self.finished} tokens={tokens}")
        self._close_if_due()


class WorkerLabels:
    """Labels one worker's startup and steps. On a node with no scheduler it also opens and closes the window."""

    def __init__(self, worker: Any, window: Window) -> None:
        self.worker, self.window = worker, window
        self.steps = 0
        self.starting = self.busy = False
        self.leads: bool | None = None
        self.rank = _rank_label(worker)
        _wrap(worker, "execute_model", before=self._begin_step, after=self._after_step)
        if hasattr(worker, "sample_tokens"):
            _wrap(worker, "sample_tokens", before=lambda _: self.busy and _begin(f"sample n={self.steps}"))
        for phase in STARTUP_METHODS:
            if hasattr(worker, phase):
                begin, end = (functools.partial(edge, phase) for edge in (self._begin_phase, self._end_phase))
                _wrap(worker, phase, before=begin, after=end)
        _mark(self.rank)

    def _begin_phase(self, phase: str, _: _Args) -> bool:
        self.starting = True
        return _begin(f"phase name={phase}")

    def _end_phase(self, phase: str, *_: Any) -> None:
        self.starting = False
        parallel = self.worker.vllm_config.parallel_config
        if phase == STARTUP_METHODS[-1] and getattr(parallel, "node_rank_within_dp", 0) > 0:
            self.window.tell("headless")
            self.window.tell("ready")
            if self.window.opens_after(0):
                self.window.tell("open")

    def _admit(self, scheduled: Any) -> bool:
        """Whether this step gets a number. At an edge of the window, it first waits for nsys."""
        if self.starting:  # warm-up also calls execute_model
            return False
        if self.leads is None:
            self.leads = not self.window.heard("scheduler")
        # The head sends nothing after the window's last step, not even an empty step, until it has that step's output.
        if self.leads and self.window.closes_after(self.steps, CLOCK_SLACK_S):
            self.window.close()
        if self.window.closed or not scheduled.total_num_scheduled_tokens:
            return False
        if self.leads and self.window.opens_after(self.steps):
            self.window.open()
        return True

    def _begin_step(self, args: _Args) -> bool:
        scheduled = args[0]
        self.busy = self._admit(scheduled)
        if not self.busy:
            return False
        if self.steps == self.window.skip or self.steps % RANK_EVERY_STEPS == 0:
            _mark(self.rank)
        self.steps += 1
        by_request = scheduled.num_scheduled_tokens
        context = _context_requests(scheduled)
        context_tokens = sum(map(by_request.get, context))
        return _begin(
            f"step n={self.steps} context_requests={len(context)} context_tokens={context_tokens} "
            f"generation_requests={len(by_request) - len(context)} "
            f"generation_tokens={scheduled.total_num_scheduled_tokens - context_tokens}"
        )

    def _after_step(self, _: _Args, __: Any) -> None:
        # Asking now, while the head pauses, keeps the start of this node's nsys out of the first recorded step.
        if self.leads and self.busy and self.window.opens_after(self.steps):
            self.window.tell("open")


def _context_requests(scheduled: Any) -> list[str]:
    """The requests that have no output yet, as in vLLM's own labels."""
    context = [request.req_id for request in scheduled.scheduled_new_reqs]
    cached = scheduled.scheduled_cached_reqs
    outputs = getattr(cached, "num_output_tokens", None)
    if outputs is None:  # vLLM 0.11.0: a decoding request has one token and its drafts
        tokens, drafts = scheduled.num_scheduled_tokens, scheduled.scheduled_spec_decode_tokens
        context += [request for request in cached.req_ids if tokens[request] > 1 and request not in drafts]
    elif not all(outputs):
        context += [request for request, count in zip(cached.req_ids, outputs, strict=True) if not count]
    return context


def _rank_label(worker: Any) -> str:
    parallel, model = worker.vllm_config.parallel_config, worker.vllm_config.model_config
    tp, pp = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    context_parallel = getattr(parallel, "prefill_context_parallel_size", 1)
    engine = getattr(parallel, "data_parallel_index", parallel.data_parallel_rank)
    # Each replica of a dense model believes that it is the only one.
    dp = max(parallel.data_parallel_size, engine + 1)
    per_engine = tp * pp * context_parallel
    ep = tp * context_parallel * parallel.data_parallel_size if parallel.enable_expert_parallel else 1
    label = f"rank rank={engine * per_engine + worker.rank % per_engine} world={per_engine * dp} "
    label += f"tp={tp} pp={pp} dp={dp} ep={ep}"
    try:
        return f"{label} hidden_size={int(model.get_hidden_size())} dtype_bytes={int(model.dtype.itemsize)}"
    except (AttributeError, TypeError):
        return label
