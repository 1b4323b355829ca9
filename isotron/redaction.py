"""Recognizes secrets, remembers those that this process has seen, and takes them out of text."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "<hidden>"

_PASSWORD_NAME = re.compile(r"(passw(or)?d|passphrase|secret|_pwd)s?$")
_SECRET_NAME = re.compile(
    r"((api|access|private|secret|license)_?key|credential|authorization|webhook(_?url)?|(?<![a-z])(auth|cookie))s?$"
)
# A token of a vocabulary is short, or in brackets, or is one word, or is named after its place in a text.
_ACCESS_TOKEN = re.compile(r"[^<\[]{8,}")
_ACCESS_TOKEN_NAME = re.compile(r"^token$|(api|access|auth|bearer|bot|hf|hub|refresh|secret|session)_?token$")
# Under a name such as `openai_key`, a long run of letters and digits is a secret. A field's name has no such run.
_RANDOM_RUN = re.compile(r"(?<![^\W_])(?=[A-Za-z]*+\d)(?=\d*+[A-Za-z])[A-Za-z\d]{20}")
_WORD = re.compile(r"\W*[^\W\d_]{1,15}\W*")
_VOCABULARY_NAME = re.compile(
    r"(?<![a-z])([be]o[st]|pad|unk|sep|cls|mask|start|end|stop|think|answer|image|special)_(\w+_)?token$"
)
# With these schemes, a name that has no password after it is a repository's, an account's or a container's.
_NOT_AFTER_NAMING_SCHEME = "".join(f"(?<!{each})" for each in ("hf", "ssh", "sftp", "abfs", "abfss", "wasb", "wasbs"))
_URL_USER = re.compile(
    "(?:" + _NOT_AFTER_NAMING_SCHEME + r"://(?=[^/\s]*@)|://(?=[^/\s:]*:(?!\d+/)))([^/\s]{1,4096}|\S{1,4096})@"
)
_URL_PARAMETER = re.compile(r"""[?&;]([\w-]+)=([^&;#\s'"\\]+)""")
_WEBHOOK = re.compile(r"https?://\S{0,200}hook\S{0,200}/[\w-]{20}")  # Its path is its password.
_SHORTEST = 6
"""A shorter secret would also match parts of ordinary words and numbers."""
_SHORTEST_WORD = 12

_known: dict[str, bool] = {}
"""Every spelling of every known secret, mapped to whether it is certainly a secret."""


def is_secret(names: Sequence[str], value: Any) -> bool:
    """Tell whether the keys that lead to `value`, the name of its variable, or its form show it to be a secret."""
    names = [name.lower().replace("-", "_") for name in names]
    if not names or value == "" or isinstance(value, bool) or not isinstance(value, str | int):
        return False
    if isinstance(value, int):
        return bool(_PASSWORD_NAME.search(names[-1]))
    if _is_access_token(names[-1], value) or _WEBHOOK.match(value):
        return True
    if names[-1].endswith("key") and _RANDOM_RUN.search(value):
        return True
    return any(_PASSWORD_NAME.search(name) or _SECRET_NAME.search(name) for name in names)


def is_word(text: str) -> bool:
    """Tell whether `text` is one word, such as a user's name or `### Response:`, which no service issues as a key."""
    return _WORD.fullmatch(text) is not None


def url_credentials(text: str) -> list[tuple[int, int]]:
    """Find where the URLs in `text` have a user and password, or a parameter such as `token`."""
    spans = [match.span(1) for match in _URL_USER.finditer(text)]
    for url in re.finditer(r"[/?]\S*", text):  # An HTTP client's errors quote a path without its host.
        for match in _URL_PARAMETER.finditer(text, *url.span()):
            is_secret_name = is_secret([match[1]], "any text") or re.search(r"(?i)(key|sig|signature|pwd)$", match[1])
            if is_secret_name and not any(start <= match.start(2) < end for start, end in spans):
                spans.append(match.span(2))
    return sorted(spans)


def conceal(secret: str, is_certain: bool = True) -> None:
    """Keep `secret` out of all messages from now on. The path of an existing file is no secret."""
    if not os.path.exists(os.path.expanduser(secret)):  # noqa: PTH110, PTH111  pathlib raises on odd text.
        for spelling in _spellings(secret):
            _known[spelling] = is_certain or _known.get(spelling, False)


def conceal_credentials(text: str) -> None:
    """Conceal the credentials of the URLs in `text`, since a library may quote them apart from their URL."""
    for start, end in url_credentials(text):
        is_users_name = text[end : end + 1] == "@" and is_word(text[start:end]) and ":" not in text[start:end]
        if "${" not in text[start:end] and not is_users_name:  # The name is in the paths of that user's files too.
            conceal(text[start:end])
            conceal(text[start:end].partition(":")[2])


def conceal_arguments(arguments: Iterable[str]) -> None:
    """Conceal the values of secret-looking keys on a command line. No parser is used, since its errors quote them."""
    for argument in arguments:
        conceal_credentials(argument if " " not in argument else "")
        key, _, value = argument.partition("=")
        nested = re.findall(r"""[{,]\s*([\w-]+)\s*:\s*['"]?([^,{}'"]+)""", value)
        for name, text in [(key.rpartition(".")[2], value.strip("'\"")), *nested]:
            if is_secret([name], text) and not re.search(r"\$(\{|$)|^\{", text):  # An interpolation, or a group.
                conceal(text)


def conceal_environment() -> None:
    """Conceal the variables that libraries read by themselves, such as HF_TOKEN and WANDB_API_KEY."""
    for name, value in os.environ.items():
        if is_secret([name], value):
            conceal(value)
        elif "://" in value:
            conceal_credentials(value)


def known_secrets() -> dict[str, bool]:
    """Return the known secrets, so that another process can hide them with `conceal`."""
    return dict(_known)


def redacted(text: str, only_certain: bool = False) -> str:
    """Replace the concealed secrets in `text`, and the credentials of any URL."""
    for secret, is_certain in sorted(_known.copy().items(), key=lambda item: -len(item[0])):
        if secret in text and (is_certain or not only_certain):
            # Digits inside a longer number, such as a loss, are there by chance.
            pattern = rf"(?<!\d)(?<!\d\.){secret}(?!\.?\d)" if secret.isdecimal() else re.escape(secret)
            text = re.sub(pattern, HIDDEN, text)
    for start, end in reversed(url_credentials(text) if "@" in text or "=" in text else []):
        if "${" not in text[start:end]:
            text = text[:start] + HIDDEN + text[end:]
    return text


def masked(value: Any, *names: str) -> Any:
    """Copy `value`, which is stored under the keys `names`, with a placeholder for each secret."""
    if isinstance(value, dict):
        return {key: masked(item, *names, str(key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [masked(item, *names) for item in value]
    if is_secret(names, value):
        return HIDDEN
    return redacted(value, only_certain=True) if type(value) is str else value


def _is_access_token(name: str, value: str) -> bool:
    if not name.endswith("token") or _VOCABULARY_NAME.search(name) or not _ACCESS_TOKEN.fullmatch(value):
        return False
    return not is_word(value) or _ACCESS_TOKEN_NAME.search(name) is not None


def _spellings(secret: str) -> Iterator[str]:
    """Yield the forms in which messages quote a secret: as Python, JSON, YAML or a URL, or one word or line of it."""
    if len(secret) >= _SHORTEST:
        quoted = repr(secret)[1:-1], json.dumps(secret)[1:-1], secret.replace("'", "''")
        yield from (secret, *quoted, quote(secret, safe="", errors="replace"))
        yield from (each for each in (unquote(secret),) if len(each) >= _SHORTEST)
        yield from (word for word in secret.split() if len(word) >= _SHORTEST_WORD)
