"""Where the work on each file and each rank is done: on threads here, on the caller's executor, or on Dask."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from vprof import __version__
from vprof.errors import VprofError
from vprof.nsys.process import stop_all
from vprof.progress import working

T = TypeVar("T")

MEMORY_BUDGET_BYTES = 2e9
_CONNECT_S = 5
_POLL_S = 0.5


def run_all(
    message: str, task: Callable[..., T], jobs: Sequence[tuple[Any, ...]], bytes_each: float, executor: Executor | None
) -> list[T]:
    """Results in the jobs' order. Without an executor, as many run at once as fit in the memory budget."""
    threads = int(min(os.cpu_count() or 1, MEMORY_BUDGET_BYTES // max(bytes_each, 1)))
    pool = executor or ThreadPoolExecutor(max(threads, 1))
    futures = []
    try:
        with working(message) as progress:
            futures = [pool.submit(task, *job) for job in jobs]
            while pending := wait(futures, _POLL_S, FIRST_EXCEPTION).not_done:
                progress.detail = f"{len(futures) - len(pending)} of {len(futures)}"
                for future in futures:
                    if future.done():
                        future.result()
            return [future.result() for future in futures]
    except BaseException:
        for future in futures:
            future.cancel()
        stop_all()
        raise
    finally:
        if executor is None:
            pool.shutdown()


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    try:
        import distributed
    except ImportError:
        raise VprofError("--dask needs Dask. Install vprof with its extra, as in: pip install '.[dask]'") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise VprofError(f"no Dask scheduler answers at {address} ({error}). Start one with: dask scheduler") from None
    with client:
        # Plain `eval`, because a function of vprof's could not even be sent to a worker that lacks it.
        versions = client.run(eval, "__import__('vprof').__version__", {}, on_error="return")
        if not versions:
            raise VprofError(f"the Dask scheduler at {address} has no workers. Start them with: dask worker {address}")
        if other := next((worker for worker, version in versions.items() if version != __version__), None):
            raise VprofError(f"the Dask worker at {other} does not have vprof {__version__}. Install it there.")
        try:
            yield client.get_executor(pure=False)
        except distributed.KilledWorker:
            raise VprofError("Dask's workers died on this run again and again. Give them more memory.") from None
        except VprofError as error:
            if "cannot be read" not in str(error):
                raise
            raise VprofError(f"on a Dask worker, {error} Workers must see the inputs at the same paths.") from None
