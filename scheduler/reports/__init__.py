"""The timing log, and the reports that are built from it and a graph."""

from lahar.scheduler.reports.measurements import Measurements
from lahar.scheduler.reports.reading import read_graph
from lahar.scheduler.reports.report import build_report
from lahar.scheduler.reports.runs import read_run, write_reports
from lahar.scheduler.reports.terminal import analysis_summary, summary
from lahar.scheduler.reports.timing_log import TimingLog, read_timing_log

__all__ = [
    "Measurements",
    "TimingLog",
    "analysis_summary",
    "build_report",
    "read_graph",
    "read_run",
    "read_timing_log",
    "summary",
    "write_reports",
]
