"""What programs may rely on. To add to it: python -m tests.test_public_surface > tests/public-surface.txt"""

import inspect
import tempfile
from pathlib import Path

import typer

import vprof
from tests.support.cli import vprof_json
from tests.support.simulator import Late, Scenario, Stall, decode, simulate
from vprof.cli.main import app

PINNED = Path(__file__).with_name("public-surface.txt")
SAMPLES = Path(__file__).parent.parent / "sample_traces"
_KEYED_BY_DATA = ("roles_ms", "role_shares", "slower_percent", "reasons", "evidence")


def commands():
    return typer.main.get_command(app).commands


def _callable(name, function):
    parameters = [item for item in inspect.signature(function).parameters.values() if item.name != "self"]
    yield name
    for position, item in enumerate(parameters):
        yield f"{name}({item.name}, {'keyword' if item.kind is item.KEYWORD_ONLY else position})"


def _keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)
    elif isinstance(value, dict) and not path.endswith(_KEYED_BY_DATA):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _keys(f"{path}.{key}", item)


def json_keys(folder):
    late = Scenario(decode(12, 2), ranks=2, experts=8, late=Late(1, "slow_kernels"), stalls=(Stall(3, "jit"),))
    (folder / "table.csv").write_text("Time (%),Total Time (ns),Instances,Name\n100.0,5000,2,rms_norm_kernel\n")
    rows = ["900,96,fused_moe_kernel", "50,48,flash_fwd_kernel", "90,96,nvjet_tst", "9,97,ncclDevKernel_AllReduce"]
    rows += ["60,1,gemv_kernel", "5,48,topk_softmax_kernel"]
    (folder / "moe.csv").write_text("\n".join(["Total Time (us),Instances,Name", *rows]))
    (folder / "bench.json").write_text(
        '{"completed": 4, "output_throughput": 9.5, "total_output_tokens": 95, "duration": 10, "mean_tpot_ms": 99}'
    )
    sparks = [SAMPLES / "simulated-two-sparks", SAMPLES / "simulated-moe"]
    logs, sizes = SAMPLES / "simulated-two-nodes", [SAMPLES / f"simulated-tp{size}.sqlite" for size in (1, 2, 4)]
    asked = [
        *((name, *sparks) for name in ("summarize", "steps", "kernels", "ops", "comm", "moe", "ceiling", "doctor")),
        ("summarize", *simulate(late, folder).files),
        ("summarize", logs, SAMPLES / "simulated-routes.npy", folder / "bench.json", "--ep", 2),
        ("kernels", folder / "table.csv"),
        ("ops", folder / "moe.csv", SAMPLES / "simulated-moe"),
        ("plan", SAMPLES / "simulated-moe", "--gpu", "GB10", "--tp", 2, "--rate", 5, "--try", "batch=2"),
        ("startup", logs),
        ("requests", SAMPLES / "vllm-cpu-server/long-prompts", SAMPLES / "vllm-cpu-benchmarks"),
        ("diff", *[SAMPLES / "vllm-cpu-benchmarks"] * 2),
        ("scaling", *sizes),
        ("diff", *sizes[:2]),
        ("diff", logs, logs),
        ("sql", "SELECT 1 WHERE 0", sizes[0]),
        ("doctor",),
        ("cache",),
    ]
    return {key for arguments in asked for key in _keys(f"json {arguments[0]}", vprof_json(*arguments))}


def surface(folder):
    lines = json_keys(folder)
    for name, command in commands().items():
        lines |= {f"vprof {name} {flag}" for option in command.params for flag in option.opts if flag.startswith("-")}
    for owner, prefix, names in (
        (vprof, "vprof", vprof.__all__),
        (vprof.plot, "vprof.plot", vprof.plot.__all__),
        (vprof.Run, "Run", dir(vprof.Run)),
    ):
        for name in (name for name in names if not name.startswith("_")):
            member = getattr(owner, name)
            lines |= set(_callable(f"{prefix}.{name}", member)) if inspect.isfunction(member) else {f"{prefix}.{name}"}
    run = vprof.load(SAMPLES / "simulated-tp2.sqlite")
    for name in (
        "ranks",
        "kernels",
        "graphs",
        "memcpys",
        "api_calls",
        "nvtx",
        "collectives",
        "steps",
        "budget",
        "findings",
    ):
        frame = getattr(run, name)
        lines |= {f"Run.{name}[{column}]" for column in (frame() if callable(frame) else frame)}
    return lines


def test_the_public_surface_is_as_pinned(tmp_path):
    pinned, now = set(PINNED.read_text().splitlines()), surface(tmp_path)
    assert sorted(pinned - now) == [], "these were released, so they must stay"
    assert sorted(now - pinned) == [], "these are new: pin them if they are meant to be public"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print("\n".join(sorted(surface(Path(scratch)))))
