"""A vLLM server's /metrics page, in Prometheus's text format."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import pandas as pd

from vprof.errors import VprofError
from vprof.readers.source import Source
from vprof.redact import redact
from vprof.tables.metrics import SERIES, MetricsPage

_LIMIT_BYTES = 64 << 20  # an engine's page has 60 kB
_LARGEST = 1e18
# Ray puts its own name in front, and some collectors allow no colon.
_PREFIX = r"(?:ray_)?vllm[:_]"
_SAMPLE = re.compile(rf"({_PREFIX}\w+|process_start_time_seconds|http_requests_total)(?:\{{|[ \t]+[-+\dNI]|$)")
_OF_A_PAGE = re.compile(
    rf"^[ \t>]*(?:# TYPE )?{_PREFIX}(?:num_requests_|generation_tokens|prompt_tokens|\w+_seconds|spec_decode_)",
    re.MULTILINE,
)
_OLDER_NAMES = {
    "gpu_cache_usage_perc": "kv_cache_usage_perc",
    "gpu_prefix_cache_queries": "prefix_cache_queries",
    "gpu_prefix_cache_hits": "prefix_cache_hits",
    **{
        f"time_per_output_token_seconds_{part}": f"inter_token_latency_seconds_{part}"
        for part in ("bucket", "count", "sum")
    },
}
_DETAILS = ("le", "position", "finished_reason", "reason", "source", "status")
_GENERATES = re.compile(r"completions|responses|messages|generate")


def looks_like_metrics(head: str) -> bool:
    return len(_OF_A_PAGE.findall(head.replace("\r", "\n"))) > 1


def read_metrics(source: Source) -> list[MetricsPage]:
    """A script that saves the page again and again may put them all in one file."""
    if not (pages := metrics_pages(source.label, source.read_text(_LIMIT_BYTES, "a /metrics page"))):
        raise source.error("names vLLM's metrics, but gives no value for any. Save the /metrics page as it is.")
    return pages


def metrics_pages(label: str, text: str) -> list[MetricsPage]:
    pages = [_page(label, samples) for samples in _samples_by_page(label, text)]
    return [page for page in pages if page.series["name"].ne("http_requests").any()]


def _samples_by_page(label: str, text: str) -> Iterator[list[Any]]:
    """A page names each series once, so one that comes again begins the next page."""
    from prometheus_client.parser import text_string_to_metric_families  # only here, as few runs need it

    seen: dict[str, Any] = {}
    for number, line in enumerate(text.splitlines(), 1):
        line = line.strip(" \t>\xa0")
        if not (match := _SAMPLE.match(line)) or match[1].endswith("_created"):
            continue
        try:
            (family,) = text_string_to_metric_families(line)
            (sample,) = family.samples
        except (ValueError, IndexError, KeyError):
            raise VprofError(f"{label}: line {number:,} of the /metrics page is cut short or damaged.") from None
        if (key := f"{sample.name}{sample.labels}") in seen:
            yield list(seen.values())
            seen = {}
        seen[key] = sample
    yield list(seen.values())


def _page(label: str, samples: Iterable[Any]) -> MetricsPage:
    rows, started_s, kv_dtype = [], None, None
    for sample in samples:
        name, labels = re.sub(rf"^{_PREFIX}|_total$", "", sample.name), sample.labels
        if name == "process_start_time_seconds":
            started_s = float(sample.value) if math.isfinite(sample.value) else None
        elif name == "cache_config_info":
            kv_dtype = _name(labels.get("cache_dtype", "")) or None
        elif name != "http_requests" or _GENERATES.search(labels.get("handler", "")):
            detail = next((labels[key][:40] for key in _DETAILS if key in labels), "")
            rows.append(
                (name, _name(labels.get("model_name", "")), _name(labels.get("engine", "")), detail, sample.value)
            )
    series = pd.DataFrame(rows, columns=list(SERIES)).astype(SERIES)
    series = series[series["value"].between(0, _LARGEST)]
    # Versions that renamed a series gave it under both names for a while.
    present = set(series["name"])
    renamed = {old: new for old, new in _OLDER_NAMES.items() if new not in present}
    series = series.assign(name=series["name"].map(lambda name: renamed.get(name, name)))
    summed = series.groupby(["name", "model", "engine", "detail"], as_index=False, sort=False)["value"].sum()
    return MetricsPage(label, summed.astype(SERIES), started_s, kv_dtype)


@lru_cache(maxsize=256)
def _name(text: str) -> str:
    """Cached, as every line names the model."""
    return redact(text[:400])
