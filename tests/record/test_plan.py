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
from vprof.record.command import check_command
from vprof.record.options import RecordOptions
from vprof.record.plan import PLUGIN_FOLDER, make_plan, prepare
from vprof.record.script import write_script
from vprof.record.window import Window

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
    [
        *({"steps": 0}, {"skip": -1}, {"seconds": float("nan")}, {"steps": 1, "seconds": 1}),
        *({"startup": True, "skip": 0}, {"prompt_tokens": 5}, {"reply_tokens": 5}),
        *({"load": text} for text in ("", "0", "1,", "1;4", "257", "four", ",".join(map(str, range(1, 18))))),
        *({"load": "1", name: value} for name, value in (("startup", True), ("skip", 3), ("seconds", 3))),
        *({"load": "1", name: value} for name, value in (("prompt_tokens", 0), ("reply_tokens", 1), ("steps", 1))),
        {"load": "1", "steps": 9, "reply_tokens": 9},
    ],
)
def test_a_window_that_makes_no_sense_is_refused(given):
    with pytest.raises(VprofError, match=f"--{list(given)[-1].replace('_', '-')}"):
        Window(**given)


def test_loads_are_sent_lightest_first_and_steps_set_their_replies():
    window = Window(load="4, 1,4", steps=20)
    assert (window.concurrencies, window.lengths, window.variables()) == ([1, 4], (256, 20), {})


@pytest.mark.parametrize(
    ("command", "spans"),
    [
        ("vllm serve m --nnodes 2", True),
        ("vllm serve m -n 2", True),
        ("bash -lc 'vllm serve m -n=2'", True),
        ("nice -n 5 vllm serve m", False),
        ("vllm serve m --nnodes=1", False),
    ],
)
def test_nccl_is_asked_for_its_transport_across_nodes(monkeypatch, command, spans):
    monkeypatch.delenv("NCCL_DEBUG", raising=False)
    assert ("NCCL_DEBUG" in make_plan(shlex.split(command), Window(), None, Path(sys.executable)).variables()) is spans


@pytest.mark.parametrize(
    ("command", "added"),
    [
        ("/opt/bin/vllm serve m", 1),
        ("env A=1 python -m vllm.entrypoints.openai.api_server", 1),
        ("vllm serve m --enable-return-routed-experts", 0),
        ("python generate.py", 0),
        ("sh -c 'vllm serve m'", 0),
    ],
)
def test_experts_turn_the_routes_on_only_in_a_command_of_vllms(command, added):
    words = shlex.split(command)
    planned = make_plan(words, Window(), None, Path(sys.executable), experts=True)
    assert planned.command == words + ["--enable-return-routed-experts"] * added
    assert planned.variables()["VPROF_EXPERTS"] == "1"


@pytest.mark.parametrize("layout", ["-dp 2 -dpl 1", "--data-parallel-size 4 --nnodes 2"])
def test_a_load_over_replicas_on_other_nodes_is_refused(layout):
    with pytest.raises(VprofError, match="send your own load"):
        make_plan(f"vllm serve m {layout}".split(), Window(load="1"), None, Path(sys.executable))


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
    write_script(tmp_path / "written", RecordOptions(AWKWARD, Window(skip=0, steps=7), None, nsys, keep=True))
    moved = (tmp_path / "written").rename(tmp_path / "mounted here")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    bare = {"PATH": f"{tmp_path}/bare/bin:{os.defpath}"}
    for given, command in ([], AWKWARD), (["--", "other"], ["other"]):
        words = shlex.split(subprocess.check_output([moved / "record.sh", "--dry-run", *given], env=bare, text=True))
        assert words[-len(command) :] == command
        assert {"VPROF_SKIP=0", "VPROF_STEPS=7", "VPROF_KEEP=1", f"PYTHONPATH={moved}/lib/vprof/plugin"} <= set(words)
        assert any(word.startswith(f"--output={moved}/vprof-") for word in words)


def test_a_script_that_cannot_be_written_whole_leaves_nothing(tmp_path):
    def small_files_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    command = [*VPROF, "record", "--script", tmp_path / "out"]
    assert subprocess.run(command, preexec_fn=small_files_only, capture_output=True).returncode == 2
    assert list((tmp_path / "out").iterdir()) == []
    assert subprocess.run(command, capture_output=True).returncode == 0
