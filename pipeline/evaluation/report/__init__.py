"""The report: one HTML file of bounded size that needs no network and runs no script."""

from pipeline.evaluation.report.page import REPORT_NAME, write_report

__all__ = ["REPORT_NAME", "write_report"]
