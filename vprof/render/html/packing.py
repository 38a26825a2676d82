"""An explorer's data, small enough for a page.

Numbers are compressed, a scene at a time, so that a browser unpacks only the scene in view. Names and log lines stay
readable in the page's source, each once, and a span refers to them through its kind.
"""

import base64
import json
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vprof.phrases import printable, shortened
from vprof.render.colours import COLOURS, LABELS
from vprof.render.explorer import SPAN_NUMBERS, SPAN_TEXTS, Explorer, Lane, Scene, StepList

MOST_BYTES = 1_300_000  # of an explorer's scenes
_LONGEST_TEXT = 300
_BYTES_A_KIND = 30
_BYTES_AN_ESCAPE = 5  # a page writes < as \u003c


@dataclass
class _Words:
    """Each text, and each combination of texts that a span has, numbered in order of first use."""

    texts: dict[str, int] = field(default_factory=dict)
    kinds: dict[tuple[int, ...], int] = field(default_factory=dict)
    size: int = 0

    def copy(self) -> "_Words":
        return _Words(dict(self.texts), dict(self.kinds), self.size)

    def kind(self, texts: tuple[str, ...]) -> int:
        numbers = tuple(self._text(shortened(printable(text), _LONGEST_TEXT)) for text in texts)
        self.size += _BYTES_A_KIND * (numbers not in self.kinds)
        return self.kinds.setdefault(numbers, len(self.kinds))

    def _text(self, text: str) -> int:
        if text not in self.texts:
            self.size += len(json.dumps(text)) + _BYTES_AN_ESCAPE * sum(map(text.count, "<>&'"))
        return self.texts.setdefault(text, len(self.texts))


def packed(explorer: Explorer) -> dict[str, Any]:
    words, scenes, size = _Words(), [], 0
    for scene in explorer.scenes:
        more_words = words.copy()
        entry = _scene(scene, more_words)
        if size + len(entry["lanes"]) + more_words.size <= MOST_BYTES:
            words, size = more_words, size + len(entry["lanes"])
            scenes.append(entry)
    return {
        "unit": explorer.unit,
        "scenes": scenes,
        "texts": list(words.texts),
        "fields": list(SPAN_TEXTS),
        "kinds": list(words.kinds),
        "rows": {row: {"colour": colour, "label": LABELS[row]} for row, colour in COLOURS.items()},
        "list": explorer.step_list and _step_list(explorer.step_list),
    }


def _scene(scene: Scene, words: _Words) -> dict[str, Any]:
    return {
        "step": scene.step,
        "title": printable(scene.title),
        "note": printable(scene.note),
        "length": max(scene.end - scene.start, 1),
        "lanes": _compressed([_lane(lane, scene.start, words) for lane in scene.lanes]),
    }


def _lane(lane: Lane, origin: int, words: _Words) -> dict[str, Any]:
    """A span is placed from the end of the one before. That is mostly 0, which compresses to nothing."""
    spans = lane.spans

    def column(name: str, default: Any) -> Any:
        return spans[name].to_numpy() if name in spans else np.full(len(spans), default)

    numbers = {name: column(name, default).astype(np.int64) for name, default in SPAN_NUMBERS.items()}
    start, end = numbers.pop("start") - origin, numbers.pop("end") - origin
    texts = list(zip(*(column(name, default).tolist() for name, default in SPAN_TEXTS.items()), strict=True))
    kind_of = {own: words.kind(own) for own in dict.fromkeys(texts)}
    return {
        "name": shortened(printable(lane.name), _LONGEST_TEXT),
        "coarse": lane.coarse,
        "kind": [kind_of[own] for own in texts],
        "after": (start - np.append(0, end)[:-1]).tolist(),
        "length": (end - start).tolist(),
        **{name: values.tolist() for name, values in numbers.items()},
    }


def _step_list(step_list: StepList) -> dict[str, Any]:
    steps = step_list.steps.astype(object)
    return {
        "steps": _compressed(steps.where(steps.notna(), None).to_dict("list")),
        "total": step_list.total,
        "shortcuts": list(step_list.shortcuts.items()),
    }


def _compressed(value: object) -> str:
    return base64.b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode())).decode()
