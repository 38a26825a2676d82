import json
import shutil

import pandas as pd
import pytest

import vprof as api
from tests.support.cli import vprof, vprof_json
from tests.support.dask_cluster import dask_cluster  # noqa: F401 - a fixture

KERNELS = "cuda_gpu_kern_sum"


@pytest.fixture
def report(corpus, nsys, tmp_path, monkeypatch):
    """A real report under an awkward name, alone in the current folder."""
    monkeypatch.chdir(tmp_path)
    return shutil.copy(corpus / "nsys/vllm-2xh100-20k.nsys-rep", tmp_path / "run: 5% é.bin")


def refusal(*arguments):
    outcome = vprof("recipe", *arguments)
    assert (outcome.status, outcome.out) == (2, "")
    return outcome.err


def test_kernel_sums_agree_with_vprofs_and_nothing_appears_beside_the_report(report, tmp_path):
    theirs = api.recipe(KERNELS, report)["all_stats"]
    ours = api.load(report).kernels
    assert list(tmp_path.iterdir()) == [report]
    listed = pd.DataFrame(vprof_json("kernels", report)["kernels"])
    listed = listed[listed["name"].isin(ours["name"])]
    assert theirs["Count"].sum() == len(ours) == listed["calls"].sum()
    assert theirs["Sum"].sum() == (ours["end_ns"] - ours["start_ns"]).sum()
    assert theirs["Sum"].sum() / 1e6 == pytest.approx(listed["raw_ms"].sum())
    # The recipe goes by a kernel's short name.
    nccl = ours[ours["name"].str.startswith("ncclDevKernel_AllGather")]
    (row,) = theirs[theirs["Name"].str.startswith("ncclDevKernel_AllGather")].itertuples()
    assert (row.Count, row.Sum) == (len(nccl), (nccl["end_ns"] - nccl["start_ns"]).sum())


def test_a_folder_of_reports_as_json_with_a_warning_for_one_without_data(corpus, nsys):
    outcome = vprof(
        "recipe", "nccl_sum", corpus / "nsys/two-nodes-six-ranks", corpus / "nsys/client-profiled.nsys-rep", "--json"
    )
    tables = json.loads(outcome.out)["tables"]
    assert [row["File"] for row in tables["files"]] == [f"report{number}" for number in range(6)]
    assert {row["Text"]: row["Count"] for row in tables["all_stats"]}["ncclAllReduce"] == 6
    assert "client-profiled.nsys-rep holds no data" in outcome.err


def test_tables_are_printed_and_the_folder_kept_with_the_recipes_own_arguments(report, tmp_path):
    outcome = vprof("recipe", "nccl_gpu_overlap_trace", report, "-o", "kept %p", "--", "--csv")
    assert "Communication Overlap" in outcome.out and "Rank is a report's place" in outcome.words
    kept = {path.name for path in (tmp_path / "kept %p").iterdir()}
    assert {"rank_trace.parquet", "rank_trace.csv"} <= kept
    assert "not an empty folder" in refusal("nccl_sum", report, "-o", "kept %p")
    assert "is an input" in refusal("nccl_sum", tmp_path, "-o", tmp_path)
    assert {path.name for path in (tmp_path / "kept %p").iterdir()} == kept


def test_no_data_is_an_error_and_leaves_no_folder(corpus, nsys, tmp_path):
    assert "found no data" in refusal("nccl_sum", corpus / "nsys/client-profiled.nsys-rep", "-o", tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_one_bad_report_of_two_is_an_error(report, tmp_path):
    (tmp_path / "cut.nsys-rep").write_bytes(report.read_bytes()[:60_000])
    assert "cut.nsys-rep: the report is cut short" in refusal(KERNELS, report, "cut.nsys-rep")


def test_a_missing_package_is_named(report, tmp_path, monkeypatch):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/sitecustomize.py").write_text(
        "import sys\n"
        "class Hide:\n"
        "    def find_spec(name, *_):\n"
        "        if name == 'psutil':\n"
        "            raise ModuleNotFoundError(f'No module named {name!r}', name=name)\n"
        "sys.meta_path.insert(0, Hide)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "hidden"))
    assert "pip install psutil" in refusal(KERNELS, report)


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("no_such", [], "no recipe named no_such. It has: cuda_api_sum"),
        (KERNELS, ["--no-such"], "unrecognized arguments: --no-such"),
        ("--help-recipes", [], "is not a recipe's name"),
        ("../elsewhere", [], "is not a recipe's name"),
        (KERNELS, ["--force"], "vprof sets a recipe's --force-overwrite"),
        (KERNELS, ["--output=."], "vprof sets a recipe's --output"),
        (KERNELS, ["--mode", "dask-futures"], "vprof sets a recipe's --mode"),
        (KERNELS, ["--help"], f"nsys recipe {KERNELS} --help"),
    ],
)
def test_a_bad_request(report, name, arguments, cause):
    assert cause in refusal("--", name, report, *arguments)


def test_what_is_no_report(samples, corpus, nsys):
    assert "needs a report as nsys wrote it" in refusal(KERNELS, samples / "simulated-tp1.sqlite")
    assert "a newline was added" in refusal(KERNELS, corpus / "nsys/trailing-newline.nsys-rep")
    assert "missing.nsys-rep: cannot be read" in refusal(KERNELS, "missing.nsys-rep")


def test_on_dask_the_workers_do_the_work_and_no_plug_in_is_left(report, tmp_path, dask_cluster):  # noqa: F811
    import distributed

    def state(dask_scheduler):
        return sorted(dask_scheduler.worker_plugins)

    with distributed.Client(dask_cluster.address, set_as_default=False) as client:
        before = client.run_on_scheduler(state)
        with distributed.get_task_stream(client) as stream:
            on_dask = vprof_json("recipe", KERNELS, report, "--dask", dask_cluster.address)
        assert stream.data
        assert client.run_on_scheduler(state) == before
    assert on_dask == vprof_json("recipe", KERNELS, report)
    assert list(tmp_path.iterdir()) == [report]


def test_a_cluster_that_cannot_see_nsys_is_an_error(report, tmp_path, monkeypatch, dask_cluster):  # noqa: F811
    monkeypatch.setattr("vprof.run.recipes.import_paths", lambda *_: [str(tmp_path / "absent")])
    assert "the scheduler cannot see" in refusal(KERNELS, report, "--dask", dask_cluster.address)
