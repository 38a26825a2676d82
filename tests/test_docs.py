"""The manual is true of the product, and leaves nothing public out."""

import re
import shlex
from pathlib import Path

import pytest

import vprof
from tests.support.cli import vprof as command
from tests.support.source import finding_homes
from tests.test_public_surface import commands

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)
EXAMPLES = sorted(
    {
        line.removeprefix("$ ")
        for _, block in BLOCKS
        for line in block.replace("\\\n", " ").splitlines()
        if re.match(r"(\$ )?vprof ", line)
    }
)


@pytest.fixture
def beside_the_samples(tmp_path, samples, monkeypatch):
    (tmp_path / "sample_traces").symlink_to(samples)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_runs_or_at_least_has_real_flags(example, beside_the_samples, nsys):
    _, name, *arguments = shlex.split(example, comments=True)
    ours = arguments[: arguments.index("--")] if "--" in arguments else arguments
    known = {flag for option in commands()[name].params for flag in option.opts}
    assert {word for word in ours if re.match(r"--?[a-z]", word)} <= known
    if "sample_traces/" in example and "--dask" not in example:
        outcome = command(name, *arguments)
        assert outcome.status == 0, outcome.err


def test_the_python_examples_run(beside_the_samples, nsys):
    examples = [block for language, block in BLOCKS if language == "python" and "sample_traces/" in block]
    assert len(examples) >= 2
    for example in examples:
        exec(example, {"vprof": vprof})


def test_the_readme_shows_what_its_command_prints(beside_the_samples):
    (shown,) = (block for language, block in BLOCKS if language == "console")
    example, *lines = shown.splitlines()
    printed = command(*shlex.split(example)[2:]).words
    assert [line for line in lines if line.strip() != "..." and " ".join(line.split()) not in printed] == []


def test_every_command_and_flag_is_documented():
    reference = (ROOT / "docs/cli.md").read_text()
    shared = reference.partition("## Shared options")[2]
    for name, found in commands().items():
        (row,) = (line for line in reference.splitlines() if re.match(rf"\| `vprof {name}\b", line))
        flags = [flag for option in found.params for flag in option.opts if flag.startswith("-")]
        assert [flag for flag in flags if not re.search(rf"`{flag}[` ]", row + shared)] == [], name


def test_every_finding_is_documented():
    ids = finding_homes()
    assert {"late-rank", "jit-stall", "server-crashed", "stall"} <= set(ids)
    assert sorted(name for name in ids if f"`{name}`" not in MANUAL) == []


def test_every_public_name_is_documented():
    names = [f"vprof.{name}" for name in vprof.__all__] + [
        f"run.{name}" for name in dir(vprof.Run) if not name.startswith("_")
    ]
    assert [name for name in names if f"`{name}" not in (ROOT / "docs/python.md").read_text()] == []
    assert [name for name in vprof.plot.__all__ if f"`{name}(" not in MANUAL] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for target, _, anchor in (
            link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())
        ):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], (
                    page.name,
                    anchor,
                )
