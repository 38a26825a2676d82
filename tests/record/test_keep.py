"""--keep and --again, with the real nsys around the stand-in server."""

import os
import shutil
import signal
import tempfile

import pytest

from tests.record.support import OUTPUT, VPROF, assert_holds, numbers

KEPT = "The server keeps running"


def test_each_window_has_its_own_folder_steps_and_log(start):
    server = start("--keep --skip 2 --steps 4", "--serve --tp 2")
    assert server.ask(10) == 10
    server.wait_for(KEPT)
    for options, folder, first in (("--skip 3", "out-2", 14), ("--skip 0 -o named", "named", 21), ("", "out-3", 51)):
        again = start(f"--again out --steps 5 {options}")
        again.wait_for("Waiting for load")
        server.ask(10 if options else 30)
        assert f"Recorded {server.folder / folder}." in again.finish()
        assert_holds(server.ranges(folder), range(first, first + 5), ranks=2)
        (log,) = (server.folder / folder).glob("*.log")
        assert "Application startup complete" in log.read_text()
        assert f"finished step {first}\n" in log.read_text()
        assert "finished step 10\n" not in log.read_text()
    server.ctrl_c()
    server.finish()
    assert_holds(server.ranges(), range(3, 7), ranks=2)
    assert sorted(path.suffix for path in (server.folder / "out").iterdir()) == [".json", ".log", ".nsys-rep"]
    assert "No server is being kept" in start("--again out").finish(2)


def test_ending_an_again_leaves_the_server_running(start):
    server = start("--keep --startup", "--serve --quiet")
    server.wait_for(KEPT)

    unloaded = start("--again out")
    unloaded.wait_for("Waiting for load")
    unloaded.ctrl_c()
    assert "It was interrupted before step 21" in unloaded.finish(2)
    assert not (server.folder / "out-2").exists()

    killed = start("--again out -o killed")
    killed.wait_for("Waiting for load")
    killed.process.kill()

    cut_short = start("--again out --skip 0")
    cut_short.wait_for("Waiting for load")
    assert server.ask(6) == 6
    cut_short.ctrl_c()
    assert "ended early" in cut_short.finish()
    assert_holds(server.ranges("out-2"), range(1, 7), ranks=1)

    assert server.ask(3) == 3
    abandoned = start("--again out")
    abandoned.wait_for("Waiting for load")
    server.ctrl_c()
    server.finish()
    assert "Nothing was recorded" in abandoned.finish(2)


def test_another_node_follows_every_window_of_its_head(start):
    with tempfile.TemporaryDirectory() as short:  # a socket's path is limited to 107 bytes
        head = start("--keep --load 2 --reply-tokens 6", f"--serve --tp 2 --head {short}/link")
        other = start("", f"--tp 2 --headless {short}/link", node="other", program=[*VPROF, "record"])
        head.wait_for(KEPT)
        other.wait_for("This node keeps serving")
    assert "Run --again on the head" in start("--again out", node="other").finish(2)
    again = start("--again out --skip 0 --steps 4")
    again.wait_for("Waiting for load")
    assert head.ask(10) == 10
    again.finish()
    other.wait_for("This node keeps serving", times=2)
    for node in (head, other):
        node.ctrl_c()
        node.finish()
    for folder, fewest in (("out", 6), ("out-2", 4)):
        (steps,) = numbers(head.ranges(folder), OUTPUT)
        assert len(steps) >= fewest
        assert_holds(head.ranges(folder) + other.ranges(folder), steps, ranks=2)


def test_the_first_folder_may_be_moved_and_its_loss_is_told(start):
    server = start("--keep --skip 0 --steps 2", "--serve")
    server.ask(3)
    server.wait_for(KEPT)
    moved = (server.folder / "out").rename(server.folder / "moved")
    assert "lies inside" in start("--again moved -o moved/inner").finish(2)
    start("--again moved --load 1 --reply-tokens 3").finish()
    assert server.description("moved-2")["client"]["recorded"][0]["completed"] == 1
    shutil.rmtree(moved)
    server.wait_for("was deleted, so no other window can be recorded")
    assert server.ask(3) == 3
    server.ctrl_c()
    server.finish()


def test_a_kept_script_runs_to_its_end_and_still_gets_its_summary(start):
    said = start("--keep --skip 1 --steps 3", "--steps 50", program=[*VPROF, "record"]).finish()
    assert "finished step 50" in said
    assert "3 decode steps" in said


def test_a_server_that_dies_while_it_is_kept_leaves_its_last_lines(start):
    server = start("--keep --skip 0 --steps 2", "--serve --crash-at 6 --crash-status 0")
    server.ask(4)
    server.wait_for(KEPT)
    assert server.ask(4) < 4
    assert "vLLM's engine died. The first error in its log is: RuntimeError: the stand-in crashed" in server.finish(2)
    assert "the stand-in crashed" in next(server.folder.glob("out-2/*.log")).read_text()
    assert "the stand-in crashed" not in next(server.folder.glob("out/*.log")).read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--again out -- vllm", "takes no command"),
        ("--again out --experts", "Give --experts to the first"),
        ("--again out --startup", "takes no --startup"),
        ("--again nowhere", "No server is being kept"),
    ],
)
def test_an_again_that_makes_no_sense_is_refused(start, options, message):
    assert message in start(options).finish(2)


def test_a_recorder_that_was_killed_is_not_waited_for(start):
    server = start("--keep", "--serve")
    server.wait_for("Waiting for load")
    os.kill(server.process.pid, signal.SIGKILL)
    server.process.wait()
    assert "No server is being kept" in start("--again out").finish(2)
