import json
import shutil
import subprocess

import pandas as pd
import pytest

from tests.ceiling.models import DENSE
from tests.exports.inputs import export, server_log
from tests.support.cli import vprof

SECRET = "planted"
IN_REPORT = {place: f"{SECRET}{place}8471" for place in ("environment", "command", "output")}


@pytest.fixture(scope="module")
def report(tmp_path_factory, nsys):
    """A real report of a program that prints a log."""
    folder = tmp_path_factory.mktemp("secrets")
    (folder / "printed").write_text(server_log(f", 'api_key': ['{IN_REPORT['output']}']"))
    program = [shutil.which("sh"), "-c", "cat printed", "vllm", "--api-key", IN_REPORT["command"]]
    subprocess.run(
        [nsys, "profile", "--trace=nvtx", "--sample=none", "--cpuctxsw=none", "-o", "run", *program],
        env={"PATH": "/usr/bin:/bin", "HOME": str(folder), "DEPLOYMENT": IN_REPORT["environment"]},
        cwd=folder,
        check=True,
        capture_output=True,
        timeout=120,
    )
    return folder / "run.nsys-rep"


def test_only_nsyss_own_export_holds_what_was_planted(tmp_path, report):
    outcome = vprof("export", report, "-o", tmp_path / "own", "--format", "nsys-sqlite")
    assert "holds the recorded environment" in outcome.err
    assert all(secret.encode() in (tmp_path / "own").read_bytes() for secret in IN_REPORT.values())


@pytest.mark.parametrize("log_file", [False, True])
def test_no_secret_reaches_json_or_an_export(tmp_path, report, everything, log_file):
    (tmp_path / "config.json").write_text(json.dumps(DENSE | {"token": f"{SECRET}config"}))
    (tmp_path / "server.log").write_text(server_log(f", 'api_key': ['{SECRET}log'], 'hf_token': '{SECRET}hub'"))
    inputs = [report, everything / "node-0.sqlite", tmp_path / "config.json", *[tmp_path / "server.log"] * log_file]
    texts = [vprof(command, *inputs, "--json").out for command in ("summarize", "startup", "steps", "ceiling")]
    texts += [export(tmp_path / f"a.{form}", *inputs).read_bytes().decode("latin-1") for form in ("perfetto", "sqlite")]
    texts.append("".join(pd.read_parquet(file).to_csv() for file in export(tmp_path / "a.parquet", *inputs).iterdir()))
    assert all(texts) and not any(SECRET in text for text in texts)
    assert all("--api-key ***" in text and "'api_key': ***" in text for text in texts[-2:])
    assert vprof("summarize", tmp_path / "a.sqlite", tmp_path / "config.json").status == 0
