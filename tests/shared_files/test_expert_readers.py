import base64
import io
import json
import random

import numpy as np
import pytest

from vprof.errors import VprofError
from vprof.readers.expert_counts import looks_like_expert_counts, read_expert_counts
from vprof.readers.routes import looks_like_routes, read_routes

# Three tokens, a dense layer and an MoE layer, two choices.
ROUTES = np.array([[[0, 0], [0, 3]], [[0, 0], [3, 1]], [[0, 0], [3, 0]]], np.uint8)
ROUTED = {(1, 0): 2, (1, 1): 1, (1, 3): 3}
COUNTED = {(0, 0): 1200, (0, 1): 5, (1, 1): 7}


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def reply(routes):
    return {"choices": [{"text": "a", "routed_experts": base64.b64encode(npy(routes)).decode()}]}


def pairs(counts):
    return {(layer, expert): count for layer, expert, count in counts.counts.to_numpy().tolist() if count}


@pytest.mark.parametrize(
    "content",
    [
        npy(ROUTES),
        npy(np.asfortranarray(ROUTES.astype(">i4"))),
        npy(np.concatenate([ROUTES, np.zeros_like(ROUTES), np.full(ROUTES.shape, -1)])),
        json.dumps(reply(ROUTES), indent=2).encode(),
        json.dumps([reply(ROUTES[:1]), {"routed_experts": None}, reply(ROUTES[1:])]).encode(),
        f"{json.dumps(reply(ROUTES[:1]))}\r\n\r\n{json.dumps({'response': {'body': reply(ROUTES[1:])}})}".encode(),
        json.dumps({"routed_experts": ROUTES.tolist()}).encode(),
    ],
    ids=["npy", "fortran", "padded", "reply", "array", "lines", "lists"],
)
def test_every_form_of_routes_gives_the_same_counts(saved, content):
    assert looks_like_routes(content.decode(errors="replace"))
    counts = read_routes(saved(content))
    assert (pairs(counts), counts.top_k) == (ROUTED, 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (npy(np.array([{}, []], object)), "pickled"),
        (npy(ROUTES)[:-1], "cut short"),
        (npy(ROUTES).replace(b"(3, 2, 2), }" + b" " * 12, b"(3000000000000, 2, 2), }"), "cut short"),
        (npy(ROUTES)[:20], "no readable .npy header"),
        (npy(ROUTES[0]), "shape"),
        (npy(ROUTES.astype(int) * 1000), "over the limits"),
        (npy(np.full((4, 4, 3), 200, np.uint8)), "not routes"),
        (npy(ROUTES[:0]), "holds no routes"),
        (json.dumps(reply(ROUTES))[:-5], "cut short"),
        (json.dumps([reply(ROUTES), reply(ROUTES[:, 1:])]), "differ in layers"),
        ('{"routed_experts": "AAAAAAEAAAACAAAA"}', "shape is unknown"),
        ('{"routed_experts": [[[1, 2], [3]]]}', "damaged"),
        ('{"routed_experts": ' + "[" * 200_000, "nested too deeply|cut short"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_bad_routes_name_the_cause(saved, content, cause):
    with pytest.raises(VprofError, match=f"input: .*({cause})"):
        read_routes(saved(content))


@pytest.mark.parametrize(
    "text",
    [
        "layer,expert,count\n0,0,1200\n0,1,5\n1,1,7\n",
        "\ufeffLoad by layer\r\n\r\nTokens;Expert_ID;LAYER\r\n1.200;0;0\r\n;;\r\n5;1;0\r\n7;1;1\r\n1.212;;Total\r\n",
        "step\tlayer\texpert\ttokens\n0\t0\t0\t1000\n1\t0\t0\t200\n1\t0\t1\t5\n1\t1\t1\t7\n",
        'layer,0,1,total\n0,"1,200",5,1205\n1,,7,7\n',
        "layer,expert_1,expert_2\nmodel.layers.0.mlp,1200.0,5.0\nmodel.layers.1.mlp,0.0,7.0\n",
        "expert,layer 0,layer 1\n0,1200,0\n1,5,7\n",
    ],
)
def test_every_form_of_counts_gives_the_same(saved, text):
    assert looks_like_expert_counts(text)
    assert pairs(read_expert_counts(saved(text))) == COUNTED


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("", "counts no tokens"),
        ("0,1,0.25", "line 2: the count"),
        ("0,1,-4", "line 2: the count"),
        ("0,-1,4", "line 2: the expert"),
        ("0,1,4\n#DIV/0!,2,4", "line 3: the layer"),
        ("0,1,4\n0,2", "line 3 has 2 cells"),
        ("0,1,1,200", "line 2 has 4 cells"),
        ("0,999999999,4", "over the limit"),
    ],
)
def test_bad_counts_name_the_cause(saved, rows, cause):
    with pytest.raises(VprofError, match=f"input: .*{cause}"):
        read_expert_counts(saved("layer,expert,count\n" + rows))


@pytest.mark.parametrize(
    "head",
    [
        '{"n_routed_experts": 64}',
        '{"choices": [{"routed_experts": null}]}',
        "layer,time_ms,count\n0,1,2",
        npy(np.zeros((2, 2, 2))).decode(errors="replace"),
    ],
)
def test_other_files_are_left_alone(head):
    assert not looks_like_routes(head)
    assert not looks_like_expert_counts(head)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("read", "content"),
    [(read_routes, npy(ROUTES)), (read_expert_counts, b"layer,0,1\n0,12,5\n1,,7\n")],
    ids=["npy", "csv"],
)
def test_a_damaged_file_is_read_or_refused_by_name(saved, read, content):
    chance = random.Random(1)
    for _ in range(200):
        damaged = bytearray(content)
        damaged[chance.randrange(len(damaged))] = chance.choice(b"\0\xff\n,.-'(\"9e")
        try:
            assert (read(saved(damaged)).counts >= 0).all(axis=None)
        except VprofError as error:
            assert str(error).startswith("input: ")
