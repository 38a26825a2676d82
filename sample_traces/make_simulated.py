"""Write the simulated samples beside this script: `python -m sample_traces.make_simulated` from the project's root."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.simulator import Link, Scenario, decode, prefill, simulate
from tests.support.simulator.two_sparks import CASES

# NCCL has fallen back to TCP sockets.
TWO_SPARKS = replace(CASES["tcp"].slow, schedule=prefill(128) + decode(20))


def dense(tp: int) -> Scenario:
    """On H100s. A part of the kernels does not shrink with TP, and all-reduces slow down as ranks are added."""
    return Scenario(
        schedule=decode(12, batch=8),
        seed=tp,
        ranks=tp,
        layers=32,
        unsplit_share=0.08,
        all_reduce="custom",
        link=Link("nvlink", 3 + 1.5 * tp, 300),
        markers="vllm",
    )


def make(folder: Path) -> None:
    simulate(TWO_SPARKS, folder / "simulated-two-sparks")
    with TemporaryDirectory(dir=folder) as scratch:
        for tp in (1, 2, 4):
            simulate(dense(tp), Path(scratch)).files[0].replace(folder / f"simulated-tp{tp}.sqlite")


if __name__ == "__main__":
    make(Path(__file__).parent)
