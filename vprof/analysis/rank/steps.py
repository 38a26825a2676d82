"""A rank's steps: where each begins, what it holds, its phase and its tokens."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from vprof.analysis.rank.passes import find_passes
from vprof.analysis.rank.timeline import Timeline
from vprof.catalog.anchors import ANCHORS, Sign
from vprof.catalog.markers import MARKERS, PLUGIN, PLUGIN_PREFIX, Label, Marker
from vprof.intervals import Array
from vprof.tables.events import Events, OpKind

NO_STEP = -1
GRIDS = "kernel grids"
PADDED_GRIDS = "kernel grids, which are padded: there may be fewer"
MOST_DRAFT_TOKENS = 16  # for each request; a step with more holds prompt tokens
_LAYERS_IN_A_PASS = 2
_SHORTEST_PASS_NS = 200_000


@dataclass(frozen=True)
class RankSteps:
    table: (
        pd.DataFrame
    )  # start_ns, end_ns, phase, requests, tokens, tokens_source, speculative, number, kernels, blocks, graphs
    step_of: Array  # for each operation
    source: str
    engine: str | None


@dataclass(frozen=True)
class _Marked:
    marker: Marker
    start: Array
    end: Array
    labels: list[Label]


def find_steps(timeline: Timeline, step_range: str | None, host_only: bool) -> RankSteps:
    """`host_only`: the capture has no kernels at all, so the plug-in's ranges are the steps."""
    marked = _engine_markers(timeline.events)
    engine = marked.marker.engine if marked else None
    if host_only and marked and marked.marker is PLUGIN:
        return RankSteps(
            _host_steps(timeline.events, marked), np.full(len(timeline), NO_STEP, np.int32), PLUGIN.source, engine
        )
    begins, source = _beginnings(timeline, step_range, marked)
    step_of = (np.searchsorted(begins, timeline.launch, side="right") - 1).astype(np.int32)
    labels = [Label()] * len(begins)
    if marked:
        first_inside = np.searchsorted(marked.start, begins)
        has_marker = np.append(marked.start, np.inf)[first_inside] < np.append(begins[1:], np.inf)
        labels = [marked.labels[row] if found else Label() for row, found in zip(first_inside, has_marker, strict=True)]
    table = _extents(timeline, step_of, len(begins)).join(_sizes(timeline, step_of, labels, marked))
    if engine is None and any(kind.shows(Sign.OPENS) for kind in timeline.types):
        engine = "vLLM"
    return RankSteps(table, step_of, source if len(begins) else "", engine)


def _engine_markers(events: Events) -> _Marked | None:
    used = np.flatnonzero(np.bincount(events.ranges["name"].to_numpy())).tolist()
    any_marker = re.compile("|".join(marker.pattern.pattern for marker in MARKERS))
    candidates = [code for code in used if any_marker.match(events.names[code])]
    for marker in MARKERS:
        matches = {code: match for code in candidates if (match := marker.pattern.match(events.names[code]))}
        if matches:
            labels = {code: marker.read(match) for code, match in matches.items()}
            ranges = _outermost(events.ranges, list(matches))
            return _Marked(
                marker,
                ranges["start_ns"].to_numpy(),
                ranges["end_ns"].to_numpy(),
                [labels[code] for code in ranges["name"].tolist()],
            )
    return None


def _outermost(ranges: pd.DataFrame, names: list[int]) -> pd.DataFrame:
    ranges = ranges[ranges["name"].isin(names)]
    reach = np.maximum.accumulate(ranges["end_ns"].to_numpy())
    return ranges[np.append(True, ranges["end_ns"].to_numpy()[1:] > reach[:-1])[: len(ranges)]]


