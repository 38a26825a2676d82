"""Each field of the deployment comes from the most trusted input that shows it, and says which."""

import json

import pytest

import vprof
from tests.ceiling.models import DENSE
from tests.logs.support import logs_of, server, stats
from tests.support.cli import vprof as command
from tests.support.cli import vprof_json
from tests.support.simulator import Scenario, decode, simulate
from tests.support.torch_trace import decoding
from vprof.log.run_log import RunLog
from vprof.tables.line_kinds import LineKind


def known(*arguments):
    """The fields that have a value, each with its source."""
    fields = vprof_json("summarize", *arguments)["deployment"]
    sources = fields.pop("sources")
    assert {name: value is None for name, value in fields.items()} == {name: not by for name, by in sources.items()}
    return {name: (value, sources[name]) for name, value in fields.items() if value is not None}


def log_of(tmp_path, *serving, **settings):
    path = tmp_path / "server.log"
    path.write_text("\n".join([*server(**settings), *serving]))
    return path


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(DENSE | {"architectures": ["TinyForCausalLM"]}))
    return path


def test_what_no_input_shows_is_unknown(config):
    assert known(config) == {"is_moe": (False, "config")}


def test_a_trace_alone(tmp_path):
    assert known(decoding().save(tmp_path / "trace.json")) == {
        "engine": ("vLLM", "trace"),
        "gpu": ("NVIDIA GB10", "trace"),
        "tp": (1, "trace"),
    }


def test_a_log_alone(tmp_path):
    serving = [stats(second, 40.0, 4) for second in (40, 50, 60)]
    fields = known(log_of(tmp_path, *serving, args=", 'tensor_parallel_size': 2, 'kv_cache_dtype': 'fp8'"))
    expected = {"engine": "vLLM", "version": "0.20.0", "model": "ours/tiny", "tp": 2, "kv_dtype": "fp8", "batch": 4}
    assert {name: (value, "log") for name, value in expected.items()}.items() <= fields.items()


def test_a_flag_outranks_the_plug_in_and_the_plug_in_the_log(tmp_path):
    trace = simulate(Scenario(decode(4), ranks=2, markers="plugin"), tmp_path).files
    log = log_of(tmp_path, args=", 'tensor_parallel_size': 8")
    assert known(log)["tp"] == (8, "log")
    assert known(log, *trace)["tp"] == (2, "plug-in")
    assert known(log, *trace, "--tp", 4)["tp"] == (4, "flag")


def test_the_recorded_command_fills_in_what_the_log_does_not_say(tmp_path):
    trace = simulate(Scenario(decode(4), ranks=2), tmp_path).files
    assert known(*trace)["tp"] == (2, "trace")
    fields = known(log_of(tmp_path), *trace)
    assert (fields["model"], fields["tp"]) == (("ours/tiny", "log"), (2, "trace"))


def test_weights_quantised_on_loading_are_the_logs_unless_a_flag_says(tmp_path, config):
    inputs = (log_of(tmp_path, config="quantization=fp8, "), config, "--gpu", "GB10")
    assert known(*inputs)["weights"] == ("fp8", "log")
    assert "from the server's --quantization fp8" in command("ceiling", *inputs).words
    assert known(*inputs, "--weights", "nvfp4")["weights"] == ("nvfp4", "flag")


@pytest.mark.parametrize("name", ["summarize", "steps", "kernels", "comm", "moe", "startup", "ceiling", "doctor"])
def test_a_weight_type_that_does_not_exist_is_refused(samples, name):
    outcome = command(name, samples / "simulated-tp1.sqlite", "--weights", "fp9")
    assert (outcome.status, outcome.out, "--weights takes bf16" in outcome.err) == (2, "", True)


def test_load_refuses_it_too(samples):
    with pytest.raises(vprof.VprofError, match="not fp9"):
        vprof.load(samples / "simulated-tp1.sqlite", weights="fp9")


def test_a_kind_of_line_cannot_be_mistyped():
    start_log = RunLog(logs_of(server())).main
    assert (len(start_log.lines_of(LineKind.READY)), start_log.lines_of(LineKind.DIED)) == (1, [])
    for kinds in (["redy"], [LineKind.READY, "redy"]):
        with pytest.raises(KeyError):
            start_log.lines_of(*kinds)
