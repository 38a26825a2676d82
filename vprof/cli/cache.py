"""`vprof cache`."""

from typing import Annotated

from typer import Option

from vprof.cli.shared import Json
from vprof.errors import VprofError
from vprof.phrases import byte_size, counted


def cache(
    clear: Annotated[bool, Option("--clear", help="Empty it. It rebuilds itself.")] = False, json: Json = False
) -> None:
    """Where the cache is, and how large."""
    from vprof.readers.cache import Cache
    from vprof.render.data import json_text

    store = Cache()
    try:
        freed = store.trim(0) if clear else 0
        sizes = store.sizes()
    except OSError as error:
        raise VprofError(f"cannot use the cache in {store.folder}: {error.strerror}.") from None
    size, limit = sum(sizes.values()), int(store.limit_bytes)
    if json:
        print(
            json_text(
                {
                    "folder": str(store.folder),
                    "entries": len(sizes),
                    "bytes": size,
                    "limit_bytes": limit,
                    "freed_bytes": freed,
                }
            )
        )
        return
    cleared = f"Freed {byte_size(freed)}. " if clear else ""
    print(
        f"{cleared}{store.folder}: {counted(len(sizes), 'entry', 'entries')}, {byte_size(size)} of at most"
        f" {byte_size(limit)}."
    )
