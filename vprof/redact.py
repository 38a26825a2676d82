"""Masks the secrets that logs and command lines carry."""

import re

MASK = "***"

# A name that ends in one of these holds a secret. `max_tokens` and `tokenizer` do not end so.
_NAME = r"(?:api[-_]?keys?|(?:access|secret|private)[-_]key|token|secret|password|passwd|credentials?)"
_QUOTES = "'\"\u2018\u2019\u201c\u201d"
_QUOTE = rf"\\?[{_QUOTES}]"
_QUOTED = rf"{_QUOTE}[^{_QUOTES}]{{0,4096}}[{_QUOTES}]?"
_UNSET = r"(?!(?:None|null|True|False)\b)"

_RULES = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        # vLLM's --api-key takes any number of values.
        (rf"(--api[-_]key)(?:(?:=|\s+)(?!--?[a-z])(?:{_QUOTED}|\S+))+", rf"\1 {MASK}"),
        (rf"(--[\w.-]{{0,40}}{_NAME}{_QUOTE}, ?)(?:{_QUOTED})(?:, ?(?!{_QUOTE}-){_QUOTED})*", rf"\1{MASK}"),
        (rf"(--[\w.-]{{0,40}}{_NAME}\s+)(?!--?[a-z])(?:{_QUOTED}|\S+)", rf"\1{MASK}"),
        (
            rf"({_NAME}(?:=|{_QUOTE}: ?|(?<!\stoken): ))"
            rf"{_UNSET}(?:\[[^\]]{{0,4096}}\]?|{_QUOTED}|[^\s,;&)}}{_QUOTES}]+)",
            rf"\1{MASK}",
        ),
        (rf"(\bbearer |authorization{_QUOTE}?: {_QUOTE}?basic |authorization: basic )[\w.~+/=-]+", rf"\1{MASK}"),
        (r"(://[^\s/:@]{0,256}:)[^\s/]{1,1024}@", rf"\1{MASK}@"),
        (r"([?&](?:sig|signature|key|x-amz-signature)=)[^\s&]+", rf"\1{MASK}"),
        (r"\b(?:hf_[a-z0-9]{20,}|(?:sk|nvapi)-[\w-]{16,}|gh[pousr]_[a-z0-9]{20,})", MASK),
    )
]


def redact(text: str) -> str:
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return text
