"""Resuming with --skip-existing gives the outputs and the figures of an uninterrupted run."""

import csv
from pathlib import Path

import pytest


def test_resumed_sequence_keeps_finished_files_as_frames(run_json, images):
    for seed in range(4):
        images.save_noisy(f"in/{seed}.png", seed)
    run_json("in -o out --frames joint")
    expected = {path: path.read_bytes() for path in Path("out").iterdir()}
    for name in ("0", "3"):
        Path(f"out/{name}_denoised.png").unlink()
    records = run_json("in -o out --frames joint --skip-existing")
    assert [record["status"] for record in records] == ["done", "skipped", "skipped", "done"]
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == expected


def test_resumed_reports_have_figures_for_skipped_files(run_json, images):
    images.save_noisy("a.png")
    images.save_clean("clean.png")
    (first,) = run_json("a.png --reference clean.png")
    (resumed,) = run_json("a.png --reference clean.png --skip-existing --csv r.csv --html r.html")
    assert resumed["status"] == "skipped"
    for key in ("output", "noise_std", "psnr", "psnr_before", "psnr_before_estimate"):
        assert resumed[key] == first[key] is not None
    (row,) = csv.DictReader(Path("r.csv").read_text().splitlines())
    assert float(row["psnr"]) == pytest.approx(first["psnr"])
    assert "data:image/webp" in Path("r.html").read_text()
