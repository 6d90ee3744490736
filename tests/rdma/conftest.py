"""A run in the guest is long, so each failure is shown at once."""

import pytest


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:
        print("", report.longreprtext, *(text for _, text in report.sections), sep="\n")
