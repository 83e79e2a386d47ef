"""Mask command lines, settings, labels and free text, where a name can announce that the next word is a secret."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from unstall.common.masking import allow_list, words
from unstall.common.masking.words import CLOSING_PUNCTUATION, MASK, MAX_PORT_DIGITS, SHORT_FLAG_NAMES, hide

_MIN_ECHO_CHARS = 3  # shorter parts of a secret occur in messages by chance
_MAX_NAME_CHARS = 64  # a longer word is not taken for a name
_WORDS_AFTER_MENTION = 4  # how far a secret may be from its mention, as in "the password for admin is ..."
_SHELL_SCHEME = "pipe"  # WebDataset puts `pipe:` before a shell command

_TOKEN = re.compile(rf"(?P<url>{words.URL})|\\[nrt]|(?P<word>{words.WORD})")
# A query needs no scheme before it: HTTP clients quote `/a.tar?sig=...` alone.
_REST_OF_QUERY = re.compile(r"""[=&](?:(?!,[\w.+-]{1,64}[=:])[^\s"'<>\\])*""")
_WORD_AFTER_COLON = re.compile(r""":(?![/:])([^\s"'`,;(){}\[\]<>|\\]{1,256})""")
_VALUE_PART = re.compile(r"[\w-]+")
_QUOTED_KEY = re.compile(r"""(?s)(["'])(?P<key>(?:\\.|(?!\1)[^\\])*)(?P<closing>\1?)""")
# A name like `db.password` or `api_key`, but no file name. Its value may follow with only a space between.
_COMPOUND_NAME = re.compile(r"(?!.*\.(?:py|sh|json|ya?ml|toml|txt)$)[A-Za-z][A-Za-z0-9-]*(?:[._/][A-Za-z0-9-]+)+")
_SENTENCE_GOES_ON = re.compile(r" (?:[a-z]{1,4}|cannot|failed|missing|should|takes)\b(?![-@])| [^\w\"']")
_FLAG = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z]")
_FLAG_OR_BARE_NAME = re.compile(r"-[\w.-]+|[\w-]+:?")
_OPTION = re.compile(r"(?s)(?P<name>[-+~]{0,2}[A-Za-z_][\w./-]*)=(?P<value>.*)")
_USER_FLAG = re.compile(r"^-[uU]$|user$")
_FLAG_WITH_SEVERAL_SECRETS = re.compile(r"^-.*(?:auth|login|creds|credentials|keys|tokens|secrets|passwords)$")
_SETTING_IN_LABEL = re.compile(r" ([\w.-]{1,64})=")
_LABEL_NUMBER = re.compile(r" #[0-9]+\Z")

# What leads from a name to its value: `a=`, `"a": ` or `["a"] = `.
_ASSIGNMENT = re.compile(r"""(?:\\{0,8}["'])?\]?[ \t]*(?:=+|(?P<colon>:))[ \t]*""")
# What leads from a flag or a function to its argument: `--a `, `"--a", ` or `a(`.
_SEPARATOR = re.compile(r"""(?:\\{0,8}["'],)?[ \t]+|\\{0,8}["'],|\((?=[bf]?\\{0,8}["'])""")
# The forms of a value. Quotes may be escaped several times over, as in JSON inside a shell's line.
_QUOTED_VALUE = re.compile(
    r"""(?s)[bfr]?(?:(["'])(?P<plain>(?:\\.|(?!\1)[^\\])*)\1?|(\\{1,8}["'])(?P<escaped>.*?)(?:\3|\Z))"""
)
_NEXT_NAME = r"""[ \t]{0,4}\\{0,8}["']?[\w.-]{1,64}\\{0,8}["']?[=:]"""
_UNQUOTED_VALUE = re.compile(rf"(?s)(?:(?i:bearer|basic|token) +)?(?:\\.|(?![,;&]{_NEXT_NAME})\S)*")
_HEADER_VALUE = re.compile(rf"""(?:\\,|(?!,{_NEXT_NAME}| --?[A-Za-z])[^\n"'\\])*""")


def mask_command(arguments: Iterable[str], *, lenient: bool = False) -> tuple[str, ...]:
    """Mask a command line. With `lenient`, titles are kept as well as plain words."""
    masked_arguments = []
    name = ""  # the flag or setting whose value the next argument may be
    for argument in arguments:
        option = _OPTION.fullmatch(argument)
        if _is_secret_argument(name, option["name"] if option else argument):
            masked = argument if allow_list.is_constant(argument) else hide(argument, name)
        elif option and words.mask_setting_name(option["name"]) == option["name"]:
            masked = f"{option['name']}={mask_value(option['name'], option['value'], lenient=lenient)}"
        elif not argument.startswith("-") and words.is_suspect_value(name, argument):
            masked = hide(argument, name)
        else:
            masked = _mask_words(argument, name, lenient=lenient)
        masked_arguments.append(masked)

        # A bare word can be a name too, as in `wandb login KEY` and `--opts db.password WORD`.
        last_word = option["value"] if option and argument.startswith("-") else argument
        if masked == argument and (_FLAG_OR_BARE_NAME.fullmatch(argument) or _COMPOUND_NAME.fullmatch(last_word)):
            name = last_word
        elif argument.lower().endswith(("bearer", ":basic")):
            name = argument
        elif option or not _FLAG_WITH_SEVERAL_SECRETS.search(name):
            name = ""
    return tuple(masked_arguments)


