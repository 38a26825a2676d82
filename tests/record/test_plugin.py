import importlib
import pickle
import sys
from multiprocessing.process import BaseProcess
from types import SimpleNamespace as Data

import pytest

from tests.record import standin
from tests.record.standin import batch, config
from vprof.catalog.markers import PLUGIN, context_length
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
        monkeypatch.syspath_prepend(PLUGIN_FOLDER)
        for name in [name for name in sys.modules if name.startswith("vprof_plugin")]:
            del sys.modules[name]
        self.plugin = importlib.import_module("vprof_plugin")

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
        "step n=2 context_requests=2 context_tokens=105 generation_requests=1 generation_tokens=4 generation_length=19",
    ]
    assert engine.events.count("pop") == len(engine.labels())


def test_a_vllm_that_does_not_count_outputs_still_tells_drafts_from_prefill(engine):
    scheduled = batch(cached={"drafting": (4, 0), "chunk": (100, 0), "plain": (1, 0)}, drafts={"drafting": [1, 2, 3]})
    for name in ("num_output_tokens", "num_computed_tokens", "resumed_req_ids"):
        delattr(scheduled.scheduled_cached_reqs, name)
    engine.worker().execute_model(scheduled)
    assert engine.labels("step") == [
        "step n=1 context_requests=1 context_tokens=100 generation_requests=2 generation_tokens=5"
    ]


def test_a_preempted_requests_recompute_is_prefill_to_its_last_chunk(engine):
    """It has output already, and so looks like a request that checks 63 draft tokens."""
    steps = [
        (batch(cached={"back": (64, 90), "other": (1, 5)}, resumed=["back"]), True),
        (batch(cached={"other": (1, 6)}), True),
        (batch(cached={"back": (33, 90), "other": (1, 7)}), False),
        (batch(cached={"back": (1, 91), "other": (1, 8)}), False),
    ]

    def schedule(self):
        scheduled, has_more = steps.pop(0)
        self.requests = {"back": Data(is_prefill_chunk=has_more), "other": Data(is_prefill_chunk=False)}
        return scheduled

    engine.scheduler.schedule = schedule
    worker = engine.worker()
    scheduler = engine.scheduler(config())
    while steps:
        worker.execute_model(pickle.loads(pickle.dumps(scheduler.schedule())))
    labels = [PLUGIN.read(PLUGIN.pattern.match(f"vprof/1 {label}")) for label in engine.labels("step")]
    assert [label.phase for label in labels] == ["mixed", "decode", "mixed", "decode"]
    assert not any(label.speculative for label in labels)
    assert [context_length(f"vprof/1 {label}") for label in engine.labels("step")] == [12, 13, 14, (98 + 15) / 2]


def test_dummy_passes_and_the_growth_of_the_cache_are_labelled(engine, monkeypatch):
    for method in ("execute_dummy_batch", "extend_kv_cache"):
        monkeypatch.setattr(standin.Worker, method, lambda *_: None, raising=False)
    worker = engine.worker()
    worker.extend_kv_cache(100)
    worker.execute_model(batch(new={"a": 1}))
    worker.execute_dummy_batch()
    assert engine.labels("phase")[-1] == "phase name=extend_kv_cache"
    assert engine.labels("dummy") == ["dummy after=1"]
    dummy = PLUGIN.read(PLUGIN.pattern.match("vprof/1 dummy after=1"))
    assert (dummy.requests, dummy.phase, dummy.number) == (0, None, None)


@pytest.mark.parametrize(
    ("extends", "share", "fills"), [(True, None, True), (True, 0.98, True), (True, 0.85, False), (False, None, False)]
)
def test_only_a_cache_that_grows_unchecked_fills_the_memory(engine, extends, share, fills):
    settings = config(fills_memory=extends)
    settings.cache_config.gpu_memory_utilization = share
    assert engine.plugin.description.fills_memory(settings) is fills


def test_a_part_that_vllm_has_moved_leaves_the_rest_of_the_description(engine):
    worker = engine.worker()
    del worker.vllm_config.model_config.hf_config
    described = engine.plugin.description.describe(worker)
    assert {"version", "settings", "weights", "device"} <= set(described)
    assert "config" not in described
    assert standin.SECRET not in str(described)


@pytest.mark.parametrize(
    "sizes",
    [
        {"output_size": 16, "input_size": 64, "output_size_per_partition": 8, "input_size_per_partition": 64},
        {"num_embeddings_per_partition": 8, "embedding_dim": 64},
        {"output_size": 8, "input_size": 64},
    ],
    ids=["split", "head", "router"],
)
def test_a_matrix_that_a_cpu_kernel_emptied_has_its_layers_shape(engine, sizes):
    worker = engine.worker()
    emptied = Data(shape=(0,), dtype="torch.bfloat16", numel=lambda: 0, element_size=lambda: 2)
    worker.get_model = lambda: Data(
        named_parameters=lambda: [("layer.weight", emptied)], get_submodule={"layer": Data(**sizes)}.get
    )
    (weight,) = engine.plugin.description.describe(worker)["weights"]
    assert (weight["shape"], weight["bytes"]) == ([8, 64], 1024)


def test_a_kept_server_labels_no_step_between_windows(engine, monkeypatch, tmp_path):
    monkeypatch.setenv("VPROF_SIGNALS", str(tmp_path))
    monkeypatch.setattr(BaseProcess, "terminate", BaseProcess.terminate)  # so that it is put back
    monkeypatch.setattr(engine.plugin.Signals, "poll", lambda *_: None)
    worker = engine.worker()
    scheduler = engine.scheduler(config())
    scheduler.requests = {each.id: each for each in [standin.request(3)]}
    scheduled = scheduler.schedule()
    standin.run_step(worker, scheduled)
    scheduler.update_from_output(scheduled, None)
    assert {label.split()[0] for label in engine.labels()} == {"rank", "phase"}
    inside = batch(cached={"a": (1, 1)})
    inside.vprof_window = ({"number": 2}, True)
    standin.run_step(worker, inside)
    assert engine.labels("sample") == ["sample n=2"]


def test_output_counts_what_every_client_gets(engine):
    accepted = {0: Data(outputs=[Data(new_token_ids=[1, 2, 3])]), 1: Data(outputs=[Data(new_token_ids=[4])])}
    engine.scheduler.update_from_output = lambda *_: accepted
    engine.plugin.register()
    scheduler = engine.scheduler(config(data_parallel_index=3))
    for scheduled in (batch(), batch(new={"a": 9})):
        assert scheduler.update_from_output(scheduled, None) is accepted
    assert engine.labels() == ["output n=1 tokens=4 engine=3"]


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


@pytest.mark.parametrize("package", [None, Data(get_domain=lambda _: type("DummyDomain", (), {})())])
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
