"""The real nsys around the stand-in engine: one window, and each way in which it can end."""

import sys
import tempfile

import pytest

from tests.record.support import OUTPUT, RANK, VPROF, assert_holds, numbers


def test_a_server_gives_exactly_the_window_and_a_summary(start):
    output = "my 100%h capture"
    recorder = start(
        "--skip 6 --steps 9", "--tp 2 --idle-s 0.2 --linger-s 600", program=[*VPROF, "record"], output=output
    )
    said = recorder.finish()
    processes = recorder.ranges(output)
    assert_holds(processes, range(7, 16), ranks=2)
    assert numbers(processes, OUTPUT) == [list(range(7, 16))]
    assert sorted(numbers(processes, RANK)) == [[0], [1]]
    files = {path.suffix: path for path in (recorder.folder / output).iterdir()}
    assert sorted(files) == [".json", ".log", ".nsys-rep", ".sqlite"]
    assert len({path.stem for path in files.values()}) == 1
    assert "finished step 15\n" in files[".log"].read_text()
    for text in ("Waiting for load", "finished step 15\n", "9 decode steps"):
        assert text in said


def test_a_worker_in_the_schedulers_process_finishes_its_last_gpu_work(start):
    recorder = start("--skip 0 --steps 2", "--steps 3 --gpu-s 0.5")
    recorder.finish()
    processes = recorder.ranges()
    assert_holds(processes, [1, 2], ranks=1)
    assert "vprof/1 output n=2 tokens=3 engine=0" in processes[0]


@pytest.mark.parametrize("window", ["--steps 5", "--seconds 0.3"])
def test_a_headless_node_records_the_steps_that_its_head_was_told(start, window):
    with tempfile.TemporaryDirectory() as short:  # a socket's path is limited to 107 bytes
        head = start(f"--skip 2 {window}", f"--tp 2 --steps 30 --linger-s 1 --head {short}/link")
        other = start("", f"--tp 2 --headless {short}/link", node="other")
        head.finish()
        other.finish()
    processes = head.ranges()
    (steps,) = numbers(processes, OUTPUT)
    assert steps == list(range(3, 8 if "steps" in window else steps[-1] + 1))
    assert steps[-1] < 30
    assert_holds(processes + other.ranges(), steps, ranks=2)


def test_ctrl_c_keeps_every_finished_step(start):
    recorder = start("--skip 0 --steps 1000", "--tp 2 --steps 8 --linger-s 600")
    recorder.wait_for("finished step 8")
    recorder.ctrl_c()
    assert "ended early" in recorder.finish()
    assert_holds(recorder.ranges(), range(1, 9), ranks=2)


def test_ctrl_c_before_any_load_says_so(start):
    recorder = start("", "--idle-s 600")
    recorder.wait_for("Waiting for load")
    recorder.ctrl_c()
    assert "Nothing was recorded. It was interrupted before step 21" in recorder.finish(2)


def test_a_script_that_kills_its_workers_inside_the_window_loses_no_step(start):
    recorder = start("--skip 2 --steps 1000", "--tp 2 --steps 8")
    assert "ended early" in recorder.finish()
    assert_holds(recorder.ranges(), range(3, 9), ranks=2)


@pytest.mark.parametrize(("skip", "reports"), [(1, 1), (50, 0)])
def test_a_crash_is_reported_with_its_status_and_log(start, skip, reports):
    recorder = start(f"--skip {skip}", "--tp 2 --crash-at 4")
    said = recorder.finish(2)
    (log,) = recorder.folder.glob("out/*.log")
    assert "exit status 7" in said
    assert str(log) in said
    assert "The first error in its log is: RuntimeError: the stand-in crashed" in said
    assert "the stand-in crashed" in log.read_text()
    assert len(list(recorder.folder.glob("out/*.nsys-rep"))) == reports


def test_an_engine_that_dies_before_the_window_is_a_crash_although_its_server_ends_well(start):
    recorder = start("", "--crash-at 4 --crash-status 0", program=[*VPROF, "record"])
    said = recorder.finish(2)
    assert "Nothing was recorded. vLLM's engine died. The first error in its log is: RuntimeError: the stand-in" in said
    assert "[server-crashed]" in said
    assert "Send more load" not in said


def test_requests_in_flight_and_those_right_behind_them_finish(start):
    recorder = start("--skip 12 --steps 3", "--serve")
    assert [recorder.ask(250), recorder.ask(20)] == [250, 20]
    assert "Letting the requests in flight finish" in recorder.finish()
    assert_holds(recorder.ranges(), range(13, 16), ranks=1)
    # The first step reads the prompt, and the second has no output before it from which to be timed.
    skipped = recorder.description()["skipped_steps"]
    assert [(requests, context) for requests, context, _ in skipped] == [(1, context) for context in range(8, 18)]


def test_a_command_killed_by_a_signal_names_it(start):
    recorder = start("", "", command=[sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"])
    assert "exit status 137 (SIGKILL)" in recorder.finish(2)


def test_startup_ends_before_the_first_step(start):
    recorder = start("--startup", "--steps 2")
    recorder.finish()
    (names,) = recorder.ranges()
    assert [name for name in names if name.startswith("vprof/1") and RANK not in name] == [
        "vprof/1 phase name=init_device",
        "vprof/1 phase name=compile_or_warm_up_model",
    ]


def test_a_startup_that_hangs_still_gives_a_report(start):
    recorder = start("--startup", "--hang")
    recorder.wait_for("hanging")
    recorder.process.terminate()
    recorder.finish()
    assert "vprof/1 phase name=init_device" in recorder.ranges()[0]


def test_ray_chosen_inside_a_script_is_refused(start):
    assert "--ray-workers-use-nsight" in start("", "--backend ray --idle-s 600").finish(2)


def test_an_existing_output_is_left_alone(start, tmp_path):
    old = tmp_path / "node" / "out" / "old.log"
    old.parent.mkdir(parents=True)
    old.write_text("kept")
    assert "exists already" in start("", "", program=[*VPROF, "record"]).finish(2)
    assert [path.read_text() for path in old.parent.iterdir()] == ["kept"]