@functools.lru_cache(maxsize=1024)
def mask_value(name: str, value: str, *, lenient: bool = False) -> str:
    """Mask the value of the named setting. With `lenient`, titles are kept as well as plain words."""
    if allow_list.is_secret(name) or words.is_suspect_value(name, value):
        return value if allow_list.is_constant(value) else hide(value, name)
    return _mask_words(value, name, lenient=lenient)


def mask_text(text: str, *, lenient: bool = False) -> str:
    """Mask prose, a shell's line, JSON or code. With `lenient`, titles are kept as well as plain words."""
    return _mask_words(text, "", lenient=lenient)


def mask_title(title: str) -> str:
    """Mask a name that the user chose freely, such as that of a scenario."""
    return mask_text(title, lenient=True)


def mask_tags(tags: Mapping[str, object]) -> dict[str, str]:
    """Mask the names and values of the tags by which results are selected."""
    return {mask_title(name): mask_value(name, str(value), lenient=True) for name, value in tags.items()}


@functools.lru_cache(maxsize=1024)
def mask_label(label: str) -> str:
    """Mask the name of a stage, a loader or a configuration, such as `make batch_size=8 #2`."""
    number = match[0] if (match := _LABEL_NUMBER.search(label)) else ""
    title, *rest = _SETTING_IN_LABEL.split(label.removesuffix(number))
    settings = zip(rest[::2], rest[1::2], strict=True)
    masked_settings = (f"{words.mask_setting_name(name)}={mask_value(name, value)}" for name, value in settings)
    return " ".join([mask_title(title), *masked_settings]) + number


def mask_source_name(name: str) -> str:
    """Mask the name of a loader or an operation, unless it is an identifier and so comes from the program's code."""
    return name if name.isidentifier() else mask_label(name)


def mask_keys(structure: str) -> str:
    """Mask the quoted keys in the description of a batch, such as `batch['image']` or `{"image": uint8[3]}`."""
    return _QUOTED_KEY.sub(lambda match: match[1] + mask_label(match["key"]) + match["closing"], structure)


def mask_echoes(message: str, masked_by_value: Mapping[str, str]) -> str:
    """Mask the places where a message repeats one of the given values, or a part that its masked form hides."""
    replacements: dict[str, str] = {}
    for value, masked in masked_by_value.items():
        if value != masked:
            hidden_parts = set(_VALUE_PART.findall(value)) - set(_VALUE_PART.findall(masked))
            replacements |= dict.fromkeys(hidden_parts, MASK) | {value: masked}
    echoes = [echo for echo in replacements if len(echo) >= _MIN_ECHO_CHARS and echo in message]
    if not echoes:
        return message
    longest_first = "|".join(map(re.escape, sorted(echoes, key=len, reverse=True)))
    return re.sub(rf"(?<![\w-])(?:{longest_first})(?![\w-])", lambda echo: replacements[echo[0]], message)


def _mask_words(text: str, name: str, *, lenient: bool) -> str:
    """Mask a text word by word. `name` is the flag or setting to which its first word belongs, or is empty."""
    output: list[str] = []
    position = 0
    words_near_mention = 0  # how many more words are still close to the mention of a secret
    is_all_title = lenient or allow_list.takes_title(name)
    while token := _TOKEN.search(text, position):
        gap, word = text[position : token.start()], token[0].rstrip(CLOSING_PUNCTUATION) or token[0]
        output.append(gap)
        position = token.start() + len(word)
        if token["word"] and "?" in word and (rest := _REST_OF_QUERY.match(text, position)):
            path_and_query = word + rest[0].rstrip(CLOSING_PUNCTUATION)
            path, _, query = path_and_query.partition("?")
            output.append(f"{words.mask_word(path)}?{words.mask_query(query)}")
            position = token.start() + len(path_and_query)
            continue

        # First the word itself.
        assignment = _ASSIGNMENT.match(text, position)
        is_setting_name = assignment is not None and not assignment["colon"]
        is_title = is_all_title or allow_list.takes_title(name)
        if not token["word"]:
            output.append(words.mask_url(word))
        elif not is_setting_name and _is_suspect_word(name, word, is_title=lenient or (is_all_title and not name)):
            output.append(hide(word, name))
        elif words_near_mention > 0 and _could_be_password(word, is_quoted=gap.endswith((" '", ' "'))):
            output.append(hide(word, "password"))
        elif is_setting_name:
            output.append(words.mask_setting_name(word))
        else:
            output.append(words.mask_word(word, is_title=is_title))

        # Then a secret that the word announces, as in `token=SECRET` or `user:PASSWORD`.
        if secret := _find_announced_secret(word, text, position):
            output += [text[position : secret.start], secret.masked]
            position, word, words_near_mention = secret.end, "", 0
        elif (pair := _WORD_AFTER_COLON.match(text, position)) and _is_login(name, gap, word, pair[1], is_title):
            output.append(f":{MASK}")
            position, word = pair.end(), ""

        name = word if assignment or word.startswith("-") else ""
        mentions_secret = words.is_simple_word(word) and word != "pass" and allow_list.is_secret(word)
        words_near_mention = _WORDS_AFTER_MENTION if mentions_secret else words_near_mention - 1
    return "".join(output) + text[position:]


