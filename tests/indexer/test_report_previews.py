import base64
import io
import json
import os

import numpy as np
import pyarrow.csv
import pytest
from browsers import get_visible_ids
from PIL import Image
from playwright.sync_api import expect
from synthetic import as_dataset, save_rows
from typer.testing import CliRunner

from relgraph.cli.main import app
from relgraph.indexer.report.previews import MAX_TEXT_LENGTH, SMALL_THUMBNAIL_PIXELS, create_thumbnail, load_previews

ROW_COUNT = 400


def decode_image(uri):
    return Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])))


@pytest.fixture
def audit_images(data_generator, tmp_path):
    """Return a function that audits images of a black square on a transparent background. The last 7 are missing."""
    names = [f"{row}.png" for row in range(ROW_COUNT)]
    image = Image.new("RGBA", (200, 200))
    image.paste("black", (60, 60, 140, 140))
    for name in names[:-7]:
        image.save(tmp_path / name)
    data = save_rows(tmp_path / "rows.npz", data_generator.sample_rows(ROW_COUNT), previews=names)
    arguments = ["audit", str(data), "-o", f"{tmp_path}/s.csv", "--report", f"{tmp_path}/report.html", "--json"]
    return lambda *options: CliRunner().invoke(app, [*arguments, *options])


def test_missing_images_are_counted_in_the_terminal_and_on_the_page(audit_images, page, tmp_path):
    result = audit_images()
    assert json.loads(result.stdout)["missing_images"] == 7
    assert "Image files not found: 7, such as" in result.stderr
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(".note")).to_contain_text("Image files not found: 7")


def test_a_transparent_image_is_visible_in_dark_mode_and_can_be_enlarged(audit_images, page, tmp_path):
    audit_images()
    page.emulate_media(color_scheme="dark")
    page.goto((tmp_path / "report.html").as_uri())
    thumbnail = page.locator(".thumbnail").first
    thumbnail.evaluate("image => image.scrollIntoView({ block: 'center' })")
    screenshot = Image.open(io.BytesIO(thumbnail.screenshot())).convert("L")
    assert screenshot.getpixel((10, 40)) - screenshot.getpixel((40, 40)) > 100
    thumbnail.click()
    enlarged_image = page.locator("dialog .thumbnail")
    expect(enlarged_image).to_have_js_property("naturalWidth", 200)
    assert enlarged_image.bounding_box()["width"] > 4 * thumbnail.bounding_box()["width"]
    page.keyboard.press("Escape")
    expect(enlarged_image).to_have_count(0)


@pytest.mark.parametrize(("limit", "value"), [("MAX_THUMBNAILS", 12), ("MAX_THUMBNAIL_MEGABYTES", 0.006)])
def test_images_beyond_the_limit_are_omitted(audit_images, page, tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(f"relgraph.indexer.report.previews.{limit}", value)
    assert "images are omitted" in audit_images().stderr
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("main")).to_contain_text("further images are omitted")
    thumbnail_counts = [subject.locator(".thumbnail").count() for subject in page.locator(".subject").all()]
    assert (thumbnail_counts[0], thumbnail_counts[-1], len(thumbnail_counts)) == (1, 0, len(get_visible_ids(page)))


def test_the_table_has_previews_only_on_request(audit_images, tmp_path):
    audit_images()
    assert "preview" not in pyarrow.csv.read_csv(tmp_path / "s.csv").column_names
    audit_images("--previews")
    assert pyarrow.csv.read_csv(tmp_path / "s.csv")["preview"].to_pylist() == [f"{row}.png" for row in range(ROW_COUNT)]


def test_texts_are_truncated_and_not_reported_as_missing_files(data_generator, monkeypatch):
    data = as_dataset(data_generator.sample_rows(4), previews=["word " * 10_000, "please open scan.png", "", "nul\0"])
    previews = load_previews(data, np.arange(4))
    assert (len(previews.texts[0]), previews.texts[1:3], previews.notes) == (
        MAX_TEXT_LENGTH + 1,
        ["please open scan.png", None],
        [],
    )
    monkeypatch.setattr("relgraph.indexer.report.previews.MAX_TOTAL_TEXT_LENGTH", 400)
    previews = load_previews(data, np.arange(4))
    assert (len(previews.texts[0]), previews.notes) == (
        101,
        ["To limit the report's size, texts are truncated to 100 characters."],
    )


def test_a_thumbnail_is_rotated_upright_and_has_no_metadata(tmp_path):
    exif = Image.Exif()
    exif.update({0x010E: "secret", 0x0112: 6})  # ImageDescription, and an Orientation of 90 degrees.
    Image.new("RGB", (800, 400), "red").save(tmp_path / "photo.jpg", exif=exif, comment="secret")
    uri = create_thumbnail("photo.jpg", tmp_path)
    assert decode_image(uri).size == (SMALL_THUMBNAIL_PIXELS // 2, SMALL_THUMBNAIL_PIXELS)
    assert decode_image(uri).getpixel((5, 5))[:3] == pytest.approx((255, 0, 0), abs=8)
    assert b"secret" not in base64.b64decode(uri.partition(",")[2])


def test_sixteen_bit_images_keep_their_contrast(tmp_path):
    Image.fromarray(np.array([[1000, 2000, 3000]], np.uint16)).save(tmp_path / "scan.png")
    assert np.asarray(decode_image(create_thumbnail("scan.png", tmp_path)))[0, :, 0].tolist() == [0, 127, 255]


@pytest.mark.parametrize(
    "preview", ["notes.png", "truncated.png", "pipe.png", "absent.png", ".", "nul\0", "long" * 100]
)
def test_only_readable_images_are_embedded(tmp_path, preview):
    (tmp_path / "notes.png").write_text("secret")
    Image.effect_mandelbrot((200, 200), (-2, -1, 1, 1), 50).save(tmp_path / "truncated.png")
    os.truncate(tmp_path / "truncated.png", 200)
    os.mkfifo(tmp_path / "pipe.png")
    assert create_thumbnail(preview, tmp_path) is None
