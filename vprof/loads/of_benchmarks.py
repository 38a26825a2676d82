"""What follows from a benchmark's own figures."""

from dataclasses import replace

from vprof.loads import interference
from vprof.tables.load import Load

_NOT_STREAMED = "A benchmark timed no gaps between tokens, as when answers come whole, so it gives no rate per request."


def completed(bench: Load) -> Load:
    is_unstreamed = bench.kind == "serve" and bench.tokens_per_s and not bench.tokens_per_s_per_request
    return replace(bench, interference=interference.of_benchmark(bench), note=_NOT_STREAMED if is_unstreamed else None)