def _beginnings(timeline: Timeline, step_range: str | None, marked: _Marked | None) -> tuple[Array, str]:
    events = timeline.events
    if step_range is not None:
        pattern = re.compile(step_range)
        names = [code for code in pd.unique(events.ranges["name"]).tolist() if pattern.search(events.names[code])]
        begins = _outermost(events.ranges, names)["start_ns"].to_numpy()
        return begins[_holds(begins, timeline.launch[timeline.kind <= OpKind.GRAPH])], "--step-range"
    if marked:
        # An engine marks its empty steps too. One with a forward pass all the same is a data-parallel rank's dummy.
        empty = np.array([label.requests == 0 for label in marked.labels])
        launched = _holds(marked.start, timeline.launch[timeline.kind <= OpKind.GRAPH])
        has_work = np.where(empty, _holds(marked.start, timeline.launch[timeline.is_model]), launched)
        if has_work.any():
            return marked.start[has_work], marked.marker.source
    return find_passes(timeline)


def _holds(begins: Array, launches: Array) -> Array:
    return np.bincount(np.searchsorted(begins, launches, side="right"), minlength=len(begins) + 1)[1:] > 0


def _extents(timeline: Timeline, step_of: Array, count: int) -> pd.DataFrame:
    slot = step_of + 1  # slot 0 takes what is in no step
    latest = np.iinfo(np.int64).max
    first, in_turn = np.full(count + 1, latest), np.full(count + 1, latest)
    last_model, last = np.full(count + 1, -latest), np.full(count + 1, -latest)
    np.minimum.at(first, slot, timeline.start)
    np.maximum.at(last, slot, timeline.end)
    np.maximum.at(last_model, slot[timeline.is_model], timeline.start[timeline.is_model])
    # When the host runs ahead, a copy on a side stream can overtake the step before. It does not end that step.
    waited = timeline.start >= np.append(-latest, last_model[:-1])[slot]
    np.minimum.at(in_turn, slot[waited], timeline.start[waited])
    start = np.maximum.accumulate(np.where(in_turn < latest, in_turn, first)[1:])
    ops, kernel = timeline.events.ops, timeline.kind == OpKind.KERNEL
    blocks = ops["grid_x"].to_numpy() * (kernel & ~timeline.is_comm).astype(float)
    blocks *= ops["grid_y"].to_numpy()
    blocks *= ops["grid_z"].to_numpy()
    in_graph = np.flatnonzero(timeline.in_graph)
    graph_launches = in_graph[~pd.Index(timeline.launch[in_graph]).duplicated()]
    return pd.DataFrame(
        {
            "start_ns": start,
            "end_ns": np.append(start[1:], last.max())[:count],
            "kernels": np.bincount(slot[kernel], minlength=count + 1)[1:],
            "blocks": np.bincount(slot, blocks, count + 1)[1:],
            "graphs": np.bincount(slot[graph_launches], minlength=count + 1)[1:],
        }
    )


