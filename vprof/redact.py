"""Masks the secrets that logs and command lines carry: by the name before them, their place in a URL, or their form."""

import re
from functools import cache
from typing import Any

MASK = "***"

# A name that ends in one of these holds a secret. `max_tokens` and `tokenizer` do not end so.
_NAME = (
    r"(?:api[-_]?keys?|(?:access|secret|private|account|shared|subscription|master|signing|encryption|auth|license|app"
    r"|client|admin|session|storage)[-_]?key(?:[-_]?id)?|token|secret|credentials?|pass(?:word|wd|phrase)"
    r"|[-_'\"](?:pass|pwd|pw|pat|auth)|\bpwd(?==[^/])|accesssignature|cookie|connection[-_]?string|otlp_headers"
    # An environment variable may go on after the telling word, as HF_TOKEN_READ does.
    r"|(?-i:(?:TOKEN|SECRET|PASS(?:WORD)?|_KEY)(?:_[A-Z0-9]{1,20}){0,3}))"
)
_QUOTES = "'\"\u2018\u2019\u201c\u201d"
_QUOTE = rf"\\?[{_QUOTES}]"
_QUOTED = r"""\\?(?:'[^']{0,4096}'?|"[^"]{0,4096}"?|[\u2018\u2019\u201c\u201d][^\u2018\u2019\u201c\u201d]{0,4096}.?)"""

# Between a name and its value: "=", ": ", a URL's "%3D", or Kubernetes' "'value': ". "Per output token: 9" is none.
_EQUALS = rf"{_QUOTE}?\]?(?:=| {{1,8}}= {{0,8}})(?!=)"
_COLON = rf"{_QUOTE} ?: ?|(?<!\stoken)(?<!--api-key): ?(?!:)"
_GIVEN = rf"(?:{_EQUALS}|{_COLON}|%3D|{_QUOTE}?,? {_QUOTE}?value{_QUOTE}?: ?)"
# A value is a list, a quoted string or a bare word, and may stand in SecretStr(...), a tuple or bytes.
_BARE = rf"(?:[^\s,;&)}}{_QUOTES}]|[;&](?![\w-]{{1,40}}=|\s|$))+"
_VALUE = rf"(?:(?:\w{{1,20}})?\(|b(?={_QUOTE}))?(?:\[[^\]]{{0,4096}}\]?|{_QUOTED}|{_BARE})"
# No secrets: an unset value, a switch, a model's token such as <|im_end|>, and a count or id of tokens.
_IS_SET = rf"(?!(?:None|null|True|False|\d)(?![^\s,;)}}])|{_QUOTE}?<|\s)"
_NO_COUNT = r"(?!token\W{1,4}[\d.]{1,6}(?![^\s,;)}]))"

_WORD = rf"(?!--?[a-z])(?:{_QUOTED}|\S+)"  # of a command line, other than a flag
_PROSE = r"(?:flag|option|argument|is|or)\b"  # after a flag that a sentence speaks of
_PORT = rf"\d{{1,5}}[/?][^\s@]*@[^.\s/]*(?![^\s,{_QUOTES}])|\d{{1,5}}\?"  # as in host:443/model@main
_SCHEME = r"(?:(?:basic|token|digest|apikey) )?(?!bearer )"
# Each provider's tokens begin in a fixed way.
_FORMS = (
    r"hf_[a-z0-9]{20,}|api_org_[a-z0-9]{20,}|(?:sk|nvapi)-[\w-]{16,}|(?:xai|pplx)-[a-z0-9]{30,}"
    r"|(?:[sr]k_(?:live|test)|gsk|r8|npm)_[a-z0-9]{16,}|gh[pousr]_[a-z0-9]{20,}|github_pat_\w{20,}"
    r"|gl(?:pat|dt|rt|ptt|cbt)-[\w.-]{16,}|xox[a-z]-[\w-]{10,}|pypi-[\w-]{30,}|dckr_pat_[\w-]{16,}|wandb_v1_\w{20,}"
    r"|ya29\.[\w.-]{20,}|(?-i:(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{30,}|eyJ[\w-]{8,2000}\.[\w-]{8,}\.[\w-]*)"
)

# Whatever a pattern matches after its first group is masked.
_ON_A_COMMAND_LINE = (
    rf"(--api[-_]key(?:=|\s+))(?!{_PROSE}){_WORD}(?:\s+{_WORD})*",  # it takes any number of values
    rf"((?:--|x-)[\w.-]{{0,40}}{_NAME}{_QUOTE}, ?)b?{_QUOTED}(?:, ?(?!{_QUOTE}-){_QUOTED})*",  # as a list of words
    rf"(--[\w.-]{{0,40}}{_NAME}\s+)(?!{_PROSE}){_WORD}",
    r"(\s(?:-u|--user) [^\s:]{1,256}:)(?!\d+\b|\$)\S+",  # curl's, but not Docker's user and group
    r"((?:login|sshpass) (?:\S{1,100} ){0,4}-p )\S+",
)
_IN_A_URL = (
    # A password may hold a slash or an @.
    rf"(://[^\s/:@{_QUOTES}]{{0,256}}:)(?!{_PORT})[^\s@{_QUOTES}]{{1,1024}}(?:@[^\s/@]{{0,256}}(?=@))*(?=@)",
    rf"(://)[^\s/:@{_QUOTES}]{{16,1024}}(?::(?:\*\*\*)?)?(?=@)",  # a token in the user's place
    rf"([?&](?:sig|key|code|auth|policy|[\w-]{{0,40}}signature|awsaccesskeyid)=)[^\s&{_QUOTES}]+",
    r"(hooks\.slack\.com/services/|/api/webhooks/)\S+",
)
_BY_NAME = (
    rf"(\bbearer |{_QUOTE}basic (?=[\w+/=]{{12}})|authorization{_QUOTE}?[:=] ?{_QUOTE}?{_SCHEME})[\w.~+/=-]+",
    rf"{_NO_COUNT}({_NAME}{_GIVEN}){_IS_SET}{_VALUE}",
    # In a sentence, "token" is more often the model's, so only a long word counts: after a colon, or with a digit.
    rf"((?:\btoken|(?:api|access|secret).key|password|credentials)(?: (?:is|was|provided))?:?\s{_QUOTE}?)"
    r"(?=[\w.~+/=-]{0,200}\d|(?<=: )|(?<=: .))[\w.~+/=-]{12,}",
)
_BY_FORM = (r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)(?:[\w+/=\s]|\\n)*", rf"()\b(?:{_FORMS})")


@cache
def _patterns() -> list[re.Pattern[str]]:
    return [re.compile(pattern, re.IGNORECASE) for pattern in (*_ON_A_COMMAND_LINE, *_IN_A_URL, *_BY_NAME, *_BY_FORM)]


def redact(text: str) -> str:
    for pattern in _patterns():
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def without_secrets(value: Any, name: str = "") -> Any:
    """A JSON value, with each text masked that is a secret by its key or holds one.

    transformers, for one, saves the arguments that a model was loaded with, a `token` among them.
    """
    if isinstance(value, dict):
        return {key: without_secrets(inner, str(key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [without_secrets(inner, name) for inner in value]
    if not isinstance(value, str):
        return value
    return MASK if _names_a_secret(name) and MASK in redact(f"{name}={value}") else redact(value)


@cache
def _names_a_secret(name: str) -> bool:
    return MASK in redact(f"{name}=secret")
