"""The two papers' tables and figures, regenerated into one page by `make paper`."""
