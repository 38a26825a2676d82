"""All of a run's log files, cut into starts once."""

import copy
from collections.abc import Sequence
from functools import cached_property

from vprof.log.ending import Ending, find_ending, is_a_start, is_waiting
from vprof.log.requests import failed_requests
from vprof.log.serving import Serving, analyse_serving
from vprof.log.starts import StartLog, find_starts, main_start
from vprof.tables.log import Log


class RunLog:
    def __init__(self, files: Sequence[Log], workers_got_ready: bool = False) -> None:
        """`workers_got_ready`: a capture shows that, of the last start. A worker node's log never says it."""
        self.files = files
        starts = find_starts(files)
        self._endings = {start: find_ending(start, workers_got_ready and start is starts[-1]) for start in starts}
        self.failed_requests = {start_log: failed_requests(start_log, end) for start_log, end in self._endings.items()}
        # The start whose settings and serving describe the run. With no log, it has no lines.
        self.main = main_start(list(self._endings)) or StartLog([])

    def with_main(self, start_log: StartLog) -> "RunLog":
        """The same files, where another start describes the run. It may be from elsewhere, or have no lines."""
        other = copy.copy(self)
        other.main = start_log
        vars(other).pop("serving", None)
        return other

    @cached_property
    def starts(self) -> list[tuple[StartLog, Ending]]:
        """In order of time. Stats lines alone are no start."""
        return [
            (start_log, ending)
            for start_log, ending in self._endings.items()
            if is_a_start(start_log)
            or ending.death
            or self.failed_requests[start_log]
            or (ending.outcome == "unfinished" and len(self._endings) == 1 and is_waiting(start_log))
        ]

    @property
    def main_failed(self) -> bool:
        return bool(self.main.parts) and (self._endings.get(self.main) or find_ending(self.main)).outcome == "failed"

    @cached_property
    def serving(self) -> Serving | None:
        return analyse_serving(self.main) if self.main.lines else None
