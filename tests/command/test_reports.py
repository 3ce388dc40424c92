"""CSV, terminal and HTML reports. The HTML page is tested in a real browser."""

import base64
import csv
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image

from experiments.simulation.stains import simulate_stains

UNSAFE_NAMES = [
    "=HYPERLINK(1+1).png",
    "-2+3.png",
    '<img src=x onerror="document.title=1">{{7*7}}.png',
    'a,"b"\nc\x1b[2J\u202e.png',
    os.fsdecode(b"caf\xe9.png"),
    "夜 空.png",
]
ESCAPED_NAMES = [
    *UNSAFE_NAMES[:3],
    'a,"b"\\nc\\x1b[2J\\u202e.png',
    "caf\\udce9.png",
    UNSAFE_NAMES[5],
]


@pytest.fixture
def unsafe_arguments(images):
    for name in UNSAFE_NAMES:
        images.save_noisy(name)
    return ["--sigma", "10", "--", *UNSAFE_NAMES]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=flags)


def test_unsafe_names_are_escaped_in_terminal(run_cli, unsafe_arguments):
    stdout = run_cli(unsafe_arguments).out
    headings = [line.split(" -> ")[0] for line in stdout.splitlines() if " -> " in line]
    assert headings == ESCAPED_NAMES


def test_json_preserves_unsafe_names(run_cli, unsafe_arguments):
    lines = run_cli(["--json", *unsafe_arguments]).out.splitlines()
    assert [json.loads(line)["input"] for line in lines] == UNSAFE_NAMES


def test_unsafe_names_are_escaped_in_csv(run_cli, unsafe_arguments):
    run_cli(["--csv", "table.csv", *unsafe_arguments])
    with Path("table.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["input"] for row in rows] == [
        "'" + ESCAPED_NAMES[0],
        "'" + ESCAPED_NAMES[1],
        *ESCAPED_NAMES[2:],
    ]
    assert rows[0]["output"].startswith("'=")
    assert float(rows[0]["sigma"]) == 10


def open_page(browser, name, **options):
    browser_page = browser.new_page(**options)
    browser_page.goto(Path(name).absolute().as_uri())
    return browser_page


def decode_webp(webp):
    return imagecodecs.webp_decode(webp)


def read_canvas(canvas):
    """Return the RGB pixels of `canvas`, after any pending blend."""
    url = canvas.evaluate(
        "async (canvas) => { await new Promise(setTimeout); return canvas.toDataURL() }"
    )
    return imagecodecs.png_decode(base64.b64decode(url.partition(",")[2]))[..., :3].astype(int)


def read_page_image(name, layer):
    """Return the last image of class `layer` in the HTML file `name`."""
    page = Path(name).read_text(encoding="utf-8")
    return decode_webp(
        base64.b64decode(re.findall(rf'class="{layer}" alt.*?base64,([^"]+)', page)[-1])
    )


