"""Wraps vLLM's methods so that no fault of the plug-in's can reach vLLM, and opens NVTX ranges around them."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Args = tuple[Any, ...]
_Hook = Callable[..., Any]

broken = False
_push: Callable[[str], Any]
_pop: Callable[[], Any]


def find_nvtx() -> None:
    global _push, _pop
    _push, _pop = _nvtx_functions()


def _nvtx_functions() -> tuple[Callable[[str], Any], Callable[[], Any]]:
    with contextlib.suppress(ImportError):
        import nvtx

        domain: Any = nvtx.get_domain(None) if hasattr(nvtx, "get_domain") else None
        # Under nsys 2024.3 the package, from 0.2.13 at least, believes that no profiler listens and drops every range.
        if type(domain).__name__ != "DummyDomain":
            if not hasattr(domain, "push_range"):  # which is quicker, and came with 0.2.12
                return nvtx.push_range, nvtx.pop_range
            return lambda name: domain.push_range(domain.get_event_attributes(name)), domain.pop_range
    torch_nvtx = importlib.import_module("torch.cuda.nvtx")
    return torch_nvtx.range_push, torch_nvtx.range_pop


def begin(text: str) -> bool:
    _push(f"vprof/1 {text}")
    return True


def mark(text: str) -> None:
    _push(f"vprof/1 {text}")
    _pop()


def guarded(function: Callable[..., Any], args: Args = ()) -> Any:
    """The function's result. After the first exception the whole plug-in does nothing."""
    global broken
    if broken:
        return None
    try:
        return function(*args)
    except Exception as error:
        broken = True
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


def wrap(owner: Any, name: str, before: _Hook | None = None, after: _Hook | None = None) -> None:
    """Call `before(args)`, the method, then `after(args, result)`. `before` returns True if it began a range."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values()) if kwargs else args
        began = before and guarded(before, (values,))
        try:
            result = method(*args, **kwargs)
        finally:
            if began is True:
                guarded(_pop)
        if after:
            guarded(after, (values, result))
        return result

    setattr(owner, name, wrapped)


def attach(scheduled: Any, name: str, value: object) -> None:
    """Send something to every worker, on any node: vLLM pickles a step's SchedulerOutput whole.

    The value must be of Python's own types, as a node without the plug-in unpickles it too.
    """
    with contextlib.suppress(AttributeError):
        setattr(scheduled, name, value)
