"""What to record, as the user gave it."""

import math
import re
from dataclasses import dataclass, fields

from vprof.errors import VprofError
from vprof.phrases import counted, listed

DEFAULT_SKIP = 20
DEFAULT_STEPS = 100
DEFAULT_PROMPT_TOKENS = 256
DEFAULT_REPLY_TOKENS = 128
MOST_AT_ONCE = 256  # beyond it, a client in Python would be what is measured
MOST_LOADS = 16
MOST_TOKENS = 2_000_000


@dataclass(frozen=True)
class Window:
    """Each field is the option of that name."""

    skip: int | None = None
    steps: int | None = None
    seconds: float | None = None
    startup: bool = False
    load: str | None = None
    prompt_tokens: int | None = None
    reply_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.steps is not None and self.seconds is not None:
            raise VprofError("Give --steps or --seconds, not both.")
        if self.startup and (self.skip is not None or self.steps is not None):
            raise VprofError("--startup ends before the first step, so it takes no --skip or --steps.")
        if self.skip is not None and self.skip < 0:
            raise VprofError("--skip cannot be negative.")
        for flag, value in (("--steps", self.steps), ("--seconds", self.seconds)):
            if value is not None and not 0 < value < math.inf:
                raise VprofError(f"{flag} must be a number above 0.")
        if self.load is not None:
            self._check_load()
        elif self.prompt_tokens is not None or self.reply_tokens is not None:
            raise VprofError(
                "--prompt-tokens and --reply-tokens are the lengths of vprof's own requests: add --load 1."
            )

    def _check_load(self) -> None:
        is_a_list = re.fullmatch(r" *[0-9]{1,6}( *, *[0-9]{1,6})* *", self.load or "")
        if not is_a_list or not 1 <= min(self.concurrencies) <= max(self.concurrencies) <= MOST_AT_ONCE:
            raise VprofError(f"--load takes numbers of requests at once, from 1 to {MOST_AT_ONCE}, as in --load 1,4.")
        if len(self.concurrencies) > MOST_LOADS:
            raise VprofError(f"--load takes at most {MOST_LOADS} numbers.")
        if self.startup:
            raise VprofError("--startup ends before any request. Add --keep to it, and give --load to --again.")
        if self.skip is not None or self.seconds is not None:
            raise VprofError("--load warms up and ends by itself, so it takes no --skip or --seconds.")
        if self.steps is not None and self.reply_tokens is not None:
            raise VprofError("With --load, --steps and --reply-tokens both set a reply's length. Give one.")
        prompt, reply = self.lengths
        if not 1 <= prompt <= MOST_TOKENS:
            raise VprofError(f"--prompt-tokens must be from 1 to {MOST_TOKENS:,}.")
        if not 2 <= reply <= MOST_TOKENS:
            flag = "--steps" if self.steps else "--reply-tokens"
            raise VprofError(f"{flag} must be from 2 to {MOST_TOKENS:,}: a rate needs two tokens of a reply.")

    @property
    def concurrencies(self) -> list[int]:
        return sorted({int(number) for number in self.load.split(",")}) if self.load else []

    @property
    def lengths(self) -> tuple[int, int]:
        """Of a prompt and of a reply. A reply takes a step for each token."""
        prompt = DEFAULT_PROMPT_TOKENS if self.prompt_tokens is None else self.prompt_tokens
        return prompt, (self.steps or DEFAULT_REPLY_TOKENS) if self.reply_tokens is None else self.reply_tokens

    @property
    def skipped(self) -> int:
        return 0 if self.startup else DEFAULT_SKIP if self.skip is None else self.skip

    @property
    def length(self) -> str:
        if self.load:
            return f"load of {listed(self.concurrencies)} at once"
        return f"{self.seconds:g} s of steps" if self.seconds else counted(self.steps or DEFAULT_STEPS, "step")

    def edges(self) -> dict[str, float | None]:
        """As the plug-in is told them. Under --load, one small request opens the window and the recorder closes it."""
        if self.load:
            return {"skip": 1, "steps": None, "seconds": None}
        if self.startup:
            return {"skip": 0, "steps": 0, "seconds": None}
        steps = None if self.seconds else self.steps or DEFAULT_STEPS
        return {"skip": self.skipped, "steps": steps, "seconds": self.seconds}

    def variables(self) -> dict[str, str]:
        """A command's first window, for its environment. That of --load is ordered later, when its time comes."""
        edges = {} if self.load else self.edges()
        return {f"VPROF_{name.upper()}": str(value) for name, value in edges.items() if value is not None}

    def options(self) -> list[str]:
        given = {item.name.replace("_", "-"): getattr(self, item.name) for item in fields(self)}
        numbers = [f"--{name}={value}" for name, value in given.items() if value is not None and name != "startup"]
        return numbers + ["--startup"] * self.startup
