"""A type checker accepts the right calls in `typed_calls`, and rejects the wrong ones."""

import re
from pathlib import Path

import pytest
from processes import ROOT

CALLS = Path(__file__).with_name("typed_calls.py")


def test_mypy_reports_the_wrong_calls_and_no_others(monkeypatch):
    mypy = pytest.importorskip("mypy.api")
    monkeypatch.chdir(ROOT)
    # With any other option than the project's, mypy drops its cache and reads both frameworks again.
    report, crash, _ = mypy.run([str(CALLS)])
    reported = {int(line) for line in re.findall(r"typed_calls\.py:(\d+): error", report)}
    marked = {number for number, line in enumerate(CALLS.read_text().splitlines(), 1) if line.endswith("  # error")}
    assert marked and reported == marked, report + crash
