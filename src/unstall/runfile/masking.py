"""Mask the user's text before it is stored or shown. Only what `allow_list` knows to be harmless is kept.

Masking what is already masked changes nothing, and takes time in proportion to the length of the text.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from zlib import adler32, crc32

from unstall.runfile import allow_list

MASK = "***"

_MASKED = re.compile(r"\*\*\*(?:[0-9a-f]{4}(?![0-9A-Za-z]))?")
_MACHINE_MADE = re.compile(r"[\w./+=%~-]{16,}")
_MIN_ECHO, _MIN_TOKEN, _MAX_NAME, _MAX_PORT_DIGITS = 3, 16, 64, 5
_WARY_WORDS = 4  # after the mention of a secret, as in "the password for admin is ..."
_SHELL_SCHEME = "pipe"  # WebDataset's, before a command
_PLACEHOLDER = "VALUE"  # as in unstall's own advice

_URL = r"""[A-Za-z][A-Za-z0-9+.-]{0,30}:/(?:(?!,[\w.+-]{1,64}[=:])[^\s"'<>\\]|'(?=[\w@]))*"""
_URLS = re.compile(_URL)
_WORD = r"""[^\s"'`,;:=(){}\[\]<>|&\\]+"""
# A query needs no scheme before it: HTTP clients quote `/a.tar?sig=...` alone.
_BARE_QUERY = re.compile(r"""[=&](?:(?!,[\w.+-]{1,64}[=:])[^\s"'<>\\])*""")
_PIECE = re.compile(rf"(?P<url>{_URL})|\\[nrt]|(?P<word>{_WORD})")
_AFTER_COLON = re.compile(r""":(?![/:])([^\s"'`,;(){}\[\]<>|\\]{1,256})""")
_URL_PARTS = re.compile(r"([^:]+:/+)((?:[^/?#:]*:[^@]*|[^/?#]*)@(?:[^/?#]*@)?)?([^/?#;]*)([^?#;]*)(.*)")
_HOST = re.compile(r"(\[[0-9A-Fa-f:]+\]|[^:]*)(:.*)?")
_QUERY = re.compile(r"(?s)\?[^?=/]*=.*")

_PART = re.compile(r"[\w-]+")
_KEY = re.compile(r"""(?s)(["'])((?:\\.|(?!\1)[^\\])*)(\1?)""")
# As in `db.password` and `api_key`, which may be followed by a value with no sign between. It is not a file's name.
_LONG_NAME = re.compile(r"(?!.*\.(?:py|sh|json|ya?ml|toml|txt)$)[A-Za-z][A-Za-z0-9-]*(?:[._/][A-Za-z0-9-]+)+")
_PROSE = re.compile(r" (?:[a-z]{1,4}|cannot|failed|missing|should|takes)\b(?![-@])| [^\w\"']")
_PLAIN = re.compile(r"\w[\w-]*")
_AMOUNT = re.compile(r"[0-9.]{1,6}[A-Za-z]{1,3}")
_SUFFIX = re.compile(r"\.[A-Za-z0-9]{1,7}$")
_ZEROS = str.maketrans("123456789", "0" * 9)
_FLAG = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z]")
_OPTION = re.compile(r"(?s)([-+~]{0,2}[A-Za-z_][\w./-]*)=(.*)")
_SHORT_FLAGS = {"-p": "password", "-P": "password", "-k": "key"}
# As in `mysql -pWORD`, but neither a port nor the flag `-password`.
_JOINED_PASSWORD = re.compile(r"-[pP](?!(?:[0-9]{1,5}|ass|asswd|assword|assphrase|wd)$)..")
_USER_FLAG = re.compile(r"^-[uU]$|user$")
_TAKES_SEVERAL = re.compile(r"^-.*(?:auth|login|creds|credentials|keys|tokens|secrets|passwords)$")
_SETTING = re.compile(r" ([\w.-]{1,64})=")
_NUMBERED = re.compile(r"(?s)(.*?)( #[0-9]+)?")

# What leads from a name to its value: `a=`, `"a": ` and `["a"] = `; and from a flag: `--a ` and `"--a", `.
_ASSIGNS = re.compile(r"""(?:\\{0,8}["'])?\]?[ \t]*(?:=+|(?P<colon>:))[ \t]*""")
_FOLLOWS = re.compile(r"""(?:\\{0,8}["'],)?[ \t]+|\\{0,8}["'],|\((?=[bf]?\\{0,8}["'])""")
_QUOTED = re.compile(r"""(?s)[bfr]?(?:(["'])((?:\\.|(?!\1)[^\\])*)\1?|(\\{1,8}["'])(.*?)(?:\3|\Z))""")
_NEXT_NAME = r"""[ \t]{0,4}\\{0,8}["']?[\w.-]{1,64}\\{0,8}["']?[=:]"""
_UNQUOTED = re.compile(rf"(?s)(?:(?i:bearer|basic|token) +)?(?:\\.|(?![,;&]{_NEXT_NAME})\S)*")
_HEADER = re.compile(rf"""(?:\\,|(?!,{_NEXT_NAME}| --?[A-Za-z])[^\n"'\\])*""")
_CLOSERS = ".,;:)]}\"'\\"


def command(words: Iterable[str], *, lenient: bool = False) -> tuple[str, ...]:
    """Mask a command line. `lenient` is as for `text`."""
    shown, name = [], ""
    for word in words:
        option = _OPTION.fullmatch(word)
        head = option[1] if option else word
        if _is_secret_after(name, head):
            shown.append(word if allow_list.is_constant(word) else _mask(word, name))
        elif option and _name(head) == head:
            shown.append(f"{head}={value(head, option[2], lenient=lenient)}")
        else:
            is_doubted = not word.startswith("-") and _is_doubted(name, word)
            shown.append(_mask(word, name) if is_doubted else _text(word, name, lenient=lenient))
        # A bare word is a name too, as in `wandb login KEY` and `--opts db.password WORD`.
        last = option[2] if option and word.startswith("-") else word
        is_name = shown[-1] == word and (re.fullmatch(r"-[\w.-]+|[\w-]+:?", word) or _LONG_NAME.fullmatch(last))
        if is_name or word.lower().endswith(("bearer", ":basic")):
            name = last if is_name else word
        elif option or not _TAKES_SEVERAL.search(name):
            name = ""
    return tuple(shown)


@functools.lru_cache(maxsize=1024)
def value(name: str, given: str, *, lenient: bool = False) -> str:
    """Mask the value of a setting. `lenient` is as for `text`."""
    if allow_list.is_secret(name) or _is_doubted(name, given):
        return given if allow_list.is_constant(given) else _mask(given, name)
    return _text(given, name, lenient=lenient)


def tags(given: Mapping[str, object]) -> dict[str, str]:
    """Mask the labels by which results are chosen."""
    return {title(name): value(name, str(one), lenient=True) for name, one in given.items()}


def title(given: str) -> str:
    """Mask a name that the user chose freely, such as that of a scenario."""
    return text(given, lenient=True)


@functools.lru_cache(maxsize=1024)
def label(given: str) -> str:
    """Mask the name of a stage, a loader or a configuration, such as `make batch_size=8 #2`."""
    name, number = _NUMBERED.fullmatch(given).groups("")  # type: ignore[union-attr]
    head, *rest = _SETTING.split(name)
    settings = (f"{_name(key)}={value(key, one)}" for key, one in zip(rest[::2], rest[1::2], strict=True))
    return " ".join([title(head), *settings]) + number


def text(given: str, *, lenient: bool = False) -> str:
    """Mask prose, a shell's line, JSON or code, word by word. `lenient` keeps titles, and not only words."""
    return _text(given, "", lenient=lenient)


def urls(given: str) -> str:
    """Mask only the URLs, in a text whose other words are unstall's own or local paths."""
    return _URLS.sub(lambda url: _url(bare := url[0].rstrip(_CLOSERS), exact=True) + url[0][len(bare) :], given)


def file_name(path: str) -> str:
    """Cut a path that a program tried to open where it turns into a URL or a query, and mask its token-like steps."""
    if re.search(r"://|https?:/", path):  # pathlib drops one of the slashes
        path = f"{path.partition(':')[0]}:{MASK}"
    return "/".join(map(_file_step, _QUERY.sub(f"?{MASK}", path).split("/")))


def is_ambiguous(shown: str) -> bool:
    """Whether it holds a mask without a digest, which many values share."""
    return MASK in _MASKED.findall(shown)


def keys(structure: str) -> str:
    """Mask the quoted keys in the description of a batch, such as `batch['image']` or `{"image": uint8[3]}`."""
    return _KEY.sub(lambda key: key[1] + label(key[2]) + key[3], structure)


def echoes(message: str, masked: Mapping[str, str]) -> str:
    """Mask the places where a message repeats a known value or a hidden part of it. `masked` maps each to its mask."""
    hidden: dict[str, str] = {}
    for whole, shown in masked.items():
        if whole != shown:
            hidden |= dict.fromkeys(set(_PART.findall(whole)) - set(_PART.findall(shown)), MASK) | {whole: shown}
    found = sorted((one for one in hidden if len(one) >= _MIN_ECHO and one in message), key=len, reverse=True)
    if not found:
        return message
    return re.sub(rf"(?<![\w-])(?:{'|'.join(map(re.escape, found))})(?![\w-])", lambda echo: hidden[echo[0]], message)


def _text(given: str, name: str, *, lenient: bool) -> str:
    """`name` is that of the flag or setting whose value comes first."""
    parts: list[str] = []
    at, wary, in_title = 0, 0, lenient or allow_list.takes_title(name)
    while piece := _PIECE.search(given, at):
        before, word = given[at : piece.start()], piece[0].rstrip(_CLOSERS) or piece[0]
        at, is_title = piece.start() + len(word), in_title or allow_list.takes_title(name)
        assigns = _ASSIGNS.match(given, at)
        is_name = assigns is not None and not assigns["colon"]
        if piece["url"] or not piece["word"]:
            shown = _url(word)
        elif "?" in word and (rest := _BARE_QUERY.match(given, at)):
            path, _, query = (word + rest[0].rstrip(_CLOSERS)).partition("?")
            at = piece.start() + len(path) + 1 + len(query)
            parts += [before, f"{_word(path)}?{_query(query)}"]
            continue
        elif not is_name and not _may_follow(name, word, is_title=lenient or (in_title and not name)):
            shown = _mask(word, name)
        elif wary > 0 and _could_be_password(word, is_quoted=before.endswith((" '", ' "'))):
            shown = _mask(word, "password")
        else:
            shown = _name(word) if is_name else _word(word, is_title=is_title)
        if secret := _secret_after(word, given, at):
            start, end, masked = secret
            shown, at, word, wary = shown + given[at:start] + masked, end, "", 0
        elif (pair := _AFTER_COLON.match(given, at)) and _is_login(name, before, word, pair[1], is_title=is_title):
            shown, at, word = f"{shown}:{MASK}", pair.end(), ""
        parts += [before, shown]
        name = word if assigns or word.startswith("-") else ""
        wary = _WARY_WORDS if _PLAIN.fullmatch(word) and word != "pass" and allow_list.is_secret(word) else wary - 1
    return "".join(parts) + given[at:]


def _mask(secret: str, name: str = "") -> str:
    """The mask. For a long value that a machine made, it ends in a digest that tells it from others.

    Anyone can try guesses against a digest, so a password or a short value gets none, and 16 bits is all there is.
    """
    if _MASKED.fullmatch(secret):
        return secret
    if not _MACHINE_MADE.fullmatch(secret) or allow_list.is_password(_SHORT_FLAGS.get(name, name)):
        return MASK
    return f"{MASK}{crc32(secret.encode()) & 0xFFFF:04x}"


def _is_doubted(name: str, given: str) -> bool:
    """Whether the name may announce a secret, and the value is neither a path nor numbers."""
    if not allow_list.is_doubtful(name) or allow_list.is_constant(given) or given == _PLACEHOLDER:
        return False
    words = re.findall(_WORD, given)
    return not all(allow_list.is_number(one) or _AMOUNT.fullmatch(one) or allow_list.is_path(one) for one in words)


def _may_follow(name: str, word: str, *, is_title: bool) -> bool:
    """Whether a word may be kept after the name of a flag or a setting, or after none."""
    return word.startswith("-") or (not _is_doubted(name, word) and (is_title or _is_argument(name, word)))


def _is_argument(name: str, word: str) -> bool:
    return not _PLAIN.fullmatch(word) or allow_list.is_argument(name, word)


def _is_long_name(word: str, given: str, at: int) -> bool:
    """Whether it is `login` or a name like `db.password`, and what follows it is no small word of a sentence."""
    return (word == "login" or _LONG_NAME.fullmatch(word) is not None) and not _PROSE.match(given, at)


def _file_step(step: str) -> str:
    """Mask a step of a local path. Its digest is long, so that a million files with hashes for names stay distinct."""
    if len(step) < _MIN_TOKEN or _is_readable_step(step.translate(_ZEROS)):
        return step
    data, suffix = step.encode(errors="replace"), _SUFFIX.search(step)
    return f"{MASK}{crc32(data):08x}{adler32(data) & 0xFFFF:04x}{suffix[0] if suffix else ''}"


@functools.lru_cache(maxsize=1024)
def _is_readable_step(shape: str) -> bool:
    """`shape` has zeros for digits, so that numbered files are judged once. A file's number may have any length."""
    return allow_list.is_title(re.sub(r"(?<![A-Za-z0])0+(?![A-Za-z0])", "0", shape) if _SUFFIX.search(shape) else shape)


def _name(word: str) -> str:
    """Mask the name of a flag or a setting, which may be long."""
    return word if all(map(allow_list.is_title, word.split("/"))) else _word(word)


def _word(word: str, *, is_title: bool = False) -> str:
    bare = _MASKED.sub("", word)
    if allow_list.is_number(word):
        return word
    if _JOINED_PASSWORD.match(word):
        return word[:2] + MASK
    if allow_list.is_path(word):
        return "/".join(_segment(part) for part in word.split("/"))
    # Whole or not at all, since base64 has slashes too.
    is_allowed = allow_list.is_title if is_title or word.startswith("--") or "/" in word else allow_list.is_word
    parts = bare.split("/")
    is_path_like = len(parts) == 1 or is_title or all(map(allow_list.is_word, re.split(r"[/._-]", bare)))
    return word if is_path_like and all(map(is_allowed, parts)) else _mask(word)


def _segment(word: str) -> str:
    return word if allow_list.is_title(_MASKED.sub("", word)) else _mask(word)


def _url(url: str, *, exact: bool = False) -> str:
    """Keep the scheme, the host and a readable path. `exact` keeps all of a path that is not the web's."""
    if (parts := _URL_PARTS.fullmatch(url)) is None:
        return url
    scheme, login, address, path, query = parts.groups("")
    host, port = _HOST.fullmatch(address).groups("")  # type: ignore[union-attr]
    if port and not (port[1:].isdecimal() and len(port) <= _MAX_PORT_DIGITS + 1):  # a login whose end was cut off
        return f"{scheme}{MASK}"
    is_web = scheme.lower().startswith(("http", "ws"))
    if is_web or not exact:
        host = ".".join(map(_segment, host.split(".")))
        steps = itertools.pairwise(["", *path.split("/")])
        path = "/".join(_step(last, part, is_web=is_web) for last, part in steps)
    return f"{scheme}{f'{MASK}@' if login else ''}{host}{port}{path}{_query(query)}"


def _query(query: str) -> str:
    return re.sub(r"([^?#;&=]+)(?:=([^#;&]*))?", _parameter, query)


def _step(last: str, part: str, *, is_web: bool) -> str:
    """Mask one step of a URL's path. The `last` one may announce a secret, and on the web a webhook has its own."""
    is_announced = allow_list.is_secret(last) or (is_web and (_is_doubted(last, part) or last in ("hook", "hooks")))
    if part and ((is_announced and not allow_list.is_path(part)) or (is_web and not _is_argument(last, part))):
        return _mask(part, last)
    if not is_web:
        return _segment(part)
    bare = _MASKED.sub("", part)
    is_readable = allow_list.is_title(bare) if allow_list.is_path(part) else allow_list.is_word(bare)
    return part if is_readable or allow_list.is_number(part) else _mask(part)


def _parameter(pair: re.Match[str]) -> str:
    name, given = pair.groups()
    if given is None:
        return _mask(name)
    is_count = given.isdecimal() and len(given) <= _MAX_PORT_DIGITS and not allow_list.is_secret(name)
    return f"{_name(name)}={given if is_count or allow_list.is_constant(given) else _mask(given, name)}"


def _is_secret_after(name: str, word: str) -> bool:
    """Whether the word after a flag is that flag's secret, and not the next flag, the script or a port."""
    if name in _SHORT_FLAGS and allow_list.is_number(word) and len(word) <= _MAX_PORT_DIGITS:
        return False
    is_own = (_FLAG.fullmatch(word) and allow_list.is_word(word)) or (word.endswith(".py") and _word(word) == word)
    return allow_list.is_secret(_SHORT_FLAGS.get(name, name)) and not is_own and word != "--"


def _secret_after(name: str, given: str, at: int) -> tuple[int, int, str] | None:
    """If the name that ends at `at` announces a secret: the secret's start and end, and what replaces it."""
    if len(name) > _MAX_NAME or "/" in name or name.endswith(".py"):
        return None
    if not allow_list.is_secret(_SHORT_FLAGS.get(name, name)):
        return None
    assigns, follows = _ASSIGNS.match(given, at), _FOLLOWS.match(given, at)
    is_flag = name.startswith("-") or name.lower() == "bearer" or _is_long_name(name, given, at)
    is_argument = follows and (follows[0] == "(" or ("," in follows[0] and name.isupper()))
    link = assigns or (follows if is_flag or is_argument else None)
    if link is None:
        return None
    start = link.end()
    if quoted := _QUOTED.match(given, start):
        start, end = quoted.span(2 if quoted[1] else 4)
    elif known := _MASKED.match(given, start):
        return start, known.end(), known[0]
    elif given.startswith(("(", "[", "{", "${"), start):
        end = _end_of_brackets(given, start)
    else:
        has_spaces = assigns and assigns["colon"] and (allow_list.is_password(name) or "cookie" in name.lower())
        found = (_HEADER if has_spaces else _UNQUOTED).match(given, start)[0]  # type: ignore[index]
        end = start + len(found.rstrip(_CLOSERS))
    secret = given[start:end]
    if allow_list.is_constant(secret) or secret == _PLACEHOLDER:
        return start, end, secret
    if not assigns and not _is_secret_after(name, secret.partition("=")[0]):
        return None
    return start, end, _mask(secret, name)


def _end_of_brackets(given: str, start: int) -> int:
    depth = 0
    for bracket in re.compile(r"[][(){}]").finditer(given, start):
        depth += 1 if bracket[0] in "([{" else -1
        if not depth:
            return bracket.end()
    return len(given)


def _could_be_password(word: str, *, is_quoted: bool) -> bool:
    is_plain = allow_list.is_number(word) or allow_list.is_path(word) or re.fullmatch(r"[A-Za-z_-]+[!?]?|\W+", word)
    return is_quoted or not is_plain


def _is_login(name: str, before: str, first: str, second: str, *, is_title: bool) -> bool:
    """Whether `first:second` could be a user and a password, and is no port, function, time or entry of a map."""
    if "@" in second or _USER_FLAG.search(name):
        return True
    is_port = allow_list.is_number(second) and len(second.rstrip(".")) <= _MAX_PORT_DIGITS
    is_time = first[-1].isdecimal() and re.match(r"[0-9]{2}[:.Z]", second)
    is_function = first.endswith(".py") or ("." in first and re.fullmatch(r"[A-Za-z_.]+", second))
    is_entry = before.rstrip(" ").endswith(("{", "[", ","))
    return not (is_title or is_port or is_time or is_function or is_entry or first == _SHELL_SCHEME)
