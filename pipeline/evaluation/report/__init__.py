"""The report: one HTML file of bounded size that needs no network and runs no script."""

from pipeline.evaluation.report.page import write_report

__all__ = ["write_report"]
