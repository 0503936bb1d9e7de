import base64
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from helpers import EXAMPLES, ROOT, cli, identity, mlp
from PIL import Image

import propc
from propc.reports.slices import slice_of
from propc.speclang.builder import Box, Outputs

MARKUP = "<script>document.title='run'</script><img src=x onerror=alert(1)> ]]> &amp; -->"
SPEC = f"""input a "<i>m</i>" in [0, 1]
input b in [0, 10] normalized(0, 10)
output y[left, right] "<u>N</u>"
property corner "{MARKUP}\x1b" {{
    require y[left] <= 0.5 or y[right] <= 0.75  # {MARKUP}
    require y[left] <= 2
}}
property tie {{ require value(y[left]) <= value(a) }}
"""
BROWSER = os.environ.get("CHROMIUM") or shutil.which("chromium")


@pytest.fixture
def written(load, tmp_path):
    onnx.save(identity(2), tmp_path / "m.onnx")
    files = [word for kind in ("json", "junit", "html") for word in (f"--{kind}", tmp_path / f"r.{kind}")]
    assert cli("certify", load(SPEC).path, "--model", tmp_path / "m.onnx", *files, "--plot", "b, a").exit_code == 1
    return lambda kind: (tmp_path / f"r.{kind}").read_text(encoding="utf-8")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def keys_of(value):
    if isinstance(value, dict):
        return set(value).union(*map(keys_of, value.values()))
    return set().union(*map(keys_of, value)) if isinstance(value, list) else set()


def test_json_has_the_evidence_and_only_documented_keys(written, tmp_path):
    document = json.loads(written("json"))
    corner, tie = document["properties"]
    violated, proved = corner["requirements"]
    assert (document["version"], document["outcome"], corner["description"]) == (1, "violated", MARKUP + "\x1b")
    assert corner["source"] == SPEC[SPEC.index("property corner") : SPEC.index("\nproperty tie")]
    assert corner["model_sha256"] == {"": hashlib.sha256((tmp_path / "m.onnx").read_bytes()).hexdigest()}
    assert (proved["evidence"], proved["arithmetic"], proved["margin"]) == (
        "checked proof",
        "float32",
        pytest.approx(1),
    )
    a, b = (entry["value"] for entry in violated["counterexample"]["inputs"])
    assert [part["margin"] for part in violated["counterexample"]["failing"]] == pytest.approx([0.5 - a, 0.75 - b / 10])
    assert tie["requirements"][0]["evidence"] == "none" and "over the reals" in tie["requirements"][0]["reason"]
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "reports.md").read_text(encoding="utf-8")))
    assert keys_of(document) - {""} <= documented


