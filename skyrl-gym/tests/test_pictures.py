"""Reading pictures as people really save them."""

import functools
import http.server
import io
import pickle
import threading

import numpy as np
import pytest
from PIL import Image, ImageCms

from skyrl_gym.error import DataError, Error
from skyrl_gym.pictures import PictureToken, inline_pictures, model_ids, picture, picture_spans, read_picture

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def halves():
    """Red on the left, and blue on the right."""
    image = Image.new("RGB", (64, 32), BLUE)
    image.paste(RED, (0, 0, 32, 32))
    return image


def colour_at(source, place=(4, 4)):
    return pytest.approx(read_picture(source).pixels().getpixel(place), abs=6)


@pytest.mark.parametrize("opened", [False, True], ids=["file", "Pillow"])
def test_a_photo_comes_out_upright(opened):
    (exif := Image.Exif())[0x0112] = 6  # the camera was turned, so the left is the top
    data = saved(halves(), "JPEG", exif=exif)
    source = Image.open(io.BytesIO(data)) if opened else data
    assert read_picture(source).size == (32, 64) == read_picture(read_picture(source).corrected_url).size
    assert (colour_at(source, (28, 4)), colour_at(source, (4, 60))) == (RED, BLUE)


def with_red_and_blue_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    return saved(halves(), icc_profile=swapped)


@pytest.mark.parametrize(
    ("source", "colour"),
    [
        (saved(halves().convert("CMYK"), "JPEG"), RED),
        (saved(halves().convert("P"), "GIF"), RED),
        (saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), WHITE),
        (saved(Image.new("P", (8, 8)), transparency=0), WHITE),
        (saved(Image.fromarray(np.full((8, 8), 2**15, np.uint16))), (128, 128, 128)),
        (with_red_and_blue_swapped(), BLUE),
        (saved(halves(), icc_profile=b"damaged"), RED),
        (np.asarray(halves()), RED),
    ],
    ids=["CMYK", "palette", "alpha", "transparent palette", "16 bits", "a profile", "a damaged profile", "an array"],
)
def test_its_colours_are_right(source, colour):
    assert colour_at(source) == colour


def test_what_is_refused(tmp_path, monkeypatch):
    cases = {"none of PNG": b"%!PS-Adobe-3.0 EPSF-3.0", "not a file": tmp_path, "a path, bytes": 7}
    cases["limit is 80 million"] = saved(Image.new("1", (9000, 9000)))
    for message, source in cases.items():
        with pytest.raises(DataError, match=message):
            read_picture(source)
    monkeypatch.setattr(picture, "MAX_BYTES", 2**20)
    (tmp_path / "large.bmp").write_bytes(saved(Image.new("RGB", (700, 700)), "BMP"))
    with pytest.raises(DataError, match="large.bmp': it is larger than 1 MiB"):
        read_picture(tmp_path / "large.bmp")


def test_a_url_is_fetched_only_if_that_is_asked_for(tmp_path):
    halves().save(tmp_path / "a.png")
    asked = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *unused):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        try:
            with pytest.raises(DataError, match="fetch_urls"):
                read_picture(url)
            assert inline_pictures(messages) == messages and not asked
            [part] = inline_pictures(messages, fetch=True)[0]["content"]
            assert part["image_url"]["url"] == read_picture(tmp_path / "a.png").url
            with pytest.raises(DataError, match="answers 404"):
                read_picture(url + "x", fetch=True)
        finally:
            server.shutdown()


def test_tokens_tell_pictures_apart_and_keep_them():
    (other := halves()).putpixel((0, 0), (254, 0, 0))
    first, second = (PictureToken(read_picture(each), [7, 8, 7]) for each in (halves(), other))
    assert first != second and first == PictureToken(read_picture(halves()), [7, 8, 7])
    ids = pickle.loads(pickle.dumps([1, *[first] * 6, *[second] * 3, 2]))
    assert model_ids(ids) == [1, *[7, 8, 7] * 3, 2]
    assert [(at, token.picture) for at, token in picture_spans(ids)] == [
        (1, first.picture),
        (4, first.picture),
        (7, second.picture),
    ]
    for broken, message in ((ids[:3], "cut in the middle"), ([*map(int, ids)], "lost their picture")):
        with pytest.raises(Error, match=message):
            [*picture_spans(broken)]
