"""One of NVIDIA's recipes, from the paths that a user gave to its tables."""

import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from vprof.errors import VprofError
from vprof.nsys.find import INSTALL_HINT, find_nsys
from vprof.nsys.recipe import check_request, import_paths, run_recipe
from vprof.nsys.to_sqlite import check_report
from vprof.readers.cache import Cache
from vprof.readers.kinds import Kind, folder_contents, kind_of
from vprof.readers.source import Source
from vprof.readers.traces import TraceFile
from vprof.run.workers import dask_executor
from vprof.scratch import Scratch


def recipe_tables(
    name: str,
    paths: Sequence[str],
    arguments: Sequence[str],
    keep_in: Path | None,
    chosen_nsys: Path | None,
    scheduler: str | None,
) -> dict[str, pd.DataFrame]:
    """`keep_in` is an empty folder for all that the recipe makes."""
    check_request(name, arguments)
    traces = _reports(paths, chosen_nsys)
    if not (nsys := find_nsys(chosen_nsys)):
        raise VprofError(f"recipes come with nsys, and none was found. {INSTALL_HINT}")
    with Scratch() as scratch:
        targets, labels = {}, {}
        for number, trace in enumerate(traces):
            # A recipe goes by the extension, and numbers its reports in the order of their paths.
            link = Path(scratch, "input.d", f"{number:05}", f"{trace.source.path.stem}.nsys-rep")
            targets[link], labels[link] = trace.with_report(Path.resolve), trace.source.label
            check_report(targets[link], trace.source.label)
            link.parent.mkdir(parents=True)
            link.symlink_to(targets[link])
        output = Path(scratch, name)
        with _cluster(scheduler, import_paths(nsys, Path(scratch)), targets) if scheduler else nullcontext():
            run_recipe(nsys, name, labels, arguments, output, scheduler)
        if keep_in:
            shutil.copytree(output, keep_in, dirs_exist_ok=True)
        files = sorted(output.rglob("*.parquet"), key=lambda file: (file.stem == "files", file))
        return {str(file.relative_to(output).with_suffix("")): _table(file) for file in files}


def _reports(paths: Sequence[str], nsys: Path | None) -> list[TraceFile]:
    if not paths:
        raise VprofError("Name at least one nsys report, or a folder of them.")
    reports: dict[Path, TraceFile] = {}
    for path in paths:
        given = Source.at(Path(path).expanduser())
        found = folder_contents(given) if given.path.is_dir() else [(given, kind_of(given))]
        if not (found := [(source, kind) for source, kind in found if kind in (Kind.REPORT, Kind.STREAM)]):
            raise given.error("a recipe needs a report as nsys wrote it (.nsys-rep), and there is none here.")
        reports |= {source.path.resolve(): TraceFile(source, kind, Cache(), nsys) for source, kind in found}
    return list(reports.values())


def _table(file: Path) -> pd.DataFrame:
    """A recipe keeps names in the index."""
    frame = pd.read_parquet(file)
    return frame.reset_index(drop=all(name is None or name in frame.columns for name in frame.index.names))


@contextmanager
def _cluster(address: str, paths: list[str], targets: Mapping[Path, Path]) -> Iterator[None]:
    """Let a running cluster import the recipes, and give each of its machines the links for a while."""
    links = {str(link): str(target) for link, target in targets.items()}
    scratch = str(next(iter(targets)).parents[2])

    # Functions inside another travel whole, so the scheduler needs no vprof.
    def unseen(needed: list[str]) -> str | None:
        return next((path for path in needed if not Path(path).exists()), None)

    def link_reports() -> bool:
        made = not Path(scratch).exists()
        for link, target in links.items():
            with suppress(FileExistsError):  # another worker on this machine was first
                Path(link).parent.mkdir(parents=True, exist_ok=True)
                Path(link).symlink_to(target)
        return made

    def add_paths() -> None:
        sys.path.extend([path for path in paths if path not in sys.path])

    def plugins(dask_scheduler: Any) -> set[str]:
        return set(dask_scheduler.worker_plugins)

    with dask_executor(address):
        import distributed

        with distributed.Client(address, set_as_default=False) as client:
            missing = {"the scheduler": client.run_on_scheduler(unseen, paths)}
            missing |= {
                f"the worker at {at}": path for at, path in client.run(unseen, [*paths, *links.values()]).items()
            }
            for who, path in missing.items():
                if path:
                    raise VprofError(f"{who} cannot see {path}. Dask needs nsys and the reports at the same paths.")
            before, elsewhere = client.run_on_scheduler(plugins), client.run(link_reports)
            client.run_on_scheduler(add_paths)
            client.run(add_paths)
            try:
                yield
            finally:
                with suppress(OSError):  # the cluster may have gone
                    # The recipe's own set-up would stay, and stop every worker that joins later.
                    for plugin in client.run_on_scheduler(plugins) - before:
                        client.unregister_worker_plugin(plugin)
                    if workers := [worker for worker, made in elsewhere.items() if made]:
                        client.run(shutil.rmtree, scratch, ignore_errors=True, workers=workers, on_error="ignore")
