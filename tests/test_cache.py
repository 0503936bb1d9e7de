"""The cache of machine code and of parser tables."""

import numpy as np
import pytest
from helpers import EXAMPLES
from lark import Lark

from propc.runtime.bounds.jit import jit
from propc.runtime.native import loop
from propc.speclang import cache
from propc.speclang.parsing import grammar


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return cache.user_cache_path("propc")


def source():
    from propc.runtime.native.building import compiled

    @compiled
    def add_scaled(pair, factor, count):
        for row in range(count):
            pair[1][row] += factor * pair[0][row, 1]

    return add_scaled


def test_a_loop_is_compiled_once_and_again_if_its_file_is_damaged(folder):
    sums, stamps = np.zeros(3), []
    for is_damaged in (False, True, False):
        loop.Loop(source, [])((np.arange(6, dtype=np.int8).reshape(3, 2), sums), -0.5, 2)
        (file,) = folder.iterdir()
        stamps.append(file.stat().st_mtime_ns)
        if is_damaged:
            file.write_bytes(file.read_bytes()[:-1])
    assert sums.tolist() == [-1.5, -4.5, 0] and stamps[0] == stamps[1] < stamps[2]


def test_tables_are_built_once_and_again_if_their_file_is_damaged(folder):
    text = (EXAMPLES / "acasxu.prop").read_text(encoding="utf-8")
    expected = Lark.open_from_package("propc.grammars", "prop.lark", parser="lalr", lexer="basic").parse(text)
    stamps = []
    for is_damaged in (False, True, False):
        assert grammar.__wrapped__("prop.lark", ("start",)).parse(text) == expected
        (file,) = folder.iterdir()
        stamps.append(file.stat().st_mtime_ns)
        if is_damaged:
            file.write_bytes(file.read_bytes().replace(b'"assume"', b'"assure"'))
    assert stamps[0] == stamps[1] < stamps[2]


@pytest.mark.parametrize("has_home", [False, True])
def test_nothing_needs_a_cache_folder(folder, monkeypatch, has_home):
    def no_home(name):
        raise RuntimeError("could not determine the home directory")

    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.write_text("A file is in the way.")
    if not has_home:
        monkeypatch.setattr(cache, "user_cache_path", no_home)
    assert grammar.__wrapped__("prop.lark", ("start",)).parse("input x").children[0].data == "declaration"
    loop.Loop(source, [])((np.ones((1, 2)), sums := np.zeros(1)), 3.0, 1)
    assert sums.tolist() == [3]


def test_training_compiles_a_loop_that_numba_cannot_cache():
    assert jit()(eval("lambda number: 2 * number"))(21) == 42  # It has no file for a cache to stand beside.
