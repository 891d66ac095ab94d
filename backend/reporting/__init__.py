"""Reports as text, JSON and HTML, the log, and the progress line."""

from fusionbackend.reporting import text as text
