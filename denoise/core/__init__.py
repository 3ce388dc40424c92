"""The `Image` type, which files and arrays both produce, and operations on its axes."""
