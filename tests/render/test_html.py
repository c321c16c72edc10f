import os
import re
import shutil
import subprocess

import onnx
import pytest
from support.models import parse

import onnxfit
from onnxfit.render import html

HOSTILE = '"><img src=x onerror="document.title=1"></title><script>alert(1)</script>{{7*7}}'


@pytest.fixture(scope="module")
def page():
    text = """g (float[1,64,64,3] x) => (float[1,2,60,60] y) {
        t = Transpose <perm = [0,3,1,2]> (x)  a = Conv (t, $v)  b = Conv (a, $w)  y = Erf (b) }"""
    model = parse(text, v=(32, 3, 3, 3), w=(2, 32, 3, 3))
    for index, node in enumerate(model.graph.node):
        node.name = f"{HOSTILE}{index}"
    return html.page(onnxfit.optimize(model, target="nnapi", memory_budget="300KiB").report, HOSTILE)


def test_the_page_has_every_part_and_fetches_nothing(page):
    for part in ("memory", "regions", "graph", "transposes", "passes", "verification"):
        assert f'id="{part}"' in page
    assert "budget 300.0 KiB" in page
    assert "nnapi has no Erf" in page
    assert not re.search(r"https?:|<script|<img|<link|url\(", page)


def test_thousands_of_nodes_wrap_down_the_page():
    model = parse("g (float[2] t0) => (float[2] t3000) { t3000 = Sin (t0) }")
    del model.graph.node[:]
    model.graph.node.extend(
        onnx.helper.make_node("Sin" if i % 50 else "Erf", [f"t{i}"], [f"t{i + 1}"]) for i in range(3000)
    )
    text = html.page(onnxfit.inspect(model, target="nnapi").report, "long")
    corners = set(re.findall(r'<rect class="(?:cpu|p\d)" x="([\d.]+)" y="([\d.]+)"', text))
    assert len(corners) == 3000
    assert max(float(x) for x, _ in corners) < 900


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_in_a_browser_names_stay_text(page, tmp_path):
    (tmp_path / "page.html").write_text(page, encoding="utf-8")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
        "--no-first-run",
    ]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
        (tmp_path / "page.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert (dom.count("<svg"), "<img" in dom, "<script" in dom) == (2, False, False)
    assert "&lt;script&gt;alert(1)&lt;/script&gt;{{7*7}}</h1>" in dom
