"""report.html: one file that works offline. Its data is compressed in parts, which the page opens as needed."""

from tdyn.report.page.render import render_report

__all__ = ["render_report"]
