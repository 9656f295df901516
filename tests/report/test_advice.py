"""Memory falls when a bare program follows the advice, word for word."""

from typing import get_args

import pytest
from support import pasting

from ortprobe.report.advice import REMEDIES, advice
from ortprobe.report.memory import Cause, Language

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("remedy", "language"),
    [
        pytest.param(
            remedy,
            language,
            id=f"{remedy.cause}-{remedy.changes[0].name}-{language}",
            marks=pasting.marks(language),
        )
        for remedy in REMEDIES
        for language in remedy.languages
    ],
)
def test_following_a_remedy_halves_the_growth(remedy, language):
    lines = tuple(remedy.lines(language))
    assert any(all(line.code in text for line in lines) for text in advice(remedy.cause, language))
    ignored = pasting.growth(language, remedy.cause)
    assert ignored > 12e6
    assert pasting.growth(language, remedy.cause, lines) < ignored / 2


def test_which_causes_have_no_advice():
    pairs = {(cause, language) for cause in get_args(Cause) for language in get_args(Language)}
    expected = {pair for pair in pairs if pair[0] in ("leak", "application", "unknown")}
    assert {pair for pair in pairs if not advice(*pair)} == expected | {("concurrent-runs", "javascript")}
