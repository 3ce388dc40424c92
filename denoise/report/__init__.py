"""Per-file reports, as text, JSON, CSV, HTML and plots."""
