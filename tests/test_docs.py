"""Runs the examples in the README and the docs."""

import re
import runpy
import shlex
import shutil

import pytest
from helpers import EXAMPLES, ROOT, cli

import propc
from propc.speclang.prop_syntax import reserved_words

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def assert_prints(output, shown):
    """`...` stands for anything."""
    assert re.fullmatch(".*".join(map(re.escape, shown.strip().split("..."))), output.strip(), re.DOTALL), output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for language, name, block in re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "prop":
            (tmp_path / (name or "block.prop")).write_text(block)
            assert not [str(finding) for finding in propc.load(name or "block.prop").lint()]
        elif language == "csv":
            (tmp_path / name).write_text(block)
        elif language == "python":
            exec(block, names)
        elif language == "console":
            for command, shown in re.findall(r"^\$ propc (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
                assert_prints(cli(*shlex.split(command)).stdout, shown)
        elif language == "sh":
            for command in re.findall(r"&& propc ([^&\n]*)", block):
                assert cli(*shlex.split(command)).exit_code == 0
    for target, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", text):
        linked = (page.parent / (target or page.name)).read_bytes().decode(errors="replace")
        headings = re.findall(r"^#+ (.*)", linked, re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_reserved_words_are_listed():
    listed = (ROOT / "docs" / "language.md").read_text(encoding="utf-8").split("are reserved:")[1].split("##")[0]
    assert set(re.findall(r"`(\w+)`", listed)) == reserved_words()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_bundled_controller_can_be_trained_again(tmp_path):
    runpy.run_path(str(EXAMPLES / "train_controller.py"))["main"](str(tmp_path / "controller.onnx"))
    assert propc.certify(EXAMPLES / "controller.prop", tmp_path / "controller.onnx").certified
