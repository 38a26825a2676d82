"""`vprof doctor`."""

import os
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from vprof.cli.shared import Json, Shared, with_shared_options
from vprof.errors import VprofError
from vprof.phrases import byte_size

if TYPE_CHECKING:
    from vprof.nsys.machine import Check
    from vprof.topics.doctor.analysis import Examination


@with_shared_options
def doctor(
    shared: Shared,
    inputs: Annotated[
        list[str] | None, Argument(metavar="[INPUT...]", help="With none, this machine is checked.")
    ] = None,
    json: Json = False,
) -> None:
    """Check this machine, or say what a capture can and cannot answer."""
    from vprof.nsys.machine import check_machine
    from vprof.render.data import json_text
    from vprof.render.terminal import show
    from vprof.topics.doctor.view import examination_view, machine_view

    checks = [] if inputs else [*check_machine(shared.nsys), _check_cache()]
    examinations = _examine(shared, inputs) if inputs else []
    if json:
        print(json_text({"machine": checks, "inputs": examinations}))
    else:
        show([*machine_view(checks), *(block for item in examinations for block in examination_view(item))])


def _examine(shared: Shared, inputs: list[str]) -> list["Examination"]:
    """As one run if they are one, since ranks complete each other; else one by one, so that each gets its answer."""
    from vprof.topics.doctor.analysis import examine, unreadable

    try:
        return [examine(shared.load(*inputs))]
    except VprofError as error:
        if len(inputs) > 1:
            return [examination for path in inputs for examination in _examine(shared, [path])]
        # A broken file is what a doctor is for; a wrong name or flag is still a mistake of usage.
        if not os.path.exists(inputs[0]) or inputs[0] not in str(error):  # noqa: PTH110 - Path.exists can raise
            raise
        return [unreadable(inputs[0], str(error))]


def _check_cache() -> "Check":
    from vprof.nsys.machine import Check
    from vprof.readers.cache import Cache

    cache = Cache()
    try:
        cache.value("doctor", lambda: True)
        return Check(
            "cache",
            True,
            f"{cache.folder}, {byte_size(sum(cache.sizes().values()))} of at most {byte_size(cache.limit_bytes)}",
        )
    except VprofError as error:
        return Check("cache", False, str(error))