def _is_suspect_word(name: str, word: str, *, is_title: bool) -> bool:
    """Return whether a word must be hidden because of the name before it, or because it looks like a password."""
    if word.startswith("-"):
        return False
    return words.is_suspect_value(name, word) or (not is_title and words.looks_like_password(name, word))


def _could_be_password(word: str, *, is_quoted: bool) -> bool:
    is_ordinary = allow_list.is_number(word) or allow_list.is_path(word) or re.fullmatch(r"[A-Za-z_-]+[!?]?|\W+", word)
    return is_quoted or not is_ordinary


def _is_login(name: str, gap: str, first: str, second: str, is_title: bool) -> bool:
    """Return whether `first:second` could be a user and a password. `gap` is the punctuation before it."""
    if "@" in second or _USER_FLAG.search(name):
        return True
    is_port = allow_list.is_number(second) and len(second.rstrip(".")) <= MAX_PORT_DIGITS
    is_time = first[-1].isdecimal() and re.match(r"[0-9]{2}[:.Z]", second)
    is_function = first.endswith(".py") or ("." in first and re.fullmatch(r"[A-Za-z_.]+", second))
    is_map_entry = gap.rstrip(" ").endswith(("{", "[", ","))
    return not (is_title or is_port or is_time or is_function or is_map_entry or first == _SHELL_SCHEME)


def _is_secret_argument(flag: str, word: str) -> bool:
    """Return whether the word after a flag is that flag's secret, and not the next flag, the script or a port."""
    is_port = flag in SHORT_FLAG_NAMES and allow_list.is_number(word) and len(word) <= MAX_PORT_DIGITS
    is_flag = word == "--" or (_FLAG.fullmatch(word) and allow_list.is_word(word))
    is_script = word.endswith(".py") and words.mask_word(word) == word
    return allow_list.is_secret(SHORT_FLAG_NAMES.get(flag, flag)) and not (is_port or is_flag or is_script)


class _Secret(NamedTuple):
    """The place of a secret in a text, and what replaces it."""

    start: int
    end: int
    masked: str


def _find_announced_secret(name: str, text: str, name_end: int) -> _Secret | None:
    """Return the secret that follows a name in the text, if the name announces one."""
    if len(name) > _MAX_NAME_CHARS or "/" in name or name.endswith(".py"):
        return None
    if not allow_list.is_secret(SHORT_FLAG_NAMES.get(name, name)):
        return None
    assignment = _ASSIGNMENT.match(text, name_end)
    if (separator := assignment or _match_argument_separator(name, text, name_end)) is None:
        return None
    start = separator.end()
    if quoted := _QUOTED_VALUE.match(text, start):
        start, end = quoted.span("escaped" if quoted["plain"] is None else "plain")
    elif mask := words.MASK_PATTERN.match(text, start):
        return _Secret(start, mask.end(), mask[0])
    elif text.startswith(("(", "[", "{", "${"), start):
        end = _find_closing_bracket(text, start)
    else:
        may_have_spaces = allow_list.is_password(name) or "cookie" in name.lower()
        pattern = _HEADER_VALUE if assignment and assignment["colon"] and may_have_spaces else _UNQUOTED_VALUE
        value = pattern.match(text, start)
        end = start + len(value[0].rstrip(CLOSING_PUNCTUATION)) if value else start
    secret = text[start:end]
    if allow_list.is_constant(secret) or secret == words.PLACEHOLDER:
        return _Secret(start, end, secret)
    if not assignment and not _is_secret_argument(name, secret.partition("=")[0]):
        return None
    return _Secret(start, end, hide(secret, name))


def _match_argument_separator(name: str, text: str, name_end: int) -> re.Match[str] | None:
    """Match what separates a name from its argument, unless the name is only a word in a sentence."""
    if (separator := _SEPARATOR.match(text, name_end)) is None:
        return None
    is_flag = name.startswith("-") or name.lower() == "bearer"
    is_setting = (name == "login" or _COMPOUND_NAME.fullmatch(name)) and not _SENTENCE_GOES_ON.match(text, name_end)
    is_call = separator[0] == "(" or ("," in separator[0] and name.isupper())
    return separator if is_flag or is_setting or is_call else None


def _find_closing_bracket(text: str, start: int) -> int:
    """Return the position after the bracket that closes the first one from `start`, or the end of the text."""
    depth = 0
    for bracket in re.compile(r"[][(){}]").finditer(text, start):
        depth += 1 if bracket[0] in "([{" else -1
        if not depth:
            return bracket.end()
    return len(text)
