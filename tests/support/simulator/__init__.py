"""Simulated vLLM runs in nsys's SQLite schema, with the truth planted.

It imports nothing from vprof, so it is an independent witness. It is no evidence about real hardware.
"""

from pathlib import Path

from .export import write_host
from .machine import Machine
from .scenario import GB10, H100, NVLINK, ROCE, TCP, Late, Link, Scenario, Stall, Step, decode, mixed, prefill
from .truth import ROWS, PhaseTruth, StepTruth, Truth, tell_truth

__all__ = [
    "GB10",
    "H100",
    "NVLINK",
    "ROCE",
    "ROWS",
    "TCP",
    "Late",
    "Link",
    "PhaseTruth",
    "Scenario",
    "Stall",
    "Step",
    "StepTruth",
    "Truth",
    "decode",
    "mixed",
    "prefill",
    "simulate",
]


def simulate(scenario: Scenario, folder: Path) -> Truth:
    """Run the scenario and write `<host_name>-<n>.sqlite` for each host, replacing any such file."""
    machine = Machine(scenario)
    machine.run()
    folder.mkdir(parents=True, exist_ok=True)
    return tell_truth(machine, tuple(write_host(machine, host, folder) for host in range(scenario.hosts)))
