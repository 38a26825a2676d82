"""Whether this machine can record and read captures."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from vprof.errors import VprofError
from vprof.nsys.find import INSTALL_HINT, find_nsys
from vprof.nsys.importer import find_importer
from vprof.nsys.probe import gpu_names, nsys_version, release
from vprof.phrases import RDMA_DOCKER_FLAGS

OLDEST_TRIED_NSYS = (2024, 3)
RDMA_CLASS = Path("/sys/class/infiniband")
RDMA_DEVICES = Path("/dev/infiniband")


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool | None  # None: unknown, or absent and not always needed
    detail: str
    fix: str = ""


def check_machine(nsys: Path | None) -> list[Check]:
    return [*_check_nsys(nsys), _check_gpus(), _check_rdma()]


def _check_nsys(chosen: Path | None) -> list[Check]:
    no_importer = Check("importer", None, "not looked for, as there is no working nsys")
    try:
        nsys = find_nsys(chosen)
    except VprofError as error:
        return [Check("nsys", False, str(error), INSTALL_HINT), no_importer]
    if not nsys:
        return [Check("nsys", False, "not found; logs and PyTorch traces do not need it", INSTALL_HINT), no_importer]
    version = nsys_version(nsys)
    if not version:
        return [Check("nsys", False, f"{nsys} does not answer --version as nsys does", INSTALL_HINT), no_importer]
    detail = f"version {version} at {nsys}"
    if release(version) < OLDEST_TRIED_NSYS:
        found = Check("nsys", None, f"{detail}, older than any that vprof was tried with", INSTALL_HINT)
    else:
        found = Check("nsys", True, detail)
    return [found, _check_importer(version, nsys)]


def _check_importer(version: str, nsys: Path) -> Check:
    if importer := find_importer(version, nsys):
        return Check("importer", True, str(importer))
    return Check(
        "importer",
        None,
        f"no QdstrmImporter of version {version} was found",
        "If nsys leaves a .qdstrm in place of a report, install Nsight Systems in full, with its host folder.",
    )


def _check_gpus() -> Check:
    names = gpu_names()
    if names:
        return Check("GPUs", True, ", ".join(f"{count} x {name}" for name, count in Counter(names).items()))
    return Check(
        "GPUs",
        None,
        "nvidia-smi is missing, fails or lists none; reading captures needs no GPU",
        "To record, use the machine that runs vLLM. A container needs --gpus all.",
    )


def _check_rdma() -> Check:
    ports = {device.name: any(map(_is_active, device.glob("ports/*/state"))) for device in sorted(RDMA_CLASS.glob("*"))}
    if not ports:
        return Check("RDMA", None, "no devices; one node needs none, but between nodes NCCL would use TCP")
    detail = ", ".join(f"{name} ({'up' if active else 'down'})" for name, active in ports.items())
    if not any(RDMA_DEVICES.glob("uverbs*")):
        return Check(
            "RDMA",
            False,
            f"{detail}, but {RDMA_DEVICES} offers none of them, so between nodes NCCL would use TCP",
            f"Start a container with {RDMA_DOCKER_FLAGS}. On a host, run `modprobe ib_uverbs`.",
        )
    if not any(ports.values()):
        return Check("RDMA", None, detail, "One node needs no link. Between nodes, check the cable and `rdma link`.")
    return Check("RDMA", True, detail)


def _is_active(state: Path) -> bool:
    try:
        return "ACTIVE" in state.read_text().split()
    except OSError:
        return False
