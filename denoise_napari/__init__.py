"""The napari plugin. It is a client of the public API, and only `widget` imports Qt."""
