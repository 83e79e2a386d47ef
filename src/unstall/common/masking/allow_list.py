"""Decide which names announce a secret, and which words are harmless enough to keep."""

from __future__ import annotations

import functools
import re

# The lengths, in characters, up to which any word and a word made only of letters can be kept.
_MAX_WORD_CHARS, _MAX_IDENTIFIER_CHARS = 24, 96
_MAX_NAME_CHARS = 256  # only this much of a name's end is judged, which bounds the time

# A chunk is an unbroken stretch of letters and digits, and a hump is one part of it, as `Res`, `Net` and `50`.
_TOKEN_CHUNK_CHARS = 16  # API tokens have at least this length
_ALWAYS_SAFE_CHUNK_CHARS = 7  # too short to be a token
_SHORT_CHUNK_CHARS, _MAX_HUMPS_IN_SHORT_CHUNK = 12, 4  # too short for the statistics below, so humps are counted
_MAX_DIGITS, _MAX_VERSION_DIGITS = 8, 3  # as in a date, and as in `ResNet152`
_MIN_MEAN_HUMP_CHARS = 3.2  # random letters give about 2.5
_MIN_VOWEL_SHARE = 0.25  # random letters give 0.23, and English about 0.4

_CHUNK = re.compile(r"[A-Za-z0-9]+")
_HUMP = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_UNPRONOUNCEABLE = re.compile(r"[b-df-hj-np-tv-xz]{6}")
_NUMBER = re.compile(r"[-+]?(?:[0-9][0-9_]{0,19}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(?:[eE][-+]?[0-9]{1,3})?")
_CONSTANTS = frozenset({"", "true", "false", "none", "null"})
_IDENTIFIER = re.compile(r"[A-Za-z_.~!]+|\W+")
_FORMAT_FIELD = re.compile(r"%[-0-9.]{0,6}[A-Za-z]|\$[A-Z_]+")
_PATH = re.compile(r"^(?:~|\.\.?|\$[A-Z_]+)?/|\.[a-z][a-z0-9]{0,11}$")

# The patterns for names are matched against their snake_case form.
_SECRET_NAME = re.compile(
    r"passw|passphrase|passcode|secret|credential|authoriz|(?:api|access|private|account)_?(?:key|token)"
    r"|(?:^|_)(?:o?auth|bearer|cookies?|creds?|dsn|jwt|login|otp|pwd?|session_?id|webhook)(?:_|$)"
    r"|(?:key|token|pass|pwd?|psk|(?:^|_)(?:pat|pin|salt|sas|sig|signature))(?:_(?:value|str|string|[0-9]+|[a-z]))?$"
)
_DATA_WORDS = (
    "audio|batch|caption|column|feature|group|image|input|label|layer|metric|obs|output|sort|split|target|text"
    "|bos|cls|eos|mask|pad|sep|unk|max|min|num|per|band|by|high|low"
)
# These only sound like secrets: a column of the data, a token of a vocabulary, a count, or the place of a file.
_LOOK_ALIKE_NAME = re.compile(
    rf"(?:^|_)(?:{_DATA_WORDS})_?(?:key|token|pass)$"
    r"|_(?:dir|error|exception|file|path)$"
)
# These may or may not announce a secret: compare `--tokens 512` with `--tokens WORD`.
_DOUBTFUL_NAME = re.compile(
    r"(?:token|key|pwd?|pass|auth|cred)s?(?:_|$)"
    r"|(?:^|_)(?:ak|sk|tok|hmac|totp|mfa|nonce|licen[cs]e|phrase|mnemonic|ticket|session|code)(?:_|$)"
)
_DATA_NAME = re.compile(
    rf"(?:{_DATA_WORDS}|special|stop|new|total)_?(?:key|token|pass)"
    r"|(?:lang|language|country|exit|status|error)_code|_(?:type|mode|format|method|column|field|name|pooling)$"
)
_PASSWORD_NAME = re.compile(r"pass|(?:^|_)(?:auth|cred[a-z]*|dsn|login)(?:_|$)|(?:pwd?|psk)(?:_|$)")
# People make up passwords like this: a word and a number, or digits in the place of letters.
_PASSWORD_LIKE = re.compile(
    r"[a-z]{5,}(?<!v)[0-9]+|(?=.{6})[a-z]+(?:[013457][a-z]+){2,}[0-9]*|[a-z]{3,}0[a-z]{2,}[0-9]*"
)
_TRAINING_STEM = re.compile(
    r"net|former|bert|llama|gemma|mistral|mamba|yolo|resnext|cifar|mnist|wiki|laion|places|float|complex|python|torch"
    r"|train|valid|test|epoch|step|stage|phase|layer|block|level|shard|split|fold|group|batch|model|config|experiment"
    r"|trial|sweep|version|baseline|ablation|worker|node|server|cluster|device|seed|round|rouge|adam|data|image|latin"
    r"|patch|window|large|small|resize|crop|video|audio|sample|class|label|column|feature|input|output|index|urllib"
)
_HARMLESS_NAME = re.compile(
    r"(?:^|_)(?:act|activation|addr|algo|algorithm|aug|backend|codec|datasets|decoder|desc|dtype|encoder|encoding"
    r"|endpoint|entity|env|exp|format|group|host|init|job|loss|method|metrics?|mode|models|net|network|opt|optim|optimizer"
    r"|out|output|partition|policy|precision|prefix|preset|queue|recipe|run|sampler|sched|scheduler|strategy|student"
    r"|suffix|tags?|tasks|teacher|type|user|username|variant)$"
)
_TITLE_NAME = re.compile(
    r"(?:^|_)(?:arch|backbone|branch|checkpoint|ckpt|commit|config|data|dataset|dir|experiment|factory|file|gpus|gres"
    r"|image|m|model|name|path|project|revision|scenario|source|split|target|task|tokenizer|version|weights|workload)$"
)


