"""Every page's Python runs from top to bottom, and prints what its comments say."""

import re

import jax
import matplotlib.pyplot as plt
import pytest

import jppl
from support import ROOT

PAGES = {p.name: p for p in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def extract_code(name):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", read_page(name), re.S | re.M))


def read_page(name):
    return PAGES[name].read_text("utf-8")


@pytest.mark.parametrize("name", [name for name in PAGES if extract_code(name)])
def test_snippets(name, capsys, tmp_path, monkeypatch):
    code = extract_code(name)
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"):  # As a reader has it, and as Optax needs it.
        exec(compile(code, name, "exec", dont_inherit=True), {"__name__": "__main__"})
    plt.close("all")
    documented = re.findall(r"^ *print\(.*\)  # (.*)$", code, re.M)
    pattern = "".join(re.escape(line).replace(r"\.\.\.", ".*") + "\n" for line in documented)
    printed = capsys.readouterr().out
    assert documented and re.fullmatch(pattern, printed), printed


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    links = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", read_page(name))
    assert [link for link in links if not (PAGES[name].parent / link).exists()] == []


def test_the_reference_names_everything():
    assert [name for name in jppl.__all__ if name not in read_page("reference.md")] == []
