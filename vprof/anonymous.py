"""Takes out of a text what tells where a run was made, or by whom: addresses, machines' names and folders."""

import ipaddress
import re
from collections.abc import Iterable
from pathlib import Path

from vprof.redact import redact

_PUBLIC_SITES = ("huggingface.co", "hf.co", "vllm.ai", "nvidia.com", "github.com", "pytorch.org", "flashinfer.ai")
_NO_MACHINES = ("localhost", "HOST", "ADDRESS")
_DOMAINS = (
    "com|net|org|io|ai|co|dev|cloud|edu|gov|local|localdomain|lan|home|internal|corp|svc|arpa|cn|de|uk|jp|fr|ru|eu"
)

_EMAIL = re.compile(r"(?<![\w.+/-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+")
_URL = re.compile(r"(?<=://)(?:[^\s/@]*@)?(?P<host>[\w.-]+)")
# A version such as 0.20.1.dev is none.
_DOMAIN = re.compile(
    rf"(?<![\w.-])(?P<host>(?:[a-z0-9-]+\.)+(?<!\.\d\.)(?<!\.\d\d\.)(?:{_DOMAINS}))(?![\w-]|\.\w)", re.IGNORECASE
)
# A file's name with a line's number has a dot, and so is none of these.
_WITH_A_PORT = re.compile(r"(?<![\w./-])(?P<host>[A-Za-z][\w-]+)(?=:\d{4,5}\b)")
_NAMED_AS_A_HOST = re.compile(
    r"""((?:host(?:name)?|addr(?:ess)?)["']?(?:=|: (?=["']))["']?"""  # host='name'
    r"""|\(["'](?=[\w.-]+["'], \d{4,5}\)))(?P<host>[\w.-]+)""",  # ('name', 29500)
    re.IGNORECASE,
)
_IPV4 = re.compile(
    r"(?<![\d.])[1-9]\d{0,2}(?:\.\d{1,3}){3}(?!\.?\d)"  # one that begins with 0 is a version, or no machine's
    r"|(?<![\w.])[1-9]\d{1,2}(?:\.\d{1,3}){1,2}\.?(?=\.\.\.)"  # cut short in a quotation
    r"|\bip(?:-\d{1,3}){4}\b"  # as a cloud names a machine
)
_IPV6 = re.compile(r"(?<![\w:])[0-9a-f:]*:[0-9a-f:]*:[0-9a-f]+(?!\w)", re.IGNORECASE)
_MAC = re.compile(r"\b(?:[0-9a-f]{2}:){5}[0-9a-f]{2}\b", re.IGNORECASE)
_HOME = re.compile(r"""(?:(?:[A-Z]:)?[^\s'"(=:]*?)[/\\](?:home\d?|homes|[Uu]sers)[/\\]+[^\s/\\'",:;)]+""")
# Routes, the system's folders, and the folder inside a container in Docker's -v are the same for everybody.
_FOLDERS = re.compile(
    r"""(?<![\w./~*-])(?<!:(?=/root/\.))(?<!:(?=//))/(?!(?:v\d|dev|proc|sys|usr|lib|etc)/)(?:[^\s/'",:;()]+/)+(?=[^\s/])"""
)


class Anonymiser:
    """`hosts` are the names that the run's own machines are known by. Each is replaced by the same word throughout."""

    def __init__(self, hosts: Iterable[str]) -> None:
        names = {host for host in hosts if host and host not in _NO_MACHINES}
        self._words: dict[str, str] = {}
        longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
        self._hosts = re.compile(rf"(?<![A-Za-z0-9])(?:{longest_first})(?![A-Za-z0-9])")
        self._own_home = re.compile(rf"(?<![\w:/.]){re.escape(str(Path.home()))}(?![\w-])")

    def __call__(self, text: str) -> str:
        text = _EMAIL.sub("ADDRESS", _URL.sub(_unless_public, redact(text)))
        text = _HOME.sub("~", self._own_home.sub("~", text) if Path.home().name else text)
        text = _FOLDERS.sub(".../", text)
        text = _IPV6.sub(_if_an_address, _MAC.sub("ADDRESS", _IPV4.sub("ADDRESS", text)))
        for pattern in (_DOMAIN, _WITH_A_PORT):
            text = pattern.sub(_unless_public, text)
        text = self._hosts.sub(lambda match: self._words.setdefault(match[0], f"host-{len(self._words) + 1}"), text)
        return _NAMED_AS_A_HOST.sub(lambda match: match[1] + _unless_public(match), text)


def _unless_public(match: re.Match[str]) -> str:
    host = match["host"]
    is_public = host in _NO_MACHINES or any(f".{host}".endswith(f".{site}") for site in _PUBLIC_SITES)
    return host if is_public else "HOST"


def _if_an_address(match: re.Match[str]) -> str:
    """A time of day, or a name in C++, looks much like one."""
    try:
        ipaddress.IPv6Address(match[0])
    except ValueError:
        return match[0]
    return "ADDRESS"