def test_page_is_self_contained_and_slider_switches_images(
    run_cli, images, unsafe_arguments, browser
):
    assert run_cli(["--html", "page.html", *unsafe_arguments, "absent<b>.png"]).status == 1
    browser_page, requests, errors = browser.new_page(), [], []
    browser_page.on("request", lambda request: requests.append(request.url))
    browser_page.on("pageerror", lambda error: errors.append(error))
    browser_page.goto(Path("page.html").absolute().as_uri())
    assert browser_page.locator("tbody td:first-child").all_text_contents() == [
        *ESCAPED_NAMES,
        "absent<b>.png",
    ]
    assert browser_page.title() == "Denoising report"
    assert [url for url in requests if not url.startswith("data:")] == [browser_page.url]
    assert (
        browser_page.locator("img.residual").count()
        == browser_page.locator("polyline").count()
        == len(UNSAFE_NAMES)
    )

    slider = browser_page.locator(".picture").first
    interior = np.s_[2:-2, 12:-12]  # clear of the divider at either end
    for x, name in [(79, UNSAFE_NAMES[0]), (0, UNSAFE_NAMES[0].replace(".png", "_denoised.png"))]:
        slider.click(position={"x": x, "y": 30})
        screenshot = imagecodecs.png_decode(slider.screenshot())[..., 0]
        top = min(range(2), key=lambda row: np.std(screenshot[row:][:63] - images.load(name)[:63]))
        assert (screenshot[top:][:64, :80][interior] == images.load(name)[interior]).all()
    assert errors == []


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_page_applies_exif_orientation(run_cli, images, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(images.save_noisy("plain.png")).save(name, exif=exif)
    assert run_cli(f"{name} --sigma 10 --effort fast --html page.html").status == 0
    first_image = re.search(r'base64,([^"]+)', Path("page.html").read_text(encoding="utf-8"))[1]
    assert decode_webp(base64.b64decode(first_image)).shape[:2] == (80, 64)


def test_page_fits_a_phone_and_steps_through_frames(run_cli, images, browser):
    stack = np.stack([images.save_noisy(f"{index}.png", index, (64, 500)) for index in range(3)])
    images.save("stack.tif", stack, photometric="minisblack")
    images.save_noisy("wide.png", shape=(200, 900))
    arguments = "stack.tif wide.png --sigma 10 --effort fast --frames independent --html p.html"
    assert run_cli(arguments).status == 0
    browser_page = open_page(
        browser, "p.html", viewport={"width": 360, "height": 740}, has_touch=True, is_mobile=True
    )
    assert browser_page.evaluate("document.documentElement.scrollWidth") == 360
    assert browser_page.locator(".overview img.after").bounding_box()["width"] <= 360
    expect = pytest.importorskip("playwright.sync_api").expect
    expect(browser_page.locator(".crop .split").first).to_have_css("opacity", "1")
    section = browser_page.locator("section").first
    assert section.get_by_role("slider", name="Chroma").count() == 0
    assert section.locator(".stepper output").text_content() == "2"
    section.get_by_role("slider", name="Luma").fill("0")
    section.get_by_role("slider", name="Frame").press("ArrowRight")
    assert section.locator(".stepper output").text_content() == "3"
    canvas = section.locator("canvas:visible")
    assert canvas.bounding_box()["width"] == 500
    assert (read_canvas(canvas)[..., 0] == stack[2]).all()
    section.get_by_label("Residual").check()
    assert section.locator(":is(img, canvas):visible").get_attribute("class") == "residual"


def test_page_shows_the_written_uncertainty_on_its_scale(run_cli, images, browser):
    images.save_noisy("a.png")
    assert run_cli("a.png --sigma 10 --effort fast --uncertainty u.tif --html p.html").status == 0
    browser_page = open_page(browser, "p.html")
    browser_page.get_by_role("radio", name="Uncertainty").check()
    assert browser_page.locator("img:visible").get_attribute("class") == "uncertainty"
    span = float(browser_page.locator("p.uncertainty:visible").text_content().split()[-1])
    scale = imagecodecs.png_decode(browser_page.locator(".scale").screenshot())[5, :, :3]
    colors = read_page_image("p.html", "uncertainty").astype(int)
    positions = np.abs((colors[..., None, :] - scale) @ [0.3, 0.59, 0.11]).argmin(axis=2)
    errors = span * positions / len(scale) - images.load("u.tif")
    assert np.abs(errors).mean() < 0.03 * span < images.load("u.tif").std() / 2


def save_color_scene(images, name, kind):
    """Save a noisy scene as 8-bit RGB, with hot pixels, as dark 16-bit RGB, or as a mosaic."""
    rng = np.random.default_rng(0)
    shape = (48, 720) if kind == "wide" else (64, 80)
    pixels = images.make_scene(*shape)[..., None] * [1, 0.8, 0.6] + rng.normal(0, 10, (*shape, 3))
    if kind == "stains":
        pixels = 10 * np.moveaxis(rng.normal(simulate_stains(5, 3, 96).clean), 0, 2) - 120
    if kind == "hot":
        pixels[8::16, 8::16, 2] = 250
    if kind == "mosaic":
        rows, columns = np.indices((*shape, 1))[:2] % 2
        pixels = np.take_along_axis(pixels, rows + columns, axis=2)[..., 0]
    if kind == "dark":  # a bright patch makes the stretch nonlinear
        pixels[:6, :6], pixels[-6:, :6] = 2000, 0
        return images.save(name, np.rint(pixels.clip(0)).astype(np.uint16))
    return images.save(name, np.rint(pixels.clip(0, 255)).astype(np.uint8))


@pytest.mark.parametrize(
    ("kind", "options", "sliders"),
    [
        ("stains", "--strength 0.8", {"Luma": "0.3"}),
        ("rgb", "", {"Luma": "0.4", "Chroma": "0.8"}),
        ("wide", "--luma 0 --strength 0.5", {"Luma": "0.7"}),
        ("rgb", "--chroma 2 --crop 40x30+20+18", {"Luma": "0.3"}),
        ("hot", "--hot-pixels", {"Luma": "0.2", "Chroma": "0.1"}),
        ("dark", "--dtype uint16", {"Luma": "0.5", "Chroma": "0.2"}),
        ("mosaic", "--mosaic RGGB --chroma 0.5", {"Luma": "0.2", "Chroma": "0.9"}),
    ],
)
def test_sliders_show_the_result_of_the_displayed_command(
    run_cli, images, browser, kind, options, sliders
):
    save_color_scene(images, "a.png", kind)
    assert run_cli(f"a.png --sigma 10 --effort fast {options} --html p.html").status == 0
    browser_page = open_page(browser, "p.html")
    assert browser_page.locator(".strength").count() == (1 if kind == "stains" else 2)
    for name, value in sliders.items():
        browser_page.get_by_role("slider", name=name).fill(value)
    blended = read_canvas(browser_page.locator(".crop").last.locator("canvas"))

    _, *arguments = shlex.split(browser_page.locator("code").text_content())
    assert run_cli(arguments).status == 0
    # The page of a skipped file shows its existing output, with the same display transform.
    assert run_cli([*arguments, "--skip-existing", "--html", "skipped.html"]).status == 0
    expected = read_page_image("skipped.html", "after")
    if kind == "wide":  # its crops depend on the result, so take the caption's
        caption = browser_page.locator(".crop figcaption").last.text_content()
        x, y = map(int, re.search(r"x (\d+), y (\d+)", caption).groups())
        expected = images.load("a_denoised.png")[y:, x:][: len(blended), : blended.shape[1]]
    errors = np.abs(blended - expected)
    if kind in ("wide", "mosaic"):
        # A crop that is denoised again has other tiles, and a mosaic keeps its brightest samples.
        assert np.mean(errors**2) < 1
    else:
        assert errors.max() <= 1
    assert np.abs(read_page_image("p.html", "after") - blended).max() > 5


def test_channels_are_denoised_again_within_the_mask(run_cli, images):
    stack = np.stack([images.save_noisy(f"{index}.png", index) for index in range(4)])
    images.save("a.tif", stack, photometric="minisblack")
    mask = np.zeros((2, 64, 80), np.uint8)
    mask[0, :, :40] = mask[1, :, 40:] = 1
    images.save("mask.tif", mask, photometric="minisblack")
    arguments = "a.tif --axes T2C2YX --mask mask.tif --sigma 10 --frames independent"
    assert run_cli(f"{arguments} --strength 0.5 --html p.html").status == 0
    assert run_cli(f"{arguments} -o full.tif").status == 0
    expected = images.load("full.tif").reshape(stack.shape)[-1].astype(int)
    assert np.abs(read_page_image("p.html", "after")[..., 0] - expected).max() <= 1


def test_displayed_commands_survive_a_shell(run_cli, images, browser):
    names = [*UNSAFE_NAMES, "it's $HOME `x` !\\.png", "'\\\t1.png", "<code>&amp;.png"]
    for name in names:
        images.save_noisy(name, shape=(16, 16))
    assert run_cli(["--html", "p.html", "--sigma", "10", "--", *names]).status == 0
    commands = open_page(browser, "p.html").locator("code").all_text_contents()
    script = "\n".join(['denoise() { printf "%s\\0" "$@"; }', *commands])
    words = subprocess.check_output(["bash", "-c", script], stdin=subprocess.DEVNULL)
    paths = [f"./{name}" if name.startswith("-") else name for name in names]
    assert os.fsdecode(words).split("\0")[:-1] == [
        word
        for path in paths
        for word in (path, "--sigma", "10.0", "--output", path[:-4] + "_denoised.png", "--force")
    ]


def test_sequence_has_one_command_and_sliders_up_to_its_strength(run_cli, images, browser):
    for index in range(3):
        images.save_noisy(f"in/{index}.png", index)
    arguments = "in --sigma 10 --effort fast --frames joint --luma 0.5 -o out/ --html p.html"
    assert run_cli(arguments).status == 0
    section = open_page(browser, "p.html").locator("section").last
    assert section.get_by_role("slider", name="Luma").get_attribute("max") == "0.5"
    section.get_by_role("slider", name="Luma").fill("0.2")
    blended = read_canvas(section.locator("canvas"))[..., 0]
    assert run_cli(shlex.split(section.locator("code").text_content())[1:]).status == 0
    assert np.abs(blended - images.load("out/2_denoised.png")).max() <= 1
