"""Reports as text, JSON and HTML, the log, and the progress line."""
