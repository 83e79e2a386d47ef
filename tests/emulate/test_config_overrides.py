"""The grammar of overrides, and the masking of credentials in them."""

import math

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hypothesis import given, settings
from hypothesis import strategies as st

from unstall.common.errors import UsageError
from unstall.common.masking.text import mask_command
from unstall.emulate.config.overrides import parse_override

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50)
NAMES = st.text("abXY_", min_size=1, max_size=4)
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("a1 \\'\",:=[]{}$é", max_size=8)
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3), max_leaves=6
)
TOKENS = [*"01_.e-+a ,[]{}:\\\"'$/=()~\n", "${", "true", "k:"]


def value(text):
    return parse_override(f"++a.b={text}").value.plain()


def written(data, space):
    if isinstance(data, dict):
        return "{" + ",".join(f"{space}{key}{space}:{space}{written(item, space)}" for key, item in data.items()) + "}"
    if isinstance(data, list):
        return "[" + ",".join(space + written(item, space) + space for item in data) + "]"
    if isinstance(data, str):
        return '"' + '\\"'.join(part + "\\" * (len(part) - len(part.rstrip("\\"))) for part in data.split('"')) + '"'
    return "null" if data is None else repr(data)


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ("1_000", 1000),
        ("-7", -7),
        ("007", "007"),
        ("1e-3", 0.001),
        (".5", 0.5),
        ("-INF", -math.inf),
        ("TrUe", True),
        ("NULL", None),
        ("off", "off"),
        ("", ""),
        ("'12'", "12"),
        (" a b ", "a b"),
        (r"a\,b\ ", "a,b "),
        (r"C:\data", r"C:\data"),
        (r'"a\"b\\"', 'a"b\\'),
        ("s3://bucket/données=1", "s3://bucket/données=1"),
        ("x/${oc.env:A,${b}}", "x/${oc.env:A,${b}}"),
        ("[1, [a, 'b,c'], {}]", [1, ["a", "b,c"], {}]),
        ("{mean:0.1, url: http://h:9}", {"mean": 0.1, "url": "http://h:9"}),
    ],
)
def test_values_are_read_as_hydra_reads_them(text, data):
    assert repr(value(text)) == repr(data)


@seeded
@given(
    st.sampled_from(["", "+", "++", "~"]), st.lists(NAMES, min_size=1, max_size=4), VALUES, st.sampled_from(["", " "])
)
def test_what_is_written_is_read_back(prefix, key, data, space):
    override = parse_override(f"{prefix}{'.'.join(key)}={written(data, space)}")
    assert (override.prefix, override.key, repr(override.value.plain())) == (prefix, tuple(key), repr(data))


@seeded
@given(st.text("ab\\()[]{}:=, \t", min_size=1, max_size=8))
def test_escaped_text_needs_no_quotes(text):
    assert value("".join(sign if sign in "ab" else "\\" + sign for sign in text)) == text


@settings(seeded, max_examples=150)
@given(st.lists(st.sampled_from(TOKENS), max_size=10).map("".join))
def test_whatever_hydra_takes_as_one_value_is_read_alike(text):
    try:
        override = OverridesParser.create().parse_override(f"++a.b={text}")
    except HydraException:
        return
    if override.is_sweep_override() or text.lstrip().startswith("~/"):
        with pytest.raises(UsageError):
            value(text)
    else:
        assert repr(value(text)) == repr(override.value())


@settings(seeded, max_examples=150)
@given(st.lists(st.sampled_from(TOKENS), max_size=10).map("".join))
def test_any_value_is_read_or_refused_with_its_place(text):
    try:
        assert parse_override(f"++a.b={text}").key == ("a", "b")
    except UsageError as error:
        assert str(error).startswith("Override ++a.b: ")


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("unet3d", "not an override"),
        ("+++a=1", "not an override"),
        ("a..b=1", "not an override"),
        ("a=1,2", "sweep"),
        ("a=range(1,3)", "sweep"),
        ("--multirun", "sweep"),
        ("a=[1,2", "a comma or ]"),
        ("a={b}", "KEY:VALUE"),
        ("a={b:1,b:2}", "twice"),
        ("a='b", "quote"),
        ("a=~/data", "HOME"),
        pytest.param("a=" + "[" * 5000, "nested", id="deep"),
        pytest.param("a=" + "b" * 70_000, "65,536", id="long"),
    ],
)
def test_a_malformed_override_is_refused(argument, cause):
    with pytest.raises(UsageError, match=cause):
        parse_override(argument)


def masked(override):
    return mask_command([override], lenient=True)[0]


@seeded
@given(st.text("Z ,}{:='\"\\", max_size=8), st.sampled_from(["access_key_id", "secret_access_key"]))
def test_a_credential_is_masked_and_its_neighbours_are_kept(text, name):
    secret, hidden = written(f"Z{text}Z", ""), written("***", "")
    assert masked(f"++a.{name}={secret}") == f"++a.{name}=***"
    assert masked(f"++a={{x:{{{name}: {secret},region:eu}}}}") == f"++a={{x:{{{name}: {hidden},region:eu}}}}"


def test_bare_credentials_and_passwords_in_urls_are_masked():
    assert (
        masked(r"a={access_key_id:Z\,Z,secret_access_key:${oc.env:K,Z}}")
        == "a={access_key_id:***,secret_access_key:***}"
    )
    assert masked("a=https://me:Z@host/") == "a=https://***@host/"
    assert masked("++workload.train.epochs=3") == "++workload.train.epochs=3"
