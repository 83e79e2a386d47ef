"""Mask a single word, URL or path. `text` finds these in longer text."""

from __future__ import annotations

import functools
import itertools
import re
from zlib import adler32, crc32

from unstall.common.masking import allow_list

MASK = "***"
MASK_PATTERN = re.compile(r"\*\*\*(?:[0-9a-f]{4}(?![0-9A-Za-z]))?")  # with or without a digest
PLACEHOLDER = "VALUE"  # as in unstall's own advice
SHORT_FLAG_NAMES = {"-p": "password", "-P": "password", "-k": "key"}
MAX_PORT_DIGITS = 5
CLOSING_PUNCTUATION = ".,;:)]}\"'\\"

# A URL ends at white space, at a quote, or at a comma that leads to the next `name=` of a list of settings.
URL = r"""[A-Za-z][A-Za-z0-9+.-]{0,30}:/(?:(?!,[\w.+-]{1,64}[=:])[^\s"'<>\\]|'(?=[\w@]))*"""
WORD = r"""[^\s"'`,;:=(){}\[\]<>|&\\]+"""

_MIN_TOKEN_CHARS = 16  # API tokens have at least this length
_GENERATED_TOKEN = re.compile(rf"[\w./+=%~-]{{{_MIN_TOKEN_CHARS},}}")
_URL = re.compile(URL)
_URL_PARTS = re.compile(
    r"(?P<scheme>[^:]+:/+)(?P<login>(?:[^/?#:]*:[^@]*|[^/?#]*)@(?:[^/?#]*@)?)?"
    r"(?P<host>\[[0-9A-Fa-f:]+\](?![^:/?#;])|[^:/?#;]*)(?P<port>:[^/?#;]*)?(?P<path>[^?#;]*)(?P<query>.*)"
)
_QUERY_IN_PATH = re.compile(r"(?s)\?[^?=/]*=.*")
_SIMPLE_WORD = re.compile(r"\w[\w-]*")
_NUMBER_WITH_UNIT = re.compile(r"[0-9.]{1,6}[A-Za-z]{1,3}")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z0-9]{1,7}$")
_DIGITS_TO_ZEROS = str.maketrans("123456789", "0" * 9)
# This matches `mysql -pWORD`, but neither a port nor the flag `-password`.
_JOINED_PASSWORD = re.compile(r"-[pP](?!(?:[0-9]{1,5}|ass|asswd|assword|assphrase|wd)$)..")


def hide(secret: str, name: str = "") -> str:
    """Return the mask for a secret. A long generated token gets a digest, which tells it from other tokens.

    Anyone can test guesses against a digest, so a password or a short value gets none, and it has only 16 bits.
    """
    if MASK_PATTERN.fullmatch(secret):
        return secret
    if not _GENERATED_TOKEN.fullmatch(secret) or allow_list.is_password(SHORT_FLAG_NAMES.get(name, name)):
        return MASK
    return f"{MASK}{crc32(secret.encode()) & 0xFFFF:04x}"


def is_ambiguous(masked: str) -> bool:
    """Return whether the text holds a mask without a digest, which many different values share."""
    return MASK in MASK_PATTERN.findall(masked)


def is_suspect_value(name: str, value: str) -> bool:
    """Return whether the name may announce a secret, and the value is more than numbers and paths."""
    if not allow_list.may_be_secret(name) or allow_list.is_constant(value) or value == PLACEHOLDER:
        return False
    return not all(
        allow_list.is_number(word) or _NUMBER_WITH_UNIT.fullmatch(word) or allow_list.is_path(word)
        for word in re.findall(WORD, value)
    )


def is_simple_word(word: str) -> bool:
    """Return whether the word has only letters, digits, underscores and inner hyphens."""
    return _SIMPLE_WORD.fullmatch(word) is not None


def looks_like_password(name: str, word: str) -> bool:
    """Return whether a word after this name looks like a password that a person made up."""
    return is_simple_word(word) and not allow_list.is_harmless_argument(name, word)


def mask_word(word: str, *, is_title: bool = False) -> str:
    """Return the word if it is harmless, or else its mask. A title may be longer and odder than other words."""
    if allow_list.is_number(word):
        return word
    if _JOINED_PASSWORD.match(word):
        return word[:2] + MASK
    if allow_list.is_path(word):
        return "/".join(map(_mask_segment, word.split("/")))
    # Any other word with slashes is kept whole or not at all, since base64 has slashes too.
    unmasked = MASK_PATTERN.sub("", word)
    if "/" in unmasked and not is_title and not all(map(allow_list.is_word, re.split(r"[/._-]", unmasked))):
        return hide(word)
    is_allowed = allow_list.is_title if is_title or word.startswith("--") or "/" in word else allow_list.is_word
    return word if all(map(is_allowed, unmasked.split("/"))) else hide(word)


