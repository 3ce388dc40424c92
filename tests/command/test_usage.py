"""Help text, usage errors and invalid files: one-line errors, exit statuses and no output."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from denoise_cli.command import command


def test_help_lists_every_option_within_size_limit(run_cli):
    result = run_cli("--help")
    lines = result.out.splitlines()
    assert result.status == 0
    assert len(lines) <= len(command.params) + 15  # one line each, plus headings and examples
    assert max(map(len, lines)) <= 80
    names = {name for option in command.params for name in option.opts if name.startswith("-")}
    assert {name for name in names if name not in result.out} == set()
    assert "FITS's GAIN" in result.out


def test_help_does_not_import_numpy():
    script = (
        "import sys, denoise_cli.main as m; m.invoke_cli(['-h']); sys.exit('numpy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("", "IMAGE"),
        ("a.png --sigma -1", "sigma"),
        ("a.png --sigma nan", "sigma"),
        ("a.png --sigma ten", "sigma"),
        ("a.png --offset 5", "gain"),
        ("a.png --method magic", "priorfree"),
        ("a.png --threads 0", "threads"),
        ("a.png --peak 0", "peak"),
        ("a.png --strength inf", "strength"),
        ("a.png --add-noise", "--sigma"),
        ("a.png --seed 0", "--add-noise"),
        ("a.png --save-noisy n.tif", "--add-noise"),
        ("a.png --method threshold --oracle", "--reference"),
        ("a.png --sigma 5 --add-noise --reference b.png", "incompatible"),
        ("a.png --noise-only -o c.png", "incompatible"),
        ("a.png --plot plot.doc", ".svg"),
        ("a.png --output=", "empty"),
        ("a.png b.png -o c.png", "directory"),
        ("a.png b.png -o -", "directory"),
        ("a.png -", "only"),
        ("a.png -o c.tif --residual c.tif", "c.tif"),
        ("a.png --csv r --html r", "both"),
    ],
)
def test_usage_error_exits_2_without_writing(
    run_cli, images, snapshot_files, arguments, expected_message
):
    images.save_noisy("a.png")
    images.save_noisy("b.png")
    before = snapshot_files()
    result = run_cli(arguments)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert expected_message in result.err
    assert snapshot_files() == before


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("absent.png", "absent.png"),
        ("words.png", "words.png"),
        ("a.png --reference small.png", "same size"),
        ("a.png --reference deep.png", "same units"),
        ("a.png --reference absent.png", "absent.png"),
        ("a.png -o nowhere/out.png", "nowhere"),
        ("empty", "no images"),
    ],
)
def test_invalid_file_exits_1_without_writing(
    run_cli, images, snapshot_files, arguments, expected_message
):
    images.save("deep.png", 257 * images.save_noisy("a.png").astype("uint16"))
    images.save_clean("small.png", (20, 30))
    Path("words.png").write_text("not an image")
    Path("empty").mkdir()
    before = snapshot_files()
    result = run_cli(arguments)
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert expected_message in result.err
    assert "unexpected" not in result.err
    assert snapshot_files() == before


OUTPUT_OPTIONS = ["-o", "--csv", "--html", "--plot", "--residual", "--add-noise --save-noisy"]


@pytest.mark.parametrize("option", OUTPUT_OPTIONS)
def test_existing_file_is_replaced_only_with_force(run_cli, images, snapshot_files, option):
    images.save_noisy("a.png")
    Path("old.png").write_text("existing content")
    before = snapshot_files()
    assert run_cli(f"a.png --sigma 10 {option} old.png").status == 1
    assert snapshot_files() == before
    assert run_cli(f"a.png --sigma 10 {option} old.png -f").status == 0
    assert snapshot_files()["old.png"] != b"existing content"


@pytest.mark.parametrize("option", OUTPUT_OPTIONS)
@pytest.mark.parametrize("alias", ["a.png", "soft.png", "hard.png", "./here/a.png"])
def test_input_is_never_replaced(run_cli, images, snapshot_files, option, alias):
    images.save_noisy("a.png")
    Path("soft.png").symlink_to("a.png")
    Path("here").symlink_to(".")
    os.link("a.png", "hard.png")
    before = snapshot_files()
    result = run_cli(f"a.png --sigma 10 -f {option} {alias}")
    assert result.status == 2
    assert "never replaced" in result.err
    assert snapshot_files() == before


def test_reference_is_never_replaced(run_cli, images):
    images.save_noisy("a.png")
    images.save_clean("clean.png")
    assert run_cli("a.png --reference clean.png -f -o clean.png").status == 2
