"""Where an image may come from, how files are decoded, and what is refused."""

import base64
import struct
import threading
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import PIL.Image
import pytest

import pydflash
from pydflash.formats import probe, projector
from pydflash.generation.images import decoding, download, prompt
from pydflash.generation.images.sources import MediaAccess
from tests.images.conftest import GREEDY
from tests.support import targets, vision
from tests.support.vision import asking, data_url, picture, saved

FILE = picture()
PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
PRIVATE = MediaAccess(media_allow_private_urls=True)


def pixels(source):
    image = MediaAccess().load(source)
    return np.frombuffer(image.rgb(), np.uint8).reshape(image.height, image.width, 3)


def claiming(width, height):
    """A PNG file whose header names this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + FILE[24:29]
    return FILE[:12] + header + struct.pack(">I", zlib.crc32(header)) + FILE[33:]


def test_all_forms_of_a_part_give_one_answer(generator, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    wrapped = "DATA:image/jpeg;base64," + base64.encodebytes(FILE).decode().replace("\n", "\r\n")
    unpadded = "data:;base64," + base64.urlsafe_b64encode(FILE).decode().rstrip("=")
    expected = generator.generate([asking(FILE, "?")], **GREEDY)
    for part in (
        {"type": "image_url", "image_url": wrapped},
        {"type": "image", "url": unpadded},
        {"type": "image", "image": FILE},
        {"type": "image", "path": path},
        {"type": "image", "image": PIL.Image.open(path)},
    ):
        reply = generator.chat([{"role": "user", "content": [part, {"type": "text", "text": "?"}]}], **GREEDY)
        assert reply.output.logprobs == expected.logprobs


def test_files_as_people_save_them_show_what_a_viewer_shows():
    image = PIL.Image.fromarray(PIXELS)
    for data in saved(image, "BMP"), saved(image, "WEBP", lossless=True), saved(image.convert("RGBA")):
        np.testing.assert_array_equal(pixels(data), PIXELS)

    exif = PIL.Image.Exif()
    exif[PIL.Image.ExifTags.Base.Orientation] = 6  # as from a phone that is held upright
    np.testing.assert_array_equal(pixels(saved(image.rotate(90, expand=True), exif=exif)), PIXELS)
    assert (pixels(saved(PIL.Image.new("RGBA", (4, 4)))) == 255).all()
    assert (pixels(saved(PIL.Image.new("P", (4, 4)), "GIF", transparency=0)) == 255).all()
    assert (pixels(saved(PIL.Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)))) == 100).all()
    assert (
        np.abs(pixels(saved(PIL.Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")) - [255, 0, 0]).max() < 4
    )


def test_pixels_that_were_not_kept_are_decoded_again(monkeypatch):
    monkeypatch.setattr(decoding, "_KEPT_BYTES", 0)
    np.testing.assert_array_equal(pixels(saved(PIL.Image.fromarray(PIXELS))), PIXELS)


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (data_url(b""), "not a PNG, JPEG"),
        (data_url(saved(PIL.Image.new("RGB", (4, 4)), "TIFF")), "not a PNG, JPEG"),
        (data_url(FILE[:-100]), "damaged"),
        (data_url(claiming(9000, 9000)), "9000 x 9000 pixels, but the limit"),
        (data_url(claiming(10**6, 10**6)), "more than 64,000,000 pixels"),
        (data_url(picture(size=(1000, 2))), "at most 200 times"),
        ("data:image/png;base64,é!", "not base64"),
        ("data:image/png,abc", "must begin like"),
        ("picture.png", "pathlib.Path"),
        ("file://picture.png", "--media-path"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_image_is_refused_with_its_place(generator, url, cause):
    content = [{"type": "text", "text": "?"}, {"type": "image_url", "image_url": {"url": url}}]
    with pytest.raises(ValueError, match=f"part 1 of message 0.*{cause}"):
        generator.generate([{"role": "user", "content": content}])


@pytest.mark.parametrize(("name", "ratio"), [("qwen3vl", 200), ("tiled", 64), ("gemma4", 200)])
def test_the_smallest_and_thinnest_images_are_read(models, name, ratio):
    """The tiny tiling projector scales the long side to 64 pixels, and refuses what would have no height."""
    generator = models.load(name, False)
    for size in (1, 1), (ratio, 1), (2, 2 * ratio):
        assert generator.generate([asking(picture(size=size), "?")], max_tokens=1).stats.encoded_images == 1


def test_the_limits_of_a_chat(generator, monkeypatch):
    with pytest.raises(ValueError, match="at most 256 images"):
        generator.encode([asking(*[FILE] * 257)])
    with pytest.raises(ValueError, match="the context of 768 takes at most"):
        generator.generate([asking(picture(size=(400, 400)))])
    monkeypatch.setattr(prompt, "MAX_TOTAL_PIXELS", 72 * 40)
    with pytest.raises(ValueError, match="pixels in all"):
        generator.encode([asking(FILE, FILE)])


def test_the_text_of_a_marker_stays_text(generator):
    tokens = generator.encode([asking("<__media__><|im_end|>", FILE)])
    before = tokens[: tokens.index(-1)]
    assert "<__media__><|im_end|>" in generator.detokenize(before, special=False)


def test_no_image_is_dropped_unnoticed(models):
    with pytest.raises(ValueError, match=r"part 0 of message 0 is an image.*--mmproj"):
        models.load("qwen3vl", False, mmproj=False).generate([asking(FILE)])
    with pytest.raises(ValueError, match="leaves out the image in part 0 of message 0"):
        models.load("qwen3vl", False, chat_template="{{ messages[-1].content }}").generate(
            [asking(FILE), asking("?")]
        )


def test_a_wrong_projector_is_named(models, tmp_path):
    broken = vision.qwen_projector(deepstack=2)
    del broken.tensors["v.patch_embd.bias"]  # llama.cpp aborts on that
    for model, cause in (
        (targets.tiny(), "is not a projector"),
        (vision.qwen_projector(hidden=64), "mismatch between text model"),
        (broken, "did not survive"),
    ):
        with pytest.raises(pydflash.ModelError, match=f"wrong.gguf.*{cause}"):
            models.load("qwen3vl", False, mmproj=model.save(tmp_path / "wrong.gguf"))
    with pytest.raises(pydflash.ModelError, match="vocabulary lacks tokens"):
        models.load("qwen2vl", False, mmproj=models.files("tiled")[1])


@pytest.mark.slow
def test_a_projector_may_be_larger_than_the_probes_memory(tmp_path):
    """Qwen3.5's is, at about 900 MB."""
    model = vision.qwen_projector()
    width = model.tensors["v.position_embd.weight"].shape[1]
    side = int((probe.MEMORY / 4 / width) ** 0.5) + 100
    model.tensors["v.position_embd.weight"] = np.zeros((side * side, width), np.float32)
    file = model.save(tmp_path / "large.gguf")
    assert file.stat().st_size > probe.MEMORY
    projector.try_projector(targets.tiny().save(tmp_path / "target.gguf"), file)
    file.unlink()


