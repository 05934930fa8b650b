"""Keep the names by which the first release pickled its reports, so that those still load."""

from taut.report.reports import ModuleReport, Report

__all__ = ["ModuleReport", "Report"]
