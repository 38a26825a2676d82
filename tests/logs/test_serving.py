import json

import pytest

from tests.logs.support import API, logs_of, say, server, serving_in, settings_in, stats
from vprof.deployment import Deployment
from vprof.render.terminal import as_text
from vprof.topics.diff.serving import diff_serving
from vprof.topics.diff.view import serving_diff_view
from vprof.topics.serving.view import serving_view


def steady(at, tokens, requests):
    return [stats(at + 10 * window, tokens, requests) for window in range(3)]


def rates(lines):
    return serving_in(logs_of(lines)).by_batch.to_numpy().tolist()


def test_only_steady_decoding_counts():
    lines = [
        stats(0, 3.0, 2),  # arrived during the window
        stats(10, 50.0, 2),
        stats(20, 9.0, 2, prompt=900.0),
        stats(30, 0.0, 2),  # a long prefill
        stats(40, 52.0, 2),
        stats(50, 20.0, 1),  # one left during the window
        stats(300, 2.0, 1),  # after idling
        stats(310, 0.0, 0),
    ]
    assert rates(lines) == [[2, 51, 25.5, 2]]


def test_engines_are_followed_apart():
    lines = [stats(10 * window, 10.0 + engine, 1 + engine, engine=engine) for window in range(2) for engine in (0, 1)]
    assert rates(lines) == [[1, 10, 10, 1], [2, 11, 5.5, 1]]


def test_restarts_are_not_pooled():
    assert rates([*server(), *steady(40, 10.0, 1), *server(at=100), *steady(140, 20.0, 1)]) == [[1, 20, 20, 2]]


def test_an_idle_server_has_no_serving():
    assert serving_in(logs_of([*server(), stats(40, 0.0, 0)])) is None


def test_acceptance_is_weighed_by_drafts():
    line = "SpecDecoding metrics: Mean acceptance length: {}, Accepted: 1 tokens, Drafted: {} tokens"
    logs = logs_of([say(0, line.format(3.0, 300), API), say(10, line.format(1.0, 100), API)])
    serving = serving_in(logs)
    assert serving.acceptance_length == settings_in(logs).acceptance_length == 2.5
    assert "2.50 tokens a step" in as_text(serving_view(serving))
    json.dumps(serving.to_dict(), allow_nan=False)


def test_diff_compares_like_batches():
    runs = (steady(0, 10.0, 1), [*steady(0, 12.0, 1), *steady(30, 40.0, 4)], steady(0, 40.0, 4))
    before, after, unlike = (serving_in(logs_of(lines)) for lines in runs)
    assert "+20.0% tokens/s" in as_text(serving_diff_view(diff_serving(before, after)))
    assert diff_serving(before, unlike).change_percent is None


def test_nothing_is_known_of_nothing():
    assert settings_in([]) == settings_in([], "python train.py -tp 2") == Deployment()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("vllm serve a/b -tp 2 --enforce-eager", {"model": "a/b", "tp": 2, "pp": 1, "ep": 1, "eager": True}),
        ("/bin/vllm serve m --tensor_parallel_size=2 -dp 2 -ep", {"tp": 2, "ep": 4, "eager": False}),
        ("bash -c 'vllm serve m --speculative-config.method mtp'", {"tp": 1, "speculative": True}),
        ("python -m vllm.entrypoints.openai.api_server --model m --no-enforce-eager", {"model": "m", "eager": False}),
        ("vllm serve m --config more.yaml", {"tp": None, "eager": None}),
        ("python my_vllm.py --model m", {"tp": None, "eager": None}),
        ("vllm serve 'm -tp two", {"tp": None}),
    ],
)
def test_settings_from_a_command(command, expected):
    assert expected.items() <= vars(settings_in([], command)).items()


def test_the_log_outranks_the_command_and_the_target_its_drafter():
    config = "speculative_config=SpeculativeConfig(model='draft'), dtype=torch.float16, tensor_parallel_size=4, "
    settings = settings_in(logs_of(server(config=config)), "vllm serve other -tp 2")
    assert (settings.model, settings.tp, settings.speculative) == ("ours/tiny", 4, True)
    assert (settings.weights_gib_per_rank, settings.capture_sizes[-1], settings.is_moe) == (10, 392, None)
