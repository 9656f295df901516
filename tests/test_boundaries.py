"""The boundaries of the layers that import-linter cannot see. pyproject.toml has the others."""

import ast
import os
import re

import pytest
from support.build import ROOT

PACKAGE = ROOT / "ortprobe"


def texts(file):
    """The strings in a file's code, without its docstrings."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    constants = (node for node in nodes if isinstance(node, ast.Constant) and id(node) not in docstrings)
    return [os.fsdecode(node.value) for node in constants if isinstance(node.value, str | bytes)]


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [(r"(?<!\w)/(proc|sys)/", {"system"}), (r"\x7fELF", {"system"})],
    ids=["Linux", "ELF"],
)
def test_one_layer_knows(pattern, layers):
    knowing = [
        file for file in PACKAGE.rglob("*.py") if any(re.search(pattern, text) for text in texts(file))
    ]
    assert {file.relative_to(PACKAGE).parts[0] for file in knowing} == layers


def test_the_judge_has_no_sentence():
    found = [text for file in (PACKAGE / "judge").glob("*.py") for text in texts(file)]
    assert found and [text for text in found if re.search(r"[a-z]+ [a-z]+ [a-z]+", text)] == []