def is_secret(name: str) -> bool:
    """Return whether the name announces a secret, so that not even a short word or a number under it is kept."""
    name = _snake_case(name)
    return _SECRET_NAME.search(name) is not None and _LOOK_ALIKE_NAME.search(name) is None


def is_password(name: str) -> bool:
    """Return whether the name announces a secret that a person chose, which could therefore be guessed."""
    return is_secret(name) and _PASSWORD_NAME.search(_snake_case(name)) is not None


def may_be_secret(name: str) -> bool:
    """Return whether the name may announce a secret, so that only a number or a path under it is kept."""
    name = _snake_case(name)
    is_known_harmless = _DATA_NAME.search(name) or _LOOK_ALIKE_NAME.search(name) or _TITLE_NAME.search(name)
    return _DOUBTFUL_NAME.search(name) is not None and not is_known_harmless


def is_harmless_argument(name: str, word: str) -> bool:
    """Return whether a word may be kept after the name. A word like `hunter2` needs a name or stem known from ML."""
    if takes_title(name) or _HARMLESS_NAME.search(_snake_case(name)):
        return True
    chunks = _CHUNK.findall(word.lower())
    return not any(_PASSWORD_LIKE.fullmatch(chunk) and not _TRAINING_STEM.search(chunk) for chunk in chunks)


def takes_title(name: str) -> bool:
    """Return whether the name's value is a title, as of a model or a run. Titles are longer and odder than words."""
    return _TITLE_NAME.search(_snake_case(name)) is not None


def is_constant(word: str) -> bool:
    """Return whether the word is a boolean, None or empty."""
    return word.lower() in _CONSTANTS


def is_number(word: str) -> bool:
    """Return whether the word is a decimal number that 64 bits could hold."""
    return _NUMBER.fullmatch(word) is not None


def is_path(word: str) -> bool:
    """Return whether the word begins as a path does, or ends as a file name does."""
    return _PATH.search(word) is not None and "@" not in word.partition("/")[0]


def is_word(word: str) -> bool:
    """Return whether the word is short and readable, like `resnet50`, `CosineAnnealingLR` or `warmup_steps`."""
    if len(word) > (_MAX_IDENTIFIER_CHARS if _IDENTIFIER.fullmatch(word) else _MAX_WORD_CHARS):
        return False
    word = _FORMAT_FIELD.sub("%", word)
    has_login = re.search(r".@(?![0-9.]+$)", word)  # unlike a version, as in `model@1.2`
    has_digits_and_symbols = re.search(r"[0-9]", word) and re.search(r"[!#$^?]", word)
    if re.search(r"[A-Za-z]", word) and (has_login or has_digits_and_symbols):
        return False
    return all(map(_is_readable, _CHUNK.findall(word)))


def is_title(word: str) -> bool:
    """Return whether the word may name a folder, a model or a run. A short title may hold an id in one letter case."""
    chunks = _CHUNK.findall(word)
    if len(word) <= _MAX_WORD_CHARS:
        chunks = [chunk for chunk in chunks if len(chunk) >= _TOKEN_CHUNK_CHARS or not _has_one_case(chunk)]
    return len(word) <= _MAX_IDENTIFIER_CHARS and all(map(_is_readable, chunks))


def _is_readable(chunk: str) -> bool:
    """Return whether a stretch of letters and digits looks like words rather than like a random token."""
    if len(chunk) <= _ALWAYS_SAFE_CHUNK_CHARS:
        return True
    humps = _HUMP.findall(chunk)
    number_lengths = [len(hump) for hump in humps if hump.isdigit()]
    if len(number_lengths) > 2 or max(number_lengths, default=0) > _MAX_DIGITS:
        return False
    if _has_one_case(chunk):
        return len(chunk) < _TOKEN_CHUNK_CHARS
    if len(number_lengths) > 1:
        return False
    if chunk == chunk.capitalize():
        return len(chunk) < _TOKEN_CHUNK_CHARS
    if len(chunk) <= _SHORT_CHUNK_CHARS:
        return len(humps) <= _MAX_HUMPS_IN_SHORT_CHUNK
    return (
        sum(number_lengths) <= _MAX_VERSION_DIGITS
        and sum(map(chunk.lower().count, "aeiouy")) >= _MIN_VOWEL_SHARE * len(chunk)
        and not _UNPRONOUNCEABLE.search(chunk)
        and max(map(len, humps)) < _TOKEN_CHUNK_CHARS
        and len(chunk) >= _MIN_MEAN_HUMP_CHARS * len(humps)
    )


def _has_one_case(chunk: str) -> bool:
    return chunk in (chunk.lower(), chunk.upper())


@functools.lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return "_".join(_HUMP.findall(name[-_MAX_NAME_CHARS:])).lower()
