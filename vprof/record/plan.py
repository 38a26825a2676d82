"""What `vprof record` will run, and what it refuses to."""

import math
import os
import re
import shlex
import shutil
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vprof.errors import VprofError
from vprof.nsys.find import INSTALL_HINT, find_nsys
from vprof.nsys.probe import gpu_names, nsys_version, profile_help

DEFAULT_SKIP = 20
DEFAULT_STEPS = 100
PLUGIN_FOLDER = Path(__file__).resolve().parents[1] / "plugin"
# Hardware tracing, the default on these, has lost every kernel on one and crashed graph launches on the other.
_SOFTWARE_TRACED_GPUS = re.compile(r"\bGB(10|200)\b")
_RAY_FLAG = re.compile(r"(--distributed[-_]executor[-_]backend|--data[-_]parallel[-_]backend|-dpb)[= ]ray\b")

RAY_REFUSAL = """Under Ray the workers are children of Ray, not of this command, so nsys would not reach them. \
Two ways can work:
1. The mp executor, with `vprof record` on each node (add --headless on all but the first):
     vprof record -- vllm serve MODEL --distributed-executor-backend mp --nnodes 2 --node-rank 0 --master-addr HEAD_IP
2. Let Ray start nsys, which must be on every node's PATH, and do not use `vprof record`:
     vllm serve MODEL --distributed-executor-backend ray --ray-workers-use-nsight
   Stop the server gracefully. Each node's reports land in /tmp/ray/session_latest/logs/nsight/."""


@dataclass(frozen=True)
class Window:
    """What to record, as the user gave it."""

    skip: int | None = None
    steps: int | None = None
    seconds: float | None = None
    startup: bool = False

    def __post_init__(self) -> None:
        if self.steps is not None and self.seconds is not None:
            raise VprofError("Give --steps or --seconds, not both.")
        if self.startup and (self.skip is not None or self.steps is not None):
            raise VprofError("--startup ends before the first step, so it takes no --skip or --steps.")
        if self.skip is not None and self.skip < 0:
            raise VprofError("--skip cannot be negative.")
        for flag, value in (("--steps", self.steps), ("--seconds", self.seconds)):
            if value is not None and not 0 < value < math.inf:
                raise VprofError(f"{flag} must be a number above 0.")

    @property
    def skipped(self) -> int:
        return 0 if self.startup else DEFAULT_SKIP if self.skip is None else self.skip

    @property
    def length(self) -> str:
        steps = self.steps or DEFAULT_STEPS
        return f"{self.seconds:g} s of steps" if self.seconds else f"{steps} step{'s' * (steps > 1)}"

    def variables(self) -> dict[str, str]:
        """The same, as the plug-in reads it."""
        if self.startup:
            return {"VPROF_SKIP": "0", "VPROF_STEPS": "0"}
        if self.seconds:
            return {"VPROF_SKIP": str(self.skipped), "VPROF_SECONDS": str(self.seconds)}
        return {"VPROF_SKIP": str(self.skipped), "VPROF_STEPS": str(self.steps or DEFAULT_STEPS)}


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    window: Window
    nsys: Path
    folder: Path
    name: str  # the host's, so that several nodes' files can share a folder
    session: str

    @property
    def report(self) -> Path:
        return self.folder / f"{self.name}.nsys-rep"

    @property
    def log(self) -> Path:
        return self.folder / f"{self.name}.log"

    @property
    def signals(self) -> Path:
        return self.folder / f".{self.name}-signals"

    def variables(self) -> dict[str, str]:
        """What is added to the command's environment."""
        added = {
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # workers forked under nsys crash, or record nothing
            "PYTHONUNBUFFERED": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(PLUGIN_FOLDER), os.environ.get("PYTHONPATH")])),
            "VPROF_PLUGIN": "1",
            "VPROF_SIGNALS": str(self.signals),
            **self.window.variables(),
        }
        if "VLLM_PLUGINS" in os.environ:  # when set, it is the only plug-ins that vLLM loads
            added["VLLM_PLUGINS"] = ",".join(filter(None, [os.environ["VLLM_PLUGINS"], "vprof"]))
        if "--nnodes" in " ".join(self.command) and "NCCL_DEBUG" not in os.environ:
            added["NCCL_DEBUG"] = "INFO"  # the only witness of the transport between nodes
        return added

    def arguments(self) -> list[str]:
        offered = profile_help(self.nsys)
        software = "'cuda-sw'" in offered and any(map(_SOFTWARE_TRACED_GPUS.search, gpu_names() or []))
        trace = f"--trace={'cuda-sw' if software else 'cuda'},nvtx"
        # Slow system calls explain a start's silent gaps. All of them would make the report a hundred times larger.
        startup = [f"{trace},osrt", "--osrt-threshold=1000000"]
        return [
            str(self.nsys),
            "profile",
            f"--session-new={self.session}",
            *(startup if self.window.startup else [trace, "--start-later=true"]),
            "--cuda-graph-trace=node",
            *(["--cuda-event-trace=false"] if "--cuda-event-trace" in offered else []),
            "--sample=none",
            "--cpuctxsw=none",
            "--wait=primary",
            f"--output={str(self.report).replace('%', '%%')}",
            *self.command,
        ]

    def shell_command(self) -> str:
        return shlex.join(["env", *map("=".join, self.variables().items()), *self.arguments()])

    def control(self, verb: str) -> list[str]:
        return [str(self.nsys), verb, f"--session={self.session}"]


