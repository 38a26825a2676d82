"""Streaming requests to the server that vprof started, timed as `vllm bench serve` times them."""

import contextlib
import http.client
import itertools
import json
import os
import socket
import ssl
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from vprof.errors import VprofError
from vprof.phrases import shortened
from vprof.record.command import option_value
from vprof.redact import redact

_SILENCE_S = 600  # a first request may wait for kernels to compile
_LONGEST_ERROR = 2000
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass
class Reply:
    first_s: float = 0  # from the request to its first token
    gaps_s: list[float] = field(default_factory=list)  # between chunks, each of which is a step
    prompt_tokens: int = 0
    output_tokens: int = 0  # none if it failed
    error: str = ""


class Client:
    """It talks to that one address: no proxy is used, and no redirect is followed."""

    def __init__(self, address: str, command: Sequence[str]) -> None:
        self.address = address
        key = option_value(command, "--api-key", "VLLM_API_KEY") or os.environ.get("VLLM_API_KEY")
        self._key = key
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._sockets: set[socket.socket] = set()
        self.is_cancelled = False

    def cancel(self) -> None:
        """vLLM drops a request whose connection closes."""
        self.is_cancelled = True
        for connected in list(self._sockets):
            with contextlib.suppress(OSError):
                connected.shutdown(socket.SHUT_RDWR)

    def model(self) -> dict[str, Any]:
        """Its entry in /v1/models. Raises OSError while the server does not listen."""
        with self._request("GET", "/v1/models") as response:
            if response.status == http.HTTPStatus.UNAUTHORIZED:
                raise VprofError("The server wants an API key that --load does not have. Set VLLM_API_KEY to it.")
            text = response.read().decode(errors="replace")
        try:
            entry = json.loads(text)["data"][0]
            return {"id": entry["id"], "max_model_len": entry.get("max_model_len")}
        except (ValueError, LookupError, TypeError):
            raise VprofError(f"{self.address}/v1/models names no model: {self._quoted(text)}") from None

    def complete(self, model: str, prompt: str, prompt_tokens: int | None, reply_tokens: int) -> Reply:
        body = {
            "model": model,
            "prompt": prompt,
            "truncate_prompt_tokens": prompt_tokens,
            "cache_salt": uuid.uuid4().hex,  # so that no prompt is answered from the prefix cache
            "max_tokens": reply_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent = time.perf_counter()
        try:
            with self._request("POST", "/v1/completions", json.dumps(body)) as response:
                if response.status != http.HTTPStatus.OK:
                    said = response.read(_LONGEST_ERROR).decode(errors="replace")
                    return Reply(error=f"HTTP {response.status}: {self._quoted(said)}")
                # Parsed afterwards, so that other streams' times are taken without delay.
                lines = [(time.perf_counter() - sent, line) for line in response if line.startswith(b"data: {")]
            return self._reply([(at_s, json.loads(line.removeprefix(b"data: "))) for at_s, line in lines])
        except (OSError, http.client.HTTPException, ValueError) as error:
            return Reply(error=self._quoted(f"{type(error).__name__}: {error}"))

    def _reply(self, chunks: list[tuple[float, dict[str, Any]]]) -> Reply:
        if errors := [chunk["error"] for _, chunk in chunks if chunk.get("error")]:
            return Reply(error=self._quoted(json.dumps(errors[0])))
        times = [at_s for at_s, chunk in chunks if chunk.get("choices")]
        # Under speculation a chunk holds several tokens, so only the server's own count will do.
        usage = chunks[-1][1].get("usage") if chunks else None
        if not times or not usage:
            return Reply(error="The reply ended before its last token.")
        gaps = [round(later - earlier, 6) for earlier, later in itertools.pairwise(times)]
        return Reply(round(times[0], 6), gaps, usage["prompt_tokens"], usage["completion_tokens"])

    def _quoted(self, text: str) -> str:
        text = text.replace(self._key, "***") if self._key else text
        return shortened(redact(" ".join(text[:_LONGEST_ERROR].split())), 300)

    @contextlib.contextmanager
    def _request(self, method: str, path: str, body: str | None = None) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(self._connect()) as connection:
            self._sockets.add(connected := connection.sock)
            try:
                if self.is_cancelled:
                    raise ConnectionAbortedError
                connection.request(method, path, body, self._headers)
                with connection.getresponse() as response:
                    yield response
            finally:
                self._sockets.discard(connected)

    def _connect(self) -> http.client.HTTPConnection:
        if self.address.startswith("unix:"):
            connection = http.client.HTTPConnection("localhost")
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(_SILENCE_S)
            connection.sock.connect(self.address.removeprefix("unix:"))
            return connection
        url = urlsplit(self.address)
        host = _ANY_ADDRESS.get(url.hostname or "0.0.0.0", url.hostname or "")
        if url.scheme == "https":
            # The server is vprof's own child, and its certificate is for the name that others know it by.
            context = ssl.create_default_context()
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection = http.client.HTTPSConnection(host, url.port, timeout=_SILENCE_S, context=context)
        else:
            connection = http.client.HTTPConnection(host, url.port, timeout=_SILENCE_S)
        connection.connect()
        return connection
