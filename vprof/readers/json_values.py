"""The values in a JSON file, whether it holds one, one a line, or several printed one after another."""

import json
import re
from collections.abc import Callable
from typing import Any

from vprof.readers.source import Source

_NEXT_VALUE = re.compile(r"\S")


def json_values(source: Source, text: str, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> list[Any]:
    decoder = json.JSONDecoder(object_hook=object_hook, strict=False)
    values, position = [], 0
    try:
        while start := _NEXT_VALUE.search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            values.append(value)
    except ValueError as error:
        raise source.error(f"the JSON is cut short or damaged ({error}). Save it again.") from None
    except RecursionError:
        raise source.error("the JSON is nested too deeply to be read.") from None
    return values