def make_plan(
    command: Sequence[str], window: Window, output: Path | None, nsys: Path | None, parent: Path = Path()
) -> Plan:
    """`parent` holds the folder when no `output` names one."""
    if not command:
        raise VprofError("Name the command to record, as in: vprof record -- vllm serve MODEL")
    check_command(command)
    program = find_nsys(nsys)
    if not program:
        raise VprofError(f"Recording needs nsys, and none was found. {INSTALL_HINT}")
    if not any(PLUGIN_FOLDER.glob("*.dist-info/entry_points.txt")):
        raise VprofError(f"{PLUGIN_FOLDER} lacks the plug-in's .dist-info folder. Install or copy vprof again.")
    folder = (output or parent / time.strftime("vprof-%Y%m%d-%H%M%S")).absolute()
    host = re.sub(r"[^\w-]", "-", socket.gethostname().partition(".")[0]) or "host"
    return Plan(command, window, program, folder, host, f"vprof-{os.getpid()}-{time.time_ns() % 10**6}")


def check_command(command: Sequence[str]) -> None:
    """Refuse commands whose GPU work would happen in processes that nsys cannot see."""
    words = [Path(command[0]).name, *command[1:]]
    if words[0] == "ray" or _RAY_FLAG.search(" ".join(words)):
        raise VprofError(RAY_REFUSAL)
    if {"docker", "podman"} & set(words[:2]):
        raise VprofError(
            "nsys cannot see into a container from outside. Write a recorder to mount into it with: "
            "vprof record --script DIR"
        )
    if words[0] in ("curl", "wget") or words[:3] == ["vllm", "bench", "serve"]:
        raise VprofError(
            "This command is a client, and the GPU work happens in the server. Record the server with "
            "`vprof record -- vllm serve MODEL`, and run the client from another terminal."
        )


def prepare(plan: Plan) -> None:
    """Make the folder, unless the command cannot start or the folder holds anything."""
    if not shutil.which(plan.command[0]):
        hint = " Set variables before `vprof record`, or after `env`." if "=" in plan.command[0] else ""
        raise VprofError(f"{plan.command[0]} is not a program that can be run.{hint}")
    if not nsys_version(plan.nsys):
        raise VprofError(f"{plan.nsys} does not answer --version as nsys does. {INSTALL_HINT}")
    make_new_folder(plan.folder)
    plan.signals.mkdir()


def make_new_folder(folder: Path) -> None:
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise VprofError(f"{folder} exists already, and vprof never writes over it. Name a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise VprofError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    if not os.access(folder, os.W_OK):
        raise VprofError(f"Cannot write in the folder {folder}.")
