"""What `vprof record` will run."""

import os
import re
import shlex
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vprof.errors import VprofError
from vprof.nsys.find import INSTALL_HINT, find_nsys
from vprof.nsys.probe import gpu_names, nsys_version, profile_help
from vprof.record.command import check_command, has_replicas_elsewhere, is_headless, spans_nodes, with_routes
from vprof.record.files import CaptureFiles, host_name, make_new_folder
from vprof.record.window import Window

PLUGIN_FOLDER = Path(__file__).resolve().parents[1] / "plugin"
NO_SAMPLING = ("--sample=none", "--cpuctxsw=none")
# Hardware tracing, the default on these, has lost every kernel on one and crashed graph launches on the other.
_SOFTWARE_TRACED_GPUS = re.compile(r"\bGB(10|200)\b")


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    window: Window  # the first
    nsys: Path
    files: CaptureFiles  # of that window
    session: str
    keep: bool = False
    experts: bool = False
    program: str = "vprof record"  # as the user would type it

    @property
    def folder(self) -> Path:
        return self.files.folder

    @cached_property
    def _gpus(self) -> list[str]:
        return gpu_names() or []

    @property
    def is_on_a_spark(self) -> bool:
        return any("GB10" in name.split() for name in self._gpus)

    def variables(self) -> dict[str, str]:
        """What is added to the command's environment."""
        added = {
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # workers forked under nsys crash, or record nothing
            "PYTHONUNBUFFERED": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(PLUGIN_FOLDER), os.environ.get("PYTHONPATH")])),
            "VPROF_PLUGIN": "1",
            "VPROF_SIGNALS": str(self.files.signals),
            **self.window.variables(),
            **{name: "1" for name, is_on in (("VPROF_KEEP", self.keep), ("VPROF_EXPERTS", self.experts)) if is_on},
        }
        if "VLLM_PLUGINS" in os.environ:  # when set, it is the only plug-ins that vLLM loads
            added["VLLM_PLUGINS"] = ",".join(filter(None, [os.environ["VLLM_PLUGINS"], "vprof"]))
        if spans_nodes(self.command) and "NCCL_DEBUG" not in os.environ:
            added["NCCL_DEBUG"] = "INFO"  # the only witness of the transport between nodes
        return added

    def arguments(self) -> list[str]:
        offered = profile_help(self.nsys)
        software = "'cuda-sw'" in offered and any(map(_SOFTWARE_TRACED_GPUS.search, self._gpus))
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
            *NO_SAMPLING,
            "--wait=primary",
            self.files.nsys_output,
            *self.command,
        ]

    def shell_command(self) -> str:
        return shlex.join(["env", *map("=".join, self.variables().items()), *self.arguments()])

    def control(self, verb: str) -> list[str]:
        return [str(self.nsys), verb, f"--session={self.session}"]


def make_plan(
    command: Sequence[str],
    window: Window,
    output: Path | None,
    nsys: Path | None,
    parent: Path = Path(),
    *,
    keep: bool = False,
    experts: bool = False,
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
    if window.load and has_replicas_elsewhere(command):
        raise VprofError(
            "With data parallelism across nodes, each node has its own window, which --load cannot place. "
            "Give --keep on every node, and send your own load."
        )
    if window.load and is_headless(command):  # so that every node can be given the same options
        window = Window()
    folder = (output or parent / time.strftime("vprof-%Y%m%d-%H%M%S")).resolve()
    session = f"vprof-{os.getpid()}-{time.time_ns() % 10**6}"
    command = with_routes(command) if experts else command
    return Plan(command, window, program, CaptureFiles(folder, host_name()), session, keep, experts)


def prepare(plan: Plan) -> None:
    """Make the folder, unless the command cannot start or the folder holds anything."""
    if not shutil.which(plan.command[0]):
        hint = " Set variables before `vprof record`, or after `env`." if "=" in plan.command[0] else ""
        raise VprofError(f"{plan.command[0]} is not a program that can be run.{hint}")
    if not nsys_version(plan.nsys):
        raise VprofError(f"{plan.nsys} does not answer --version as nsys does. {INSTALL_HINT}")
    make_new_folder(plan.folder)
