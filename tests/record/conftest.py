import contextlib
import os
import signal

import pytest

from tests.record.support import STANDIN, Recorder
from vprof.record.options import RecordOptions
from vprof.record.script import write_script
from vprof.record.window import Window

collect_ignore = [] if os.environ.get("VPROF_TEST_VLLM_MODEL") else ["test_real_vllm.py"]


@pytest.fixture
def start(tmp_path, nsys):
    """Most tests go through record.sh, which is the same recorder without the summary, and so quicker."""
    script = [write_script(tmp_path / "a kit", RecordOptions([], Window()))]
    started = []

    def start(options, engine=None, *, program=script, node="node", output="out", command=STANDIN):
        """With no `engine` there is no command, as for --again."""
        launch = [] if engine is None else ["-o", output, "--", *command, *engine.split()]
        started.append(Recorder([*program, *options.split(), *launch], tmp_path / node, nsys))
        return started[-1]

    yield start
    for recorder in started:
        for pid in recorder.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
