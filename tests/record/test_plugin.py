import importlib.util
import sys
from multiprocessing.process import BaseProcess
from types import SimpleNamespace as Data

import pytest

from tests.record import standin
from tests.record.standin import batch, config
from vprof.record.plan import PLUGIN_FOLDER


class Engine:
    """The stand-in's classes with a fresh copy of the plug-in, and a list in place of NVTX."""

    def __init__(self, monkeypatch):
        self.events = []
        modules = standin.modules()
        self.wrapper = modules["vllm.v1.worker.worker_base"].WorkerWrapperBase
        self.scheduler = modules["vllm.v1.core.sched.scheduler"].Scheduler
        self.nvtx = Data(push_range=self.events.append, pop_range=lambda: self.events.append("pop"))
        for name, module in (modules | {"nvtx": self.nvtx}).items():
            monkeypatch.setitem(sys.modules, name, module)
        monkeypatch.setenv("VPROF_PLUGIN", "1")
        monkeypatch.delenv("VPROF_SIGNALS", raising=False)
        spec = importlib.util.spec_from_file_location("vprof_plugin", PLUGIN_FOLDER / "vprof_plugin.py")
        self.plugin = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.plugin)

    def worker(self, settings=None, rank=0):
        self.plugin.register()
        worker = standin.Worker(settings or config(), rank)
        assert self.wrapper(worker).init_device() == "device"
        return worker

    def labels(self, kind=""):
        return [event.removeprefix("vprof/1 ") for event in self.events if event.startswith(f"vprof/1 {kind}")]


@pytest.fixture
def engine(monkeypatch):
    return Engine(monkeypatch)


def test_only_busy_serving_steps_are_numbered(engine):
    engine.plugin.register()
    worker = engine.worker()
    worker.compile_or_warm_up_model()
    standin.run_step(worker, batch(new={"a": 30}))
    standin.run_step(worker, batch())
    worker.execute_model(scheduler_output=batch(new={"c": 5}, cached={"a": (4, 9), "b": (100, 0)}))
    assert [label for label in engine.labels() if not label.startswith("rank")] == [
        "phase name=init_device",
        "phase name=compile_or_warm_up_model",
        "step n=1 context_requests=1 context_tokens=30 generation_requests=0 generation_tokens=0",
        "sample n=1",
        "step n=2 context_requests=2 context_tokens=105 generation_requests=1 generation_tokens=4",
    ]
    assert engine.events.count("pop") == len(engine.labels())


def test_a_vllm_that_does_not_count_outputs_still_tells_drafts_from_prefill(engine):
    scheduled = batch(cached={"drafting": (4, 0), "chunk": (100, 0), "plain": (1, 0)}, drafts={"drafting": [1, 2, 3]})
    del scheduled.scheduled_cached_reqs.num_output_tokens
    engine.worker().execute_model(scheduled)
    assert engine.labels("step") == [
        "step n=1 context_requests=1 context_tokens=100 generation_requests=2 generation_tokens=5"
    ]


def test_output_counts_what_every_client_gets(engine):
    accepted = {0: Data(outputs=[Data(new_token_ids=[1, 2, 3])]), 1: Data(outputs=[Data(new_token_ids=[4])])}
    engine.scheduler.update_from_output = lambda *_: accepted
    engine.plugin.register()
    scheduler = engine.scheduler(config())
    for scheduled in (batch(), batch(new={"a": 9})):
        assert scheduler.update_from_output(scheduled, None) is accepted
    assert engine.labels() == ["output n=1 tokens=4"]


@pytest.mark.parametrize(
    ("parallel", "label"),
    [
        ({"pipeline_parallel_size": 2}, "rank=1 world=4 tp=2 pp=2 dp=1 ep=1"),
        (
            {"data_parallel_size": 4, "data_parallel_rank": 2, "enable_expert_parallel": True},
            "rank=5 world=8 tp=2 pp=1 dp=4 ep=8",
        ),
        ({"data_parallel_index": 1}, "rank=3 world=4 tp=2 pp=1 dp=2 ep=1"),
    ],
)
def test_ranks_are_numbered_across_engines(engine, parallel, label):
    settings = config(tp=2, **parallel)
    settings.model_config = Data(get_hidden_size=lambda: 4096, dtype=Data(itemsize=2))
    engine.worker(settings, rank=1)
    assert engine.labels("rank") == [f"rank {label} hidden_size=4096 dtype_bytes=2"]


def test_off_it_touches_nothing(engine, monkeypatch):
    monkeypatch.delenv("VPROF_PLUGIN")
    classes = (engine.wrapper, engine.scheduler, BaseProcess)
    before = [dict(vars(each)) for each in classes]
    standin.run_step(engine.worker(), batch(new={"a": 1}))
    assert [dict(vars(each)) for each in classes] == before
    assert not engine.events


@pytest.mark.parametrize("package", [None, Data(get_domain=type("DummyDomain", (), {}))])
def test_torch_stands_in_for_an_nvtx_package_that_is_missing_or_deaf(engine, monkeypatch, package):
    monkeypatch.setitem(sys.modules, "nvtx", package)
    nvtx = Data(range_push=engine.nvtx.push_range, range_pop=engine.nvtx.pop_range)
    monkeypatch.setitem(sys.modules, "torch.cuda.nvtx", nvtx)
    engine.worker()
    assert engine.labels("phase") == ["phase name=init_device"]


@pytest.mark.parametrize("fault", ["no scheduler", "push", "pop", "config", "batch"])
def test_a_fault_inside_warns_once_and_never_reaches_vllm(engine, monkeypatch, capsys, fault):
    settings, scheduled = config(), batch(new={"a": 1})
    if fault == "no scheduler":
        monkeypatch.setitem(sys.modules, "vllm.v1.core.sched.scheduler", None)
    elif fault == "config":
        del settings.parallel_config
    elif fault == "batch":
        del scheduled.scheduled_new_reqs
    else:
        setattr(engine.nvtx, f"{fault}_range", lambda *_: 1 / 0)
    worker = engine.worker(settings)
    assert [standin.run_step(worker, scheduled).result() for _ in range(3)] == [0, 0, 0]
    assert capsys.readouterr().err.count("steps aside") == 1
    assert not engine.labels("step")


def test_vllms_own_exception_passes_through_and_ends_the_range(engine, monkeypatch):
    monkeypatch.setattr(standin.Worker, "execute_model", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.worker().execute_model(batch(new={"a": 1}))
    assert engine.events[-2].startswith("vprof/1 step n=1")
    assert engine.events[-1] == "pop"