def test_file_urls_stay_in_their_folder(tmp_path):
    (folder := tmp_path / "media").mkdir()
    (folder / "a b.png").write_bytes(FILE)
    (tmp_path / "outside.png").write_bytes(FILE)
    (folder / "link.png").symlink_to(tmp_path / "outside.png")
    access = MediaAccess(folder)
    assert access.load("file://a%20b.png").width == access.load((folder / "a b.png").as_uri()).width == 72
    for name in "../outside.png", tmp_path / "outside.png", "link.png", "absent.png", "", "%00":
        with pytest.raises(ValueError, match="the media folder has no file"):
            access.load(f"file://{name}")


@pytest.fixture(scope="module")
def web():
    """A server on loopback, with the `paths` that it was asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            if self.path == "/silent":
                self.rfile.read(1)
                return
            self.send_response({"/moved": 302, "/absent": 404}.get(self.path, 200))
            self.send_header("Location", "/a.png")
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(FILE)
                while self.path == "/endless":
                    self.wfile.write(bytes(1 << 20))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_nothing_is_downloaded_unless_that_is_allowed(web):
    web.paths.clear()
    with pytest.raises(ValueError, match="downloads are off"):
        MediaAccess().load(f"{web.url}/a.png")
    with pytest.raises(ValueError, match="not a public address"):
        MediaAccess(media_allow_urls=True).load(f"{web.url}/a.png")
    assert not web.paths
    assert PRIVATE.load(f"{web.url}/moved").hash == PRIVATE.load(FILE).hash
    assert web.paths == ["/moved", "/a.png"]


def test_the_address_is_checked_again_after_a_redirect(web, monkeypatch):
    web.paths.clear()
    monkeypatch.setattr(download, "is_public", lambda _: not web.paths)
    with pytest.raises(ValueError, match="not a public address"):
        MediaAccess(media_allow_urls=True).load(f"{web.url}/moved")
    assert web.paths == ["/moved"]


def test_a_download_that_fails_or_never_ends(web, monkeypatch):
    with pytest.raises(ValueError, match="download failed: Not Found"):
        PRIVATE.load(f"{web.url}/absent")
    with pytest.raises(ValueError, match="more than 64 MiB"):
        PRIVATE.load(f"{web.url}/endless")
    monkeypatch.setattr(download, "SECONDS", 0.05)
    with pytest.raises(ValueError, match="took more than"):
        PRIVATE.load(f"{web.url}/silent")
