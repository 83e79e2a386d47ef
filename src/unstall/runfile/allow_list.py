"""Which words and names are harmless. `masking` keeps these, and masks all others."""

from __future__ import annotations

import functools
import re

_SHORT_WORD, _LONG_WORD, _MAX_NAME = 24, 96, 256
# A run is a stretch of letters and digits. From this length on, one that does not read as words is taken for a token.
_TOKEN_RUN = 16
_FREE_RUN, _SHORT_RUN, _MAX_DIGITS, _MAX_VERSION_DIGITS = 7, 12, 8, 3
_MIN_HUMP = 3.2  # the mean length of the parts of CamelCase; random letters give about 2.5
_MIN_VOWELS = 0.25

_RUN = re.compile(r"[A-Za-z0-9]+")
_HUMP = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_CONSONANTS = re.compile(r"[b-df-hj-np-tv-xz]{6}")
_NUMBER = re.compile(r"[-+]?(?:[0-9][0-9_]{0,19}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(?:[eE][-+]?[0-9]{1,3})?")
_CONSTANTS = frozenset({"", "true", "false", "none", "null"})
_IDENTIFIER = re.compile(r"[A-Za-z_.~!]+|\W+")
_FORMAT = re.compile(r"%[-0-9.]{0,6}[A-Za-z]|\$[A-Z_]+")
_PATH = re.compile(r"^(?:~|\.\.?|\$[A-Z_]+)?/|\.[a-z][a-z0-9]{0,11}$")

