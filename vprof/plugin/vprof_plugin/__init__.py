"""A vLLM plug-in that labels steps with NVTX ranges and tells `vprof record` when to start and stop nsys.

It needs nothing of vprof, is off unless VPROF_PLUGIN=1, and never synchronises the GPU.
The ranges' names are a stored format: see docs/capture/plugin.md.
"""

import contextlib
import importlib
import os
from multiprocessing.process import BaseProcess
from typing import Any

from . import hooks
from .following import RecordedWorker
from .labels import SchedulerLabels, WorkerLabels
from .leading import RecordedScheduler
from .signals import Signals

_registered = False


def register() -> None:
    """vLLM calls this in each of its processes."""
    global _registered
    if os.environ.get("VPROF_PLUGIN") == "1" and not _registered:
        _registered = True
        hooks.guarded(_install)


def _install() -> None:
    hooks.find_nvtx()
    signals = Signals.of_the_recorder()
    wrapper = _vllm_class("WorkerWrapperBase", "vllm.v1.worker.worker_base", "vllm.worker.worker_base")
    scheduler = _vllm_class("Scheduler", "vllm.v1.core.sched.scheduler")
    # Instances are wrapped, not classes, since platforms and users subclass both and override methods.
    hooks.wrap(wrapper, "init_device", before=lambda args: watch_worker(args[0].worker, signals))
    hooks.wrap(scheduler, "__init__", after=lambda args, _: watch_scheduler(args[0], signals))
    if signals:
        hooks.wrap(BaseProcess, "terminate", before=lambda args: _stop_nsys_before_killing(args[0], signals))


def watch_worker(worker: Any, signals: Signals | None) -> None:
    WorkerLabels(worker, RecordedWorker(worker, signals) if signals else None)


def watch_scheduler(scheduler: Any, signals: Signals | None) -> None:
    SchedulerLabels(scheduler, RecordedScheduler(scheduler, signals) if signals else None)


def _vllm_class(name: str, *modules: str) -> Any:
    for module in modules:
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(module), name)
    raise LookupError(f"this vLLM has no {modules[0]}.{name}")


def _stop_nsys_before_killing(process: BaseProcess, signals: Signals) -> None:
    """vLLM kills its engine and workers when it ends, and their last events would die with them."""
    if process.name.startswith(("EngineCore", "VllmWorker")) and signals.heard("recording"):
        signals.tell("ending")
        signals.wait_until(lambda: not signals.heard("recording"))