def _sizes(timeline: Timeline, step_of: Array, labels: list[Label], marked: _Marked | None) -> pd.DataFrame:
    """Phase, requests and tokens: from the marker, else from what ran."""
    table = _label_table(labels, marked.marker.source if marked else "")
    count = len(table)

    def per_step(mask: Array) -> Array:
        return np.bincount(step_of[mask] + 1, minlength=count + 1)[1:]

    def shown(sign: Sign) -> Array:
        return per_step(timeline.of_type(lambda kind: kind.shows(sign))) > 0

    grid_requests, grid_tokens = _from_grids(timeline, step_of, count)
    requests = table["requests"].fillna(grid_requests)
    attention = timeline.of_type(lambda kind: kind.detail.part == "core")
    untraced = (timeline.kind == OpKind.GRAPH) & (timeline.end - timeline.start >= _SHORTEST_PASS_NS)
    whole_graph = (per_step(timeline.in_graph & attention | untraced) > 0) & (
        per_step(attention & ~timeline.in_graph) < _LAYERS_IN_A_PASS
    )
    speculative = table["speculative"] | shown(Sign.VERIFIES)
    one_token_each = (grid_tokens >= requests) & (grid_tokens <= padded_tokens(requests)) | (grid_tokens == 1)
    has_prompt = shown(Sign.PREFILLS) | (
        grid_tokens > padded_tokens(requests * np.where(speculative, MOST_DRAFT_TOKENS, 1))
    )
    each = (grid_tokens / requests)[speculative & ~has_prompt].dropna()
    only_drafts = speculative & (grid_tokens <= padded_tokens(requests * (each.median() if len(each) else np.nan)))
    # The runner that has the once-a-step anchor also has a kernel of its own for prompt tokens.
    decodes = ~shown(Sign.PREFILLS) & (whole_graph | one_token_each | only_drafts | shown(Sign.OPENS_ONCE))
    inferred = np.where(decodes, "decode", np.where(has_prompt & (requests == 1), "prefill", "unknown"))
    phase = table["phase"].fillna(pd.Series(inferred)).astype(object)
    # A marker that counts only requests calls the later chunks of a long prompt cached.
    chunked = table["tokens"].isna() & (grid_tokens > padded_tokens(requests * MOST_DRAFT_TOKENS))
    phase = phase.mask((phase == "decode") & table["phase"].notna() & chunked, "mixed")

    decode = phase == "decode"
    speculative |= decode & table["tokens"].isna() & (grid_tokens > padded_tokens(requests))
    plain_decode = decode & ~speculative
    source = table["tokens_source"].where(table["tokens"].notna() | (decode & table["requests"].notna()))
    source = source.mask(source.isna() & decode & requests.notna(), GRIDS)
    source = source.mask(source.isna() & (grid_tokens <= 2), GRIDS).mask(
        source.isna() & (grid_tokens > 2), PADDED_GRIDS
    )
    requests = requests.fillna(grid_tokens.where(plain_decode))
    tokens = table["tokens"].fillna(requests.where(plain_decode)).fillna(grid_tokens)
    return table.assign(
        phase=phase, requests=requests, tokens=tokens, tokens_source=source, speculative=speculative & decode
    )


def _label_table(labels: list[Label], source: str) -> pd.DataFrame:
    table = pd.DataFrame(
        {name: np.array([getattr(label, name) for label in labels], float) for name in ("requests", "tokens", "number")}
    )
    return table.assign(
        phase=pd.Series([label.phase for label in labels], dtype=object),
        speculative=np.array([label.speculative for label in labels], bool),
        tokens_source=pd.Series([source] * len(labels), dtype=object),
    )


def _from_grids(timeline: Timeline, step_of: Array, count: int) -> tuple[pd.Series, pd.Series]:
    """Requests and tokens by each anchor's first launch in a step, which is the model's and not a drafter's."""
    requests, tokens = np.full(count, np.nan), np.full(count, np.nan)
    present = {kind.anchor for kind in timeline.types}
    for anchor in reversed(
        [anchor for anchor in ANCHORS if anchor in present and (anchor.requests_in or anchor.tokens_in)]
    ):
        axis, extra = anchor.requests_in or (anchor.tokens_in, 0)
        grid = timeline.events.ops[axis].to_numpy()
        rows = np.flatnonzero(np.array([kind.anchor is anchor for kind in timeline.types])[timeline.type_of])
        rows = rows[(step_of[rows] != NO_STEP) & (grid[rows] > extra)]
        steps, first = np.unique(step_of[rows], return_index=True)
        (requests if anchor.requests_in else tokens)[steps] = grid[rows[first]] - extra
    return pd.Series(requests), pd.Series(tokens)


def padded_tokens(tokens: pd.Series) -> Array:
    """The size of the graph that vLLM would replay for this many tokens."""
    multiple = np.select([tokens <= 2, tokens <= 4, tokens <= 256], [1, 4, 8], 16)
    return np.ceil(tokens.to_numpy() / multiple) * multiple


def _host_steps(events: Events, marked: _Marked) -> pd.DataFrame:
    sampling = [
        code
        for code in pd.unique(events.ranges["name"]).tolist()
        if events.names[code].startswith(f"{PLUGIN_PREFIX}sample ")
    ]
    end = np.append(events.ranges["end_ns"][events.ranges["name"].isin(sampling)].to_numpy(), marked.end).max()
    table = _label_table(marked.labels, PLUGIN.source)
    return table.assign(
        phase=table["phase"].fillna("unknown"),
        start_ns=marked.start,
        end_ns=np.append(marked.start[1:], end),
        kernels=0,
        blocks=0.0,
        graphs=0,
    )
