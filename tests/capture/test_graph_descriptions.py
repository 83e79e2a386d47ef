"""The names, settings, locations and element structures that label a graph."""

import collections
import dataclasses
import enum
import functools

import numpy as np
import pytest
import torch
from PIL import Image

from unstall.capture.graph import descriptions
from unstall.capture.graph.structure import ElementStructure, holds_arrays

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Clip:
    frames: object


class Touchy:
    def __getattribute__(self, name):
        raise AssertionError(f"{name} was read")


@pytest.mark.parametrize(
    ("elements", "text", "size"),
    [
        ([{"image": torch.zeros(32, 3, 4, 4, dtype=torch.uint8)}], '{"image": uint8[32,3,4,4]}', 1536),
        ([np.zeros((2, 3)), np.zeros((2, 5))], "float64[2,?]", 64),
        ([(np.float32(1),)], "(float32,)", 4),
        ([["private", b"abc", None]], "[str, bytes[3], None]", 10),
        ([list(range(100))], "[100 x int]", 800),
        ([Pair(1, Clip(np.zeros(2, bool)))], "Pair(left=int, right=Clip(frames=bool[2]))", 10),
        ([dict.fromkeys("abcdefghijklmnopqrstuvwxyz", 1)], "{26 fields}", 208),
        ([np.array([None])], "object[1]", None),
        ([torch.eye(3).to_sparse()], "float32[3,3]", None),
        ([(Touchy(), 1)], "(Touchy, int)", None),
        ([collections.UserDict(ids=np.zeros(3, np.int16))], '{"ids": int16[3]}', 6),
        ([{1: 2.0, (3,): True}], "{int: float, tuple: bool}", 9),
        ([Image.new("RGB", (4, 2))], "Image RGB[2,4]", 24),
        ([[b"a" * size for size in (1, 2, 3, 6, 99)]], "[5 x bytes[1]]", 15),
        ([[1, 2, 3, 4]], "[int, int, int, int]", 32),
        ([[[[[[[[1]]]]]]]], "[[[[[[...]]]]]]", None),
        ([1, "text"], "int", 6),
    ],
)
def test_an_element_s_structure_and_size(elements, text, size):
    structure = ElementStructure()
    for element in elements:
        structure.add(element)
    assert (structure.text, structure.sized_bytes / structure.sized_elements if structure.sized_elements else None) == (
        text,
        size,
    )


def test_an_element_without_end_is_cut_short():
    endless = {}
    endless.update({letter * 1000: endless for letter in "abcdefghij"})
    (structure := ElementStructure()).add(endless)
    assert len(structure.text) <= 400 and structure.text.endswith("...") and not structure.sized_elements


@pytest.mark.parametrize(
    ("element", "expected"),
    [({"x": [np.zeros(2)]}, True), (np.float32(1), False), (np.zeros(2, np.uint32), False), ([1, "text"], False)],
    ids=["nested", "no axis", "random key", "plain values"],
)
def test_a_batch_is_told_by_its_arrays(element, expected):
    assert holds_arrays(element) is expected


class Mode(enum.Enum):
    NEAREST = 1


class Blur:
    def __init__(self, **settings):
        vars(self).update(settings)

    def __call__(self, image):
        return image

    def apply_twice(self, image):
        return image


def resize(image, size):
    return image


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (Blur(), "Blur"),
        (Blur, "Blur"),
        (Blur().__call__, "Blur"),
        (Blur().apply_twice, "Blur.apply_twice"),
        (functools.partial(resize, size=2), "resize"),
        (functools.wraps(resize)(lambda image: image), "resize"),
        (lambda image: image, "lambda"),
        (np.stack, "stack"),
        (sum, "sum"),
    ],
)
def test_a_step_is_named_as_its_user_would(step, name):
    assert descriptions.find_name(step) == name


@pytest.mark.parametrize(
    ("step", "settings"),
    [
        (Blur(size=(224,), p=0.5, flip=True, mode=Mode.NEAREST), "size=(224,), p=0.5, flip=True, mode=nearest"),
        (Blur(path="text", seed=3, epoch=2, _cache=1, table=list(range(5)), password=1234, big=2**64), ""),
        (Blur(**dict.fromkeys("abcdefg", 1)), "a=1, b=1, c=1, d=1, e=1, f=1"),
        (functools.partial(resize, size=[2, np.pi]), "size=(2, 3.14159)"),
        (torch.nn.Upsample(size=8), "size=8"),
    ],
)
def test_only_numeric_settings_are_kept(step, settings):
    assert descriptions.find_settings(step) == settings


def test_a_location_is_the_creation_line_or_else_the_users_code_or_else_the_fallback():
    def first_line(function):
        return f"test_graph_descriptions.py:{function.__code__.co_firstlineno}"

    def remember(step): descriptions.remember_creation_line(step)  # fmt: skip

    blur, layer = Blur(), torch.nn.ReLU()
    assert descriptions.find_location(blur, "fallback.py:1") == first_line(Blur.__call__)
    assert descriptions.find_location(layer, "fallback.py:1") == "fallback.py:1"
    assert descriptions.find_location(layer).startswith("torch/nn/modules/activation.py:")
    remember(layer)
    descriptions.remember_creation_line(layer)
    assert descriptions.find_location(layer, "fallback.py:1") == first_line(remember)


def test_a_function_that_was_pickled_by_value_keeps_its_file():
    namespace = {"__file__": "/project/train.py"}
    exec(compile("\ndef blur(image): pass", "<dynamic-code>", "exec"), namespace)
    assert descriptions.find_location(namespace["blur"]) == "train.py:2"


def test_class_names_become_method_names():
    assert [descriptions.to_snake_case(name) for name in ("_FlatMap", "TFRecord")] == ["flat_map", "tf_record"]
