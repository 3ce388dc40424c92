"""The quantizer step of a JPEG, recovered from its decoded pixels."""

import io

import numpy as np
import pytest
from PIL import Image

from denoise import denoise_file, estimate_noise
from denoise.core.frame import Frame
from denoise.noise.estimation.jpeg_history import detect_quantizer_step


@pytest.fixture(scope="module")
def photograph():
    return Image.open("sample_images/astronaut.png").crop((0, 0, 256, 256))


def detect_step(pixels):
    return detect_quantizer_step(Frame(np.atleast_3d(pixels)))


def compress_image(image, quality):
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer)


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("quality", [30, 60, 75, 90])
def test_step_matches_the_table_in_either_unit(photograph, mode, quality):
    jpeg = compress_image(photograph.convert(mode), quality)
    expected = pytest.approx(jpeg.quantization[0][3 * 8 + 3], rel=0.2)
    assert detect_step(np.array(jpeg)) == expected
    assert detect_step(np.array(jpeg) / 255) * 255 == expected


def test_other_images_have_no_step(photograph):
    rng = np.random.default_rng(0)
    decoded = np.array(compress_image(photograph, 75))
    rows, columns = np.indices((256, 256))
    images = [
        np.array(photograph.resize((200, 200))),
        rng.normal(decoded, 2).clip(0, 255),
        rng.poisson(3, (256, 256)) + 1,
        40 + 100 * ((rows // 5 + columns // 3) % 2),
        20 + (rows + columns) // 3,
        np.zeros((7, 300)),
    ]
    assert [detect_step(image) for image in images] == [0] * len(images)


def test_decoded_array_has_the_noise_of_its_file(photograph, tmp_path):
    enlarged = np.array(photograph.crop((60, 20, 124, 84)).resize((256, 256)))
    noisy = np.random.default_rng(0).normal(enlarged, 4).clip(0, 255).astype(np.uint8)
    Image.fromarray(noisy).save(jpeg_path := tmp_path / "photo.jpg", quality=75)
    Image.open(jpeg_path).save(png_path := tmp_path / "photo.png")
    expected, actual = (
        denoise_file(path, noise_only=True).noise_std for path in (jpeg_path, png_path)
    )
    assert actual == pytest.approx(expected, rel=0.02)
    assert not estimate_noise(np.array(Image.open(png_path))).is_zero
