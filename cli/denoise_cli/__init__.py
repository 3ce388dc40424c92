"""The `denoise` command, which parses options and prints reports."""