_SECRET_NAME = re.compile(
    r"passw|passphrase|passcode|secret|credential|authoriz|(?:api|access|private|account)_?(?:key|token)"
    r"|(?:^|_)(?:o?auth|bearer|cookies?|creds?|dsn|jwt|login|otp|pwd?|session_?id|webhook)(?:_|$)"
    r"|(?:key|token|pass|pwd?|psk|(?:^|_)(?:pat|pin|salt|sas|sig|signature))(?:_(?:value|str|string|[0-9]+|[a-z]))?$"
)
_DATA_WORDS = (
    "audio|batch|caption|column|feature|group|image|input|label|layer|metric|obs|output|sort|split|target|text"
    "|bos|cls|eos|mask|pad|sep|unk|max|min|num|per|band|by|high|low"
)
# These sound like secrets and are none: a column of the data, a token of a vocabulary, a count, or the place of a file.
_LOOK_ALIKE = re.compile(
    rf"(?:^|_)(?:{_DATA_WORDS})_?(?:key|token|pass)$"
    r"|_(?:dir|error|exception|file|path)$"
)
# These are as often a secret's as not: `--tokens 512`, `--tokens WORD`.
_DOUBTFUL_NAME = re.compile(
    r"(?:token|key|pwd?|pass|auth|cred)s?(?:_|$)"
    r"|(?:^|_)(?:ak|sk|tok|hmac|totp|mfa|nonce|licen[cs]e|phrase|mnemonic|ticket|session|code)(?:_|$)"
)
_OF_DATA = re.compile(
    rf"(?:{_DATA_WORDS}|special|stop|new|total)_?(?:key|token|pass)"
    r"|(?:lang|language|country|exit|status|error)_code|_(?:type|mode|format|method|column|field|name|pooling)$"
)
_PASSWORD_NAME = re.compile(r"pass|(?:^|_)(?:auth|cred[a-z]*|dsn|login)(?:_|$)|(?:pwd?|psk)(?:_|$)")
# As people make up passwords: a word and a number, or digits in the place of letters.
_CHOSEN = re.compile(r"[a-z]{5,}(?<!v)[0-9]+|(?=.{6})[a-z]+(?:[013457][a-z]+){2,}[0-9]*|[a-z]{3,}0[a-z]{2,}[0-9]*")
_OF_TRAINING = re.compile(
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
    """Whether the name announces a secret, so that not even a short word or a number under it is kept."""
    name = _snake_case(name)
    return _SECRET_NAME.search(name) is not None and _LOOK_ALIKE.search(name) is None


def is_password(name: str) -> bool:
    """Whether the name announces a secret that a person chose, which could be guessed."""
    return is_secret(name) and _PASSWORD_NAME.search(_snake_case(name)) is not None


def is_doubtful(name: str) -> bool:
    """Whether the name may announce a secret, so that a number or a path under it is kept, and a word is not."""
    name = _snake_case(name)
    is_known = _OF_DATA.search(name) or _LOOK_ALIKE.search(name) or _TITLE_NAME.search(name)
    return _DOUBTFUL_NAME.search(name) is not None and not is_known


def is_argument(name: str, word: str) -> bool:
    """Whether a word may follow the name. One like `hunter2` needs a name or a stem that is known from training."""
    if takes_title(name) or _HARMLESS_NAME.search(_snake_case(name)):
        return True
    return not any(_CHOSEN.fullmatch(run) and not _OF_TRAINING.search(run) for run in _RUN.findall(word.lower()))


def takes_title(name: str) -> bool:
    """Whether the value is the title of something, such as a model or a run. Titles are longer and odder than words."""
    return _TITLE_NAME.search(_snake_case(name)) is not None


def is_constant(word: str) -> bool:
    """Whether it is a boolean, None or empty."""
    return word.lower() in _CONSTANTS


def is_number(word: str) -> bool:
    """Whether it is a decimal number that 64 bits could hold."""
    return _NUMBER.fullmatch(word) is not None


def is_path(word: str) -> bool:
    """Whether it begins as a path does, or ends as the name of a file does."""
    return _PATH.search(word) is not None and "@" not in word.partition("/")[0]


def is_word(word: str) -> bool:
    """Whether it is short and reads as words do: `resnet50`, `CosineAnnealingLR`, `warmup_steps`."""
    if len(word) > (_LONG_WORD if _IDENTIFIER.fullmatch(word) else _SHORT_WORD):
        return False
    word = _FORMAT.sub("%", word)
    has_letters, has_digits = (re.search(kind, word) is not None for kind in ("[A-Za-z]", "[0-9]"))
    if has_letters and (re.search(r".@(?![0-9.]+$)", word) or (has_digits and re.search(r"[!#$^?]", word))):
        return False
    return all(map(_reads_as_words, _RUN.findall(word)))


def is_title(word: str) -> bool:
    """Whether it may name a folder, a model or a run: a short one may hold an id, and a long one must read as words."""
    runs = _RUN.findall(word)
    if len(word) <= _SHORT_WORD:
        runs = [run for run in runs if len(run) >= _TOKEN_RUN or run not in (run.lower(), run.upper())]
    return len(word) <= _LONG_WORD and all(map(_reads_as_words, runs))


def _reads_as_words(run: str) -> bool:
    if len(run) <= _FREE_RUN:
        return True
    humps = _HUMP.findall(run)
    numbers = [len(hump) for hump in humps if hump.isdigit()]
    if len(numbers) > 2 or max(numbers, default=0) > _MAX_DIGITS:
        return False
    if run in (run.lower(), run.upper()) or (run == run.capitalize() and len(numbers) <= 1):
        return len(run) < _TOKEN_RUN
    if len(run) <= _SHORT_RUN:
        return len(numbers) <= 1 and len(humps) <= 4
    has_version = len(numbers) <= 1 and sum(numbers) <= _MAX_VERSION_DIGITS
    is_spoken = sum(map(run.lower().count, "aeiouy")) >= _MIN_VOWELS * len(run) and not _CONSONANTS.search(run)
    return has_version and is_spoken and max(map(len, humps)) < _TOKEN_RUN and len(run) >= _MIN_HUMP * len(humps)


@functools.lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return "_".join(_HUMP.findall(name[-_MAX_NAME:])).lower()
