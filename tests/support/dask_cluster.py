"""A real `dask scheduler` and two `dask worker` processes, on loopback and with the dashboard off."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

_START_S = 90
_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
_CHECKOUT = Path(__file__).parents[2]


class DaskCluster:
    """Use it in a `with`. Workers have no nanny, so one that a test kills stays dead."""

    def __init__(self, folder, workers=2):
        self._folder, self._size = folder, workers
        self._started = []
        self.address = None
        self.workers = []

    def __enter__(self):
        import distributed

        try:
            announcement = self._folder / "scheduler.json"
            scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", announcement)
            deadline = time.monotonic() + _START_S
            while not (announcement.exists() and announcement.read_text().endswith("}")):
                assert scheduler.poll() is None and time.monotonic() < deadline, (self._folder / "log").read_text()
                time.sleep(0.1)
            self.address = json.loads(announcement.read_text())["address"]
            one_thread = ("--no-nanny", "--nthreads", "1", "--local-directory", self._folder)
            self.workers = [self._start("worker", self.address, *one_thread) for _ in range(self._size)]
            with distributed.Client(self.address, set_as_default=False) as client:
                client.wait_for_workers(self._size, timeout=_START_S)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()

    def _start(self, *arguments):
        with (self._folder / "log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *map(str, arguments), *_LOOPBACK],
                stdout=log,
                stderr=log,
                cwd=self._folder,
                env=os.environ | {"PYTHONPATH": str(_CHECKOUT)},
            )
        self._started.append(process)
        return process


@pytest.fixture(scope="session")
def dask_cluster(tmp_path_factory):
    with DaskCluster(tmp_path_factory.mktemp("dask")) as cluster:
        yield cluster
