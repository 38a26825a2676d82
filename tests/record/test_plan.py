import os
import resource
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.record.support import VPROF
from vprof.errors import VprofError
from vprof.record import plan
from vprof.record.plan import PLUGIN_FOLDER, Window, check_command, make_plan, prepare
from vprof.record.script import write_script

AWKWARD = ["vllm", "serve", "my model", "--speculative-config", '{"method": "it\'s $HOME"}']


@pytest.mark.parametrize(
    ("gpu", "offered", "trace"),
    [
        ("NVIDIA GB10", "'cuda', 'cuda-sw'", "cuda-sw,nvtx"),
        ("NVIDIA GB200", "'cuda', 'cuda-sw'", "cuda-sw,nvtx"),
        ("NVIDIA GB10", "'cuda', 'cuda-hw'", "cuda,nvtx"),
        ("NVIDIA B200", "'cuda', 'cuda-sw'", "cuda,nvtx"),
    ],
)
def test_software_tracing_where_needed_and_offered(monkeypatch, gpu, offered, trace):
    monkeypatch.setattr(plan, "gpu_names", lambda: [gpu])
    monkeypatch.setattr(plan, "profile_help", lambda _: offered)
    assert f"--trace={trace}" in make_plan(["vllm"], Window(), None, Path(sys.executable)).arguments()


def test_the_users_path_and_plugins_are_kept(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/mine")
    monkeypatch.setenv("VLLM_PLUGINS", "theirs")
    variables = make_plan(["vllm"], Window(), None, Path(sys.executable)).variables()
    assert variables["PYTHONPATH"] == f"{PLUGIN_FOLDER}:/mine"
    assert variables["VLLM_PLUGINS"] == "theirs,vprof"


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("vllm serve m --distributed-executor-backend ray", "/tmp/ray/session_latest/logs/nsight"),
        ("vllm serve m --distributed_executor_backend=ray", "--distributed-executor-backend mp"),
        ("sh -c 'vllm serve m -dpb ray'", "--ray-workers-use-nsight"),
        ("/opt/bin/ray job submit", "--ray-workers-use-nsight"),
        ("sudo docker run image", "--script"),
        ("vllm bench serve --model m", "Record the server"),
    ],
)
def test_commands_that_nsys_cannot_see_into_are_refused(command, advice):
    with pytest.raises(VprofError, match=advice):
        check_command(shlex.split(command))


@pytest.mark.parametrize(
    "given",
    [{"steps": 0}, {"skip": -1}, {"seconds": float("nan")}, {"steps": 1, "seconds": 1}, {"startup": True, "skip": 0}],
)
def test_a_window_that_makes_no_sense_is_refused(given):
    with pytest.raises(VprofError, match=f"--{list(given)[-1]}"):
        Window(**given)


@pytest.mark.parametrize(("command", "message"), [("A=1", "Set variables before"), ("true", "as nsys does")])
def test_what_cannot_start_leaves_no_folder(tmp_path, command, message):
    with pytest.raises(VprofError, match=message):
        prepare(make_plan([command], Window(), tmp_path / "out", Path(sys.executable)))
    assert not any(tmp_path.iterdir())


def test_dry_run_prints_one_command_and_writes_nothing(tmp_path, nsys):
    command = [*VPROF, "record", "--nsys", nsys, "-o", tmp_path / "a b", "--dry-run", "--", *AWKWARD]
    words = shlex.split(subprocess.check_output(command, text=True))
    assert words[-len(AWKWARD) :] == AWKWARD
    assert {str(nsys), "VLLM_WORKER_MULTIPROC_METHOD=spawn", "--cuda-graph-trace=node"} <= set(words)
    assert not any(tmp_path.iterdir())


def test_the_script_needs_no_package_and_keeps_its_defaults_when_moved(tmp_path, nsys):
    write_script(tmp_path / "written", AWKWARD, Window(skip=0, steps=7), None, nsys)
    moved = (tmp_path / "written").rename(tmp_path / "mounted here")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    bare = {"PATH": f"{tmp_path}/bare/bin:{os.defpath}"}
    for given, command in ([], AWKWARD), (["--", "other"], ["other"]):
        words = shlex.split(subprocess.check_output([moved / "record.sh", "--dry-run", *given], env=bare, text=True))
        assert words[-len(command) :] == command
        assert {"VPROF_SKIP=0", "VPROF_STEPS=7", f"PYTHONPATH={moved}/lib/vprof/plugin"} <= set(words)
        assert any(word.startswith(f"--output={moved}/vprof-") for word in words)


def test_a_script_that_cannot_be_written_whole_leaves_nothing(tmp_path):
    def small_files_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    command = [*VPROF, "record", "--script", tmp_path / "out"]
    assert subprocess.run(command, preexec_fn=small_files_only, capture_output=True).returncode == 2
    assert list((tmp_path / "out").iterdir()) == []
    assert subprocess.run(command, capture_output=True).returncode == 0
