import os
import shutil
import subprocess

import pytest

from tests.record.support import program
from vprof.errors import VprofError
from vprof.nsys import importer, machine
from vprof.nsys.importer import import_stream
from vprof.nsys.machine import check_machine


def checks(nsys):
    return {check.name: check for check in check_machine(nsys)}


def test_the_real_nsys_and_its_importer_are_found(nsys):
    found = checks(nsys)
    assert list(found) == ["nsys", "importer", "GPUs", "RDMA"]
    assert (found["nsys"].ok, found["importer"].ok) == (True, True)


@pytest.mark.parametrize(("text", "ok"), [("exit 1", False), ("echo NVIDIA Nsight Systems version 2022.4.2.50", None)])
def test_a_broken_or_old_nsys_gets_a_fix(tmp_path, text, ok):
    check = checks(program(tmp_path / "bin" / "nsys", text))["nsys"]
    assert check.ok is ok
    assert "Install" in check.fix


def test_gpus_are_counted_by_name(tmp_path, monkeypatch):
    program(tmp_path / "nvidia-smi", "echo NVIDIA H100; echo NVIDIA H100")
    monkeypatch.setenv("PATH", str(tmp_path))
    found = checks(tmp_path / "absent")
    assert (found["nsys"].ok, found["GPUs"].ok, found["GPUs"].detail) == (False, True, "2 x NVIDIA H100")


@pytest.mark.parametrize(
    ("state", "mounted", "ok"), [("4: ACTIVE", True, True), ("4: ACTIVE", False, False), ("1: DOWN", True, None)]
)
def test_rdma_needs_a_link_and_a_device_file(tmp_path, monkeypatch, state, mounted, ok):
    port = tmp_path / "class" / "mlx5_0" / "ports" / "1"
    port.mkdir(parents=True)
    (port / "state").write_text(f"{state}\n")
    if mounted:
        (tmp_path / "uverbs0").touch()
    monkeypatch.setattr(machine, "RDMA_CLASS", tmp_path / "class")
    monkeypatch.setattr(machine, "RDMA_DEVICES", tmp_path)
    check = checks(tmp_path / "absent")["RDMA"]
    assert check.ok is ok
    assert "mlx5_0" in check.detail


@pytest.fixture(scope="module")
def stream(tmp_path_factory, nsys):
    """A real .qdstrm, from a copy of nsys that has no importer beside it."""
    folder = tmp_path_factory.mktemp("stream")
    home, lone = nsys.resolve().parent, folder / "lone" / nsys.resolve().parent.name
    shutil.copytree(home, lone, copy_function=os.symlink)
    (lone / "nsys").unlink()
    shutil.copy(home / "nsys", lone)
    command = [lone / "nsys", "profile", "-t", "nvtx", "-s", "none", "-o", "it", "true"]
    subprocess.run(command, cwd=folder, env={"PATH": os.defpath}, check=True, capture_output=True)
    return (folder / "it.qdstrm").read_bytes()


def test_a_stream_is_converted_whatever_its_name(tmp_path, nsys, stream):
    (tmp_path / "a stream").write_bytes(stream)
    import_stream(tmp_path / "a stream", "label", tmp_path / "report", nsys)
    assert (tmp_path / "report").read_bytes().startswith(b"NVIDIA Tegra Profiler Report")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a stream", "report"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda stream: stream[: len(stream) // 2], "could not convert"),
        (lambda stream: stream[:37] + b"2019" + stream[41:], r"QdstrmImporter of Nsight Systems 2019\."),
        (lambda stream: stream[:37], "damaged"),
    ],
)
def test_a_stream_that_cannot_be_converted_leaves_nothing(tmp_path, monkeypatch, nsys, stream, damage, message):
    monkeypatch.setattr(importer, "_USUAL_PLACES", ())
    (tmp_path / "bad").write_bytes(damage(stream))
    with pytest.raises(VprofError, match=f"^label: .*{message}"):
        import_stream(tmp_path / "bad", "label", tmp_path / "report", nsys)
    assert [path.name for path in tmp_path.iterdir()] == ["bad"]
