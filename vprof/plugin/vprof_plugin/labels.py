"""The NVTX ranges: a worker's startup and steps, and the tokens that the scheduler accepts.

The nvtx package and nsys remember every name for good, and each step's is new. So a server that `vprof record` keeps
labels its steps only while a window is wanted.
"""

import functools
from typing import Any

from .description import engine_number, placement
from .following import RecordedWorker
from .hooks import Args, attach, begin, mark, wrap
from .leading import RecordedScheduler

STARTUP_METHODS = (
    "init_device",
    "load_model",
    "determine_available_memory",
    "initialize_from_config",
    "compile_or_warm_up_model",
    "extend_kv_cache",
)
RANK_EVERY_STEPS = 16  # so that a capture begun by hand also holds one


class SchedulerLabels:
    """Counts accepted tokens, and tells the workers which requests are still reading their prompts."""

    def __init__(self, scheduler: Any, recorded: RecordedScheduler | None) -> None:
        self.scheduler, self.recorded = scheduler, recorded
        self.steps = 0
        self.engine = engine_number(scheduler.vllm_config)
        self.prefilling: list[str] = []
        wrap(scheduler, "schedule", after=self._after_schedule)
        wrap(scheduler, "update_from_output", after=self._after_output)

    def _after_schedule(self, _: Args, scheduled: Any) -> None:
        # vLLM has by now set `is_prefill_chunk` for the next step, so this step's value is the one noted last time.
        if self.prefilling:
            attach(scheduled, "vprof_prefilling", self.prefilling)
        if candidates := [*self.prefilling, *_admitted(scheduled)]:
            requests = getattr(self.scheduler, "requests", {})
            self.prefilling = [
                name for name in dict.fromkeys(candidates) if getattr(requests.get(name), "is_prefill_chunk", False)
            ]
        if self.recorded:
            self.recorded.after_schedule(scheduled)

    def _after_output(self, args: Args, outputs: dict[int, Any]) -> None:
        if not args[0].total_num_scheduled_tokens:
            return
        self.steps += 1
        if not self.recorded or self.recorded.wants_labels:
            tokens = sum([len(request.new_token_ids) for client in outputs.values() for request in client.outputs])
            mark(f"output n={self.steps} tokens={tokens} engine={self.engine}")
        if self.recorded:
            self.recorded.after_output(args[0], outputs)


class WorkerLabels:
    """Labels one worker's startup and steps."""

    def __init__(self, worker: Any, recorded: RecordedWorker | None) -> None:
        self.recorded = recorded
        self.steps = 0
        self.starting = self.labelled = False
        self.rank = "rank " + " ".join(f"{key}={value}" for key, value in _rank_fields(worker).items())
        wrap(worker, "execute_model", before=self._begin_step, after=recorded.after_step if recorded else None)
        if hasattr(worker, "sample_tokens"):
            wrap(worker, "sample_tokens", before=lambda _: self.labelled and begin(f"sample n={self.steps}"))
        if hasattr(worker, "execute_dummy_batch"):
            wrap(worker, "execute_dummy_batch", before=self._begin_dummy)
        for phase in STARTUP_METHODS:
            if hasattr(worker, phase):
                before, after = (functools.partial(edge, phase) for edge in (self._begin_phase, self._end_phase))
                wrap(worker, phase, before=before, after=after)
        mark(self.rank)

    def _begin_phase(self, phase: str, _: Args) -> bool:
        self.starting = True
        return begin(f"phase name={phase}")

    def _end_phase(self, phase: str, *_: Any) -> None:
        self.starting = False
        if self.recorded:
            self.recorded.after_phase(phase)

    def _begin_dummy(self, _: Args) -> bool:
        """A data-parallel engine with no requests runs these, to serve the other engines' calls to its experts."""
        if self.starting or not self._is_wanted():
            return False
        mark(self.rank)
        return begin(f"dummy after={self.steps}")

    def _begin_step(self, args: Args) -> bool:
        scheduled = args[0]
        # Warm-up also calls execute_model.
        is_busy = not self.starting and scheduled.total_num_scheduled_tokens > 0
        opens_a_window = not self.starting and self.recorded and self.recorded.before_step(scheduled)
        self.labelled = is_busy and self._is_wanted()
        if opens_a_window or (self.labelled and self.steps % RANK_EVERY_STEPS == 0):
            mark(self.rank)
        self.steps += is_busy
        return self.labelled and begin(f"step n={self.steps} {_step_fields(scheduled)}")

    def _is_wanted(self) -> bool:
        return not self.recorded or self.recorded.wants_labels


def _step_fields(scheduled: Any) -> str:
    by_request, cached = scheduled.num_scheduled_tokens, scheduled.scheduled_cached_reqs
    prefilling = _prefilling(scheduled)
    prompt_tokens = sum(map(by_request.get, prefilling))
    decode_tokens = scheduled.total_num_scheduled_tokens - prompt_tokens
    fields = (
        f"context_requests={len(prefilling)} context_tokens={prompt_tokens} "
        f"generation_requests={len(by_request) - len(prefilling)} generation_tokens={decode_tokens}"
    )
    computed = getattr(cached, "num_computed_tokens", None)
    if computed is None or not decode_tokens:
        return fields
    if prefilling:
        computed = [tokens for name, tokens in zip(cached.req_ids, computed, strict=True) if name not in prefilling]
    return f"{fields} generation_length={sum(computed) + decode_tokens}"


def _admitted(scheduled: Any) -> list[str]:
    """The requests that join the batch in this step: new ones, and preempted ones that start their prompts again."""
    new, resumed = scheduled.scheduled_new_reqs, getattr(scheduled.scheduled_cached_reqs, "resumed_req_ids", ())
    return [*(request.req_id for request in new), *resumed] if new or resumed else []


def _prefilling(scheduled: Any) -> set[str]:
    """The requests that read a prompt. After a preemption, that prompt includes the output so far."""
    tokens, cached = scheduled.num_scheduled_tokens, scheduled.scheduled_cached_reqs
    names = _admitted(scheduled)
    if told := getattr(scheduled, "vprof_prefilling", None):
        names += [name for name in told if name in tokens]
    outputs = getattr(cached, "num_output_tokens", None)
    if outputs is None:  # vLLM 0.11.0: a decoding request has one token and its drafts
        drafts = scheduled.scheduled_spec_decode_tokens
        names += [name for name in cached.req_ids if tokens[name] > 1 and name not in drafts]
    elif not all(outputs):
        names += [name for name, count in zip(cached.req_ids, outputs, strict=True) if not count]
    return set(names)


def _rank_fields(worker: Any) -> dict[str, int]:
    model = worker.vllm_config.model_config
    try:
        sizes = {"hidden_size": int(model.get_hidden_size()), "dtype_bytes": int(model.dtype.itemsize)}
    except (AttributeError, TypeError):
        sizes = {}
    return placement(worker) | sizes
