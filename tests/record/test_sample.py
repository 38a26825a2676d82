import json

import vprof


def test_the_sample_holds_the_tokens_that_its_client_received(samples, nsys):
    noted = json.loads((samples / "vllm-cpu-decode.json").read_text())
    summary = vprof.load(samples / "vllm-cpu-decode.nsys-rep").summary().to_dict()
    assert summary["output_tokens"] == noted["tokens_received"]
    assert len(summary["ranks"]) == 2