def test_junit_fails_whatever_is_not_certified(written):
    root = ElementTree.fromstring(written("junit"))
    assert [root.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert root.find("*/system-out").text.strip() == MARKUP and "<i>m</i>" in root.find(".//failure").text


def test_the_page_keeps_markup_as_text_and_fetches_nothing(written):
    page = Page(written("html"))
    assert page.text.count(MARKUP) == 3 and "a (<i>m</i>)" in page.text
    assert not {"script", "img", "i", "u", "link"} & {tag for tag, _ in page.tags}


def test_a_name_with_markup_stays_text(tmp_path):
    spec = propc.PropertySpec(MARKUP, Outputs()[0] <= 0.5, Box(np.zeros(2), np.ones(2)))
    report = propc.certify(spec, identity(2))
    report.save(junit=tmp_path / "r.xml")
    assert ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("name") == MARKUP
    assert MARKUP in Page(report._repr_html_()).text and report.to_dict()["properties"][0]["name"] == MARKUP


def test_the_slice_shows_where_the_property_fails(load):
    picture = slice_of(propc.certify(load(SPEC), identity(2)).properties[0], ())
    areas = {
        state: sum(side**2 for own, _, _, side in picture.cells if own == state)
        for state in ("proved", "violated", "open")
    }
    assert sum(areas.values()) == 1 and areas["violated"] == 0.5 * 0.25 and areas["open"] < 0.02
    assert all(x + side <= 0.5 or y + side <= 0.75 for state, x, y, side in picture.cells if state == "proved")


def test_a_slice_joins_its_failing_cells_and_proves_a_tie(load):
    text = "input x[2] in [-1, 1]\noutput y[2]\nproperty p { require y[0] >= 0 require y[1] <= 0.5 }"
    report = propc.certify(load(text, arithmetic="real"), mlp([(np.eye(2), [0, 0]), (np.eye(2), [0, 0])]))
    cells = slice_of(report.properties[0], ()).cells
    assert sorted(cell[1:] for cell in cells if cell[0] == "violated") == [(x / 4, 0.75, 0.25) for x in range(4)]
    assert sum(side**2 for state, _, _, side in cells if state == "proved") > 0.7


def image_report(load):
    image = np.random.default_rng(0).uniform(0.2, 0.8, (3, 8, 10))
    text = "data image\ninput x[3, 8, 10]\noutput y\nproperty p { assume abs(x - image) <= 0.1 require y <= 0 }"
    weights = np.where(np.arange(240) < 80, 1.0, -1.0)[None]
    return image, propc.certify(load(text, data={"image": image}), mlp([(weights, -weights @ image.ravel())]))


def test_an_image_counterexample_stands_beside_the_original(load):
    image, report = image_report(load)
    sources = [attributes["src"] for tag, attributes in Page(report._repr_html_()).tags if tag == "img"]
    original, found, _ = (
        np.array(Image.open(io.BytesIO(base64.b64decode(source.split(",")[1])))) for source in sources
    )
    for shown, values in ((original, image), (found, report.counterexample.inputs["x"])):
        assert np.corrcoef(shown.ravel(), values.transpose(1, 2, 0).ravel())[0, 1] > 0.999


def test_an_unknown_input_to_plot_is_named(tmp_path):
    words = EXAMPLES / "controller.prop", "--model", EXAMPLES / "controller.onnx", "--html", tmp_path / "r.html"
    result = cli("certify", *words, "--plot", "x[0],x[7]")
    assert result.exit_code == 2 and "no input `x[7]`" in result.stderr


@pytest.mark.skipif(not BROWSER, reason="there is no `chromium` on the path, and CHROMIUM names none")
def test_the_page_in_a_browser(written, load, tmp_path):
    image_report(load)[1].save(html=tmp_path / "image.html")
    script = """onload = () => {
        const [page, images] = [0, 1].map(k => frames[k].document), cell = page.querySelector("rect.violated");
        document.body.textContent = JSON.stringify({
            title: page.title, text: page.body.innerText, fill: getComputedStyle(cell).fill,
            cell: cell.getBoundingClientRect().width, overflow: page.documentElement.scrollWidth - frames[0].innerWidth,
            images: [...images.images].map(image => [image.naturalWidth, image.naturalHeight]),
        });
    }"""
    frames = "".join(f'<iframe src="{name}" width="420" height="900"></iframe>' for name in ("r.html", "image.html"))
    (tmp_path / "probe.html").write_text(f"<script>{script}</script>{frames}")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (
        hasattr(os, "geteuid") and os.geteuid() == 0
    )
    command = [BROWSER, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    output = subprocess.run(
        [*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    seen = json.loads(Page(output[output.index("<body>") :]).text)
    assert seen["title"] == "propc: violated" and MARKUP in seen["text"]
    assert seen["fill"] == "rgb(200, 67, 27)" and seen["cell"] > 2 and seen["overflow"] <= 0
    assert seen["images"] == [[10, 8]] * 3


def test_every_form_says_what_the_proofs_cover(load, tmp_path):
    report = propc.certify(load(SPEC, arithmetic="real"), identity(2))
    report.save(json=tmp_path / "r.json", junit=tmp_path / "r.xml", html=tmp_path / "r.html")
    assert "real-only" in report.coverage[0]
    assert json.loads((tmp_path / "r.json").read_text())["coverage"] == report.coverage
    passed = [case for case in ElementTree.parse(tmp_path / "r.xml").iter("testcase") if case.find("failure") is None]
    assert passed and all(case.findtext("system-out").splitlines() == report.coverage + report.scope for case in passed)
    assert all(text in Page((tmp_path / "r.html").read_text(encoding="utf-8")).text for text in report.coverage)
