"""--load: a warm-up, then each concurrency without the profiler, then each with it.

Requests go in waves that start together and are equally long. So nearly every step decodes that many requests, and
the same steps can be compared with nsys off and on.
"""

import contextlib
import http.client
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vprof.errors import VprofError
from vprof.phrases import counted
from vprof.record.client import Client, Reply
from vprof.record.prompts import prompt_of
from vprof.record.window import Window

WARM_UP_TOKENS = 16
UNPROFILED_WAVES = 2
LISTENS_WITHIN_S = 300  # of the engine being ready
_TRIES_TO_OPEN = 20
_RETRY_S = 0.3


class Load:
    """It runs on a thread, while the recorder goes on answering the plug-in."""

    def __init__(self, window: Window, client: Client, say: Callable[[str], None]) -> None:
        self.window, self.client, self.say = window, client, say
        self.results: dict[str, list[dict[str, Any]]] = {"unprofiled": [], "recorded": []}
        self.error: str | None = None
        self._model = ""
        self._chance = random.Random(0)
        self._thread = threading.Thread()

    def start(self, order_the_window: Callable[[], None], is_open: Callable[[], bool]) -> None:
        self._in_the_background(lambda: self._run(order_the_window, is_open))

    def nudge(self) -> None:
        """Other nodes hear that the window is over only with a step."""
        self._in_the_background(self._one_step)

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def _in_the_background(self, task: Callable[[], None]) -> None:
        def run() -> None:
            try:
                task()
            except VprofError as error:
                self.error = None if self.client.is_cancelled else str(error)

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def _run(self, order_the_window: Callable[[], None], is_open: Callable[[], bool]) -> None:
        self._find_the_model()
        _, reply_tokens = self.window.lengths
        self.say("Warming up.")
        for concurrency in self.window.concurrencies:
            self._waves(1, concurrency, min(WARM_UP_TOKENS, reply_tokens))
        self._measure("unprofiled", UNPROFILED_WAVES, "without the profiler")
        order_the_window()
        self._open_the_window(is_open)
        self._measure("recorded", 1, "recorded")

    def _find_the_model(self) -> None:
        give_up, model = time.monotonic() + LISTENS_WITHIN_S, None
        while model is None:
            if time.monotonic() > give_up or self.client.is_cancelled:
                raise VprofError(f"--load cannot reach the server at {self.client.address}.")
            with contextlib.suppress(OSError, http.client.HTTPException):
                model = self.client.model()
            time.sleep(0 if model else _RETRY_S)
        self._model, longest = model["id"], model["max_model_len"]
        prompt, reply = self.window.lengths
        if longest and prompt + reply > longest:
            raise VprofError(
                f"A prompt of {prompt:,} tokens and a reply of {reply:,} exceed the server's --max-model-len of "
                f"{longest:,}. Lower --prompt-tokens or --reply-tokens."
            )

    def _open_the_window(self, is_open: Callable[[], bool]) -> None:
        """The engine holds this request's token until nsys has started, so no measured request waits for that."""
        for _ in range(_TRIES_TO_OPEN):
            self._one_step()
            if is_open():
                return
            time.sleep(_RETRY_S)
        raise VprofError("The server answers, but its steps do not reach vprof's plug-in.")

    def _one_step(self) -> None:
        if error := self.client.complete(self._model, "Hello", None, 1).error:
            raise VprofError(f"A request of --load failed. {error}")

    def _measure(self, kind: str, waves: int, words: str) -> None:
        for concurrency in self.window.concurrencies:
            self.say(f"Sending {counted(concurrency, 'request')} at a time, {words}.")
            began = time.perf_counter()
            replies = self._waves(waves, concurrency, self.window.lengths[1])
            self.results[kind].append(self._result(concurrency, replies, time.perf_counter() - began))

    def _waves(self, waves: int, concurrency: int, reply_tokens: int) -> list[Reply]:
        prompt_tokens, _ = self.window.lengths
        replies: list[Reply] = []
        with ThreadPoolExecutor(concurrency) as pool:
            for _ in range(waves):
                prompts = [prompt_of(prompt_tokens, self._chance) for _ in range(concurrency)]
                replies += pool.map(
                    lambda prompt: self.client.complete(self._model, prompt, prompt_tokens, reply_tokens), prompts
                )
        if self.client.is_cancelled or all(reply.error for reply in replies):
            raise VprofError(f"The requests of --load failed. {replies[0].error}")
        return replies

    def _result(self, concurrency: int, replies: list[Reply], seconds: float) -> dict[str, Any]:
        """In the keys of `vllm bench serve --save-detailed`."""
        failed, output_tokens = sum(bool(reply.error) for reply in replies), sum(r.output_tokens for r in replies)
        return {
            "model_id": self._model,
            "max_concurrency": concurrency,
            "duration": seconds,
            "completed": len(replies) - failed,
            "failed": failed,
            "total_input_tokens": sum(reply.prompt_tokens for reply in replies),
            "total_output_tokens": output_tokens,
            "output_throughput": output_tokens / seconds,
            "output_lens": [reply.output_tokens for reply in replies],
            "ttfts": [reply.first_s for reply in replies],
            "itls": [reply.gaps_s for reply in replies],
            "errors": [reply.error for reply in replies],
        }