def mask_setting_name(name: str) -> str:
    """Mask the name of a flag or a setting, which may be longer than other words."""
    return name if all(map(allow_list.is_title, name.split("/"))) else mask_word(name)


def _mask_segment(segment: str) -> str:
    """Mask one segment of a path or a host name."""
    return segment if allow_list.is_title(MASK_PATTERN.sub("", segment)) else hide(segment)


def mask_urls(text: str) -> str:
    """Mask only the URLs in a text whose other words are unstall's own or local paths."""

    def mask_match(match: re.Match[str]) -> str:
        url = match[0].rstrip(CLOSING_PUNCTUATION)
        return mask_url(url, keep_storage_path=True) + match[0][len(url) :]

    return _URL.sub(mask_match, text)


def mask_url(url: str, *, keep_storage_path: bool = False) -> str:
    """Mask all of a URL but its scheme, host and readable path. `keep_storage_path` keeps any path, as in `s3://`."""
    if (parts := _URL_PARTS.fullmatch(url)) is None:
        return url
    scheme, login, host, port, path, query = parts.groups("")
    if port and not (port[1:].isdecimal() and len(port[1:]) <= MAX_PORT_DIGITS):  # a login whose end was cut off
        return scheme + MASK
    is_web = scheme.lower().startswith(("http", "ws"))
    if is_web or not keep_storage_path:
        host = ".".join(map(_mask_segment, host.split(".")))
        pairs = itertools.pairwise(["", *path.split("/")])
        path = "/".join(_mask_url_segment(previous, segment, is_web=is_web) for previous, segment in pairs)
    masked_login = f"{MASK}@" if login else ""
    return f"{scheme}{masked_login}{host}{port}{path}{mask_query(query)}"


def _mask_url_segment(previous: str, segment: str, *, is_web: bool) -> str:
    """Mask one segment of a URL's path. The previous segment may announce a secret, as `/hooks/` does on the web."""
    is_announced = allow_list.is_secret(previous) or (
        is_web and (is_suspect_value(previous, segment) or previous in ("hook", "hooks"))
    )
    if segment and is_announced and not allow_list.is_path(segment):
        return hide(segment, previous)
    if not is_web:
        return _mask_segment(segment)
    if looks_like_password(previous, segment):
        return hide(segment, previous)
    is_allowed = allow_list.is_title if allow_list.is_path(segment) else allow_list.is_word
    return segment if is_allowed(MASK_PATTERN.sub("", segment)) or allow_list.is_number(segment) else hide(segment)


def mask_query(query: str) -> str:
    """Mask the values of a URL's query, except constants and small counts."""
    return re.sub(r"([^?#;&=]+)(?:=([^#;&]*))?", _mask_query_parameter, query)


def _mask_query_parameter(parameter: re.Match[str]) -> str:
    name, value = parameter.groups()
    if value is None:
        return hide(name)
    is_count = value.isdecimal() and len(value) <= MAX_PORT_DIGITS and not allow_list.is_secret(name)
    return f"{mask_setting_name(name)}={value if is_count or allow_list.is_constant(value) else hide(value, name)}"


def mask_file_name(path: str) -> str:
    """Mask a path that a program tried to open: cut it where it turns into a URL or a query, and hide tokens in it."""
    if re.search(r"://|https?:/", path):  # pathlib drops one of the slashes
        path = f"{path.partition(':')[0]}:{MASK}"
    return "/".join(map(_mask_file_segment, _QUERY_IN_PATH.sub(f"?{MASK}", path).split("/")))


def _mask_file_segment(segment: str) -> str:
    """Mask one segment of a local path. The digest is long, so that a million files named by hashes stay distinct."""
    if len(segment) < _MIN_TOKEN_CHARS or _is_readable_file_segment(segment.translate(_DIGITS_TO_ZEROS)):
        return segment
    data, suffix = segment.encode(errors="replace"), _FILE_SUFFIX.search(segment)
    return f"{MASK}{crc32(data):08x}{adler32(data) & 0xFFFF:04x}{suffix[0] if suffix else ''}"


@functools.lru_cache(maxsize=1024)
def _is_readable_file_segment(zeroed: str) -> bool:
    """Judge a segment whose digits were replaced by zeros, so that numbered files share one cache entry."""
    if _FILE_SUFFIX.search(zeroed):  # a file's number may have any length
        zeroed = re.sub(r"(?<![A-Za-z0])0+(?![A-Za-z0])", "0", zeroed)
    return allow_list.is_title(zeroed)
