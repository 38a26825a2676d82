"""The step's formula and its calibration, on figures that can be worked out by hand."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.plan.support import DENSE, MOE
from vprof.catalog.step_costs import STEP_COSTS
from vprof.model.hardware import Hardware
from vprof.predict.calibration import Measurement, Predictor
from vprof.predict.memory import GIB, CacheRules, Room, check_memory
from vprof.predict.setup import Holding, Setup
from vprof.predict.step_time import experts_touched, step_budget
from vprof.tables.model import Model

ROUND = replace(
    STEP_COSTS,
    weight_read_share=0.5,
    cache_read_share=0.5,
    kernel_us=10,
    token_us=0,
    step_us=0,
    roce_us=50,
    roce_gb_s=1,
)
MODELS = {name: Model(name, json.dumps(fields)) for name, fields in (("dense", DENSE), ("moe", MOE))}


def setup(model="dense", tp=1, **fields):
    return Setup(Holding(MODELS.get(model, model), tp), Hardware("GB10", 200, None), **fields).placed(None, None)


def step_ms(of, costs=STEP_COSTS):
    return sum(step_budget(of, costs).values())


def test_a_dense_step_on_two_gpus():
    budget = step_budget(setup(tp=2, batch=4, context=1000), ROUND)
    layer_bytes = 2 * 4096 * (6144 + 4096 + 3 * 14_336)
    assert budget["gemm"] == pytest.approx(32 * layer_bytes / 2 / 100e6 + 32 * 4 * 0.01)
    assert budget["lm_head"] == pytest.approx(128_000 * 4096 * 2 / 2 / 100e6 + 0.01)
    assert budget["attention"] == pytest.approx(4 * 1000 * 131_072 / 2 / 100e6 + 32 * 3 * 0.01)
    # 65 all-reduces of four tokens, and one gather of their logits.
    assert budget["comm"] == pytest.approx(65 * (0.05 + 4 * 8192 / 1e6) + 0.05 + 4 * 128_000 / 1e6)
    assert [budget[part] for part in ("moe", "other", "drafting", "idle_host")] == [0] * 4


@pytest.mark.parametrize(("tokens", "evenness"), [(1, 1), (16, 1), (16, 0.3), (64, 5)])
def test_experts_touched_is_what_random_tokens_with_favourites_touch(tokens, evenness):
    chances = np.random.default_rng(0).beta(evenness, evenness * 15, 400_000)
    touched = np.mean(1 - (1 - chances) ** tokens)
    assert experts_touched(1 / 16, tokens, evenness) == pytest.approx(touched, rel=0.01)


def test_a_pipeline_never_speeds_up_one_request():
    assert 1 < step_ms(setup(pp=2)) / step_ms(setup()) < 1.05
    assert step_ms(setup(pp=2, batch=32, context=8000)) < step_ms(setup(batch=32, context=8000))


def test_a_recurrent_state_is_written_for_every_draft():
    heads = {"linear_num_value_heads": 32, "linear_num_key_heads": 16, "linear_key_head_dim": 128}
    model = Model("", json.dumps(DENSE | heads | {"linear_value_head_dim": 128, "layer_types": 32 * ["mamba"]}))
    plain, drafting = (step_budget(setup(model, draft_tokens=drafts), ROUND)["attention"] for drafts in (0, 3))
    assert drafting - plain == pytest.approx(3 * 32 * 32 * 128 * 128 * 2 / 100e6)


@pytest.mark.parametrize("times", [0.6, 1, 1.2, 3, 1000])
def test_the_setup_that_was_measured_is_predicted_as_measured(times):
    measured = setup("moe", tp=2)
    predicted = Predictor([Measurement(measured, times * step_ms(measured))]).predict(measured)
    assert predicted.step_ms == pytest.approx(times * step_ms(measured)) == sum(predicted.budget_ms.values())


def test_a_measurement_narrows_the_range_unless_it_is_far_from_the_formula():
    def width(*times):
        predicted = Predictor([Measurement(setup(), each * step_ms(setup())) for each in times]).predict(setup(tp=2))
        return predicted.high_ms / predicted.low_ms

    assert width(1.02) < width() < width(2.5)


@pytest.mark.parametrize("evenness", [0.3, 8])
def test_a_second_batch_size_fixes_how_many_experts_are_touched(evenness):
    truth = {
        batch: step_ms(setup("moe", batch=batch), replace(STEP_COSTS, routing_evenness=evenness))
        for batch in (1, 8, 32)
    }

    def error(*batches):
        predictor = Predictor([Measurement(setup("moe", batch=batch), truth[batch]) for batch in batches])
        return abs(predictor.predict(setup("moe", batch=32)).step_ms / truth[32] - 1)

    assert error(1, 8) < 0.08 < 0.1 < error(1)


def test_a_traces_parts_put_the_gap_where_it_is():
    two = setup(tp=2)
    parts = {part: ms for part, ms in step_budget(two, STEP_COSTS).items() if ms}
    parts["comm"] *= 5
    total = sum(parts.values())
    traced, untraced = (Predictor([Measurement(two, total, each)]).predict(setup()).step_ms for each in (parts, None))
    assert traced == pytest.approx(step_ms(setup()), rel=0.03)
    assert untraced > 1.1 * step_ms(setup())


def test_other_weights_do_not_seem_to_mend_a_slow_run():
    smaller = setup().holding_with(weights="fp8")
    slow_ms = 2 * step_ms(setup())
    predicted = Predictor([Measurement(setup(), slow_ms)]).predict(smaller)
    assert predicted.step_ms / slow_ms == pytest.approx(step_ms(smaller) / step_ms(setup()), rel=0.05)


@pytest.mark.parametrize(
    ("fields", "tp", "tokens"),
    [
        ({}, 1, 65_536),
        ({}, 2, 131_072),
        ({}, 16, 524_288),  # eight KV heads are split eight ways at most
        ({"sliding_window": 2048}, 1, 524_288),  # with the 2,048 tokens of a step, an eighth of the longest request
    ],
)
def test_the_tokens_that_8_gib_of_cache_hold(fields, tp, tokens):
    model = Model("", json.dumps(DENSE | fields))
    assert check_memory(setup(model, tp), 2 * GIB, Room(10 * GIB, 11 * GIB), CacheRules()).kv_cache_tokens == tokens


@pytest.mark.parametrize(("batch", "fits", "higher"), [(64, True, False), (72, True, True), (73, False, False)])
def test_a_batch_fits_if_its_cache_does(batch, fits, higher):
    check = check_memory(setup(batch=batch, context=1024), 2 * GIB, Room(10 * GIB, 11 * GIB), CacheRules())
    assert (check.fits, check.needs_more_room, check.most_requests) == (fits, higher, 72)
