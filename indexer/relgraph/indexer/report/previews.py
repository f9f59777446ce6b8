"""Thumbnails and texts of the rows that a report lists, within a size limit.

A preview is untrusted input. A file that it names is decoded and encoded again, so none of its bytes reach the page.
"""

import base64
import io
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from relgraph.indexer.dataset import Dataset

IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
"""Pillow supports more, but runs external programs for some of them."""
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")
SMALL_THUMBNAIL_PIXELS = 96
LARGE_THUMBNAIL_PIXELS = 320
MAX_LARGE_THUMBNAILS = 1000
"""The first thumbnails are large enough for the page's zoom. A photograph then takes about 10 kB."""
MAX_LOSSLESS_PIXELS = 32
"""The page scales up images of this size, which would magnify the artifacts of lossy compression."""
WEBP_QUALITY = 60
MAX_THUMBNAILS = 10_000
MAX_THUMBNAIL_MEGABYTES = 24
THUMBNAIL_BATCH_SIZE = 100
MAX_TEXT_LENGTH = 2000
MIN_TRUNCATED_TEXT_LENGTH = 80
MAX_TOTAL_TEXT_LENGTH = 12_000_000
"""In characters. Texts are truncated to a length at which all of them fit."""


@dataclass
class Previews:
    texts: list[str | None]
    """The text or image path of each listed row."""
    thumbnails: dict[str, str] = field(default_factory=dict)
    """Data URIs, by image path."""
    missing_paths: list[str] = field(default_factory=list)
    """The image paths that do not exist, among all rows of the data."""
    notes: list[str] = field(default_factory=list)
    """Messages about previews that are not shown, or not in full."""


def load_previews(data: Dataset, rows: np.ndarray) -> Previews:
    """`rows` is sorted by priority: if the size limit is reached, the last rows get no thumbnail."""
    if data.previews is None:
        return Previews([])
    base_directory = data.folder or Path()
    texts = data.previews[rows].tolist()
    file_paths = [text for text in dict.fromkeys(texts) if text and (base_directory / text).is_file()]
    thumbnails, attempted_count = _create_thumbnails(file_paths, base_directory)
    missing_paths = _find_missing_images(data.previews, base_directory)
    unreadable_paths = [path for path in file_paths[:attempted_count] if path not in thumbnails]

    notes = []
    if missing_paths:
        notes.append(f"Image files not found: {len(missing_paths):,}, such as {base_directory / missing_paths[0]}.")
    if unreadable_paths:
        notes.append(f"Files that cannot be read as images: {len(unreadable_paths):,}, such as {unreadable_paths[0]}.")
    if attempted_count < len(file_paths):
        notes.append(
            f"A report holds at most {MAX_THUMBNAILS:,} images or {MAX_THUMBNAIL_MEGABYTES} MB of them. The top rows "
            f"of each list have theirs, and {len(file_paths) - attempted_count:,} further images are omitted."
        )
    max_length = MAX_TEXT_LENGTH
    if sum(min(len(text), MAX_TEXT_LENGTH) for text in texts) > MAX_TOTAL_TEXT_LENGTH:
        max_length = max(MIN_TRUNCATED_TEXT_LENGTH, MAX_TOTAL_TEXT_LENGTH // len(texts))
        notes.append(f"To limit the report's size, texts are truncated to {max_length:,} characters.")
    texts = [text if len(text) <= max_length or text in thumbnails else text[:max_length] + "…" for text in texts]
    return Previews([text or None for text in texts], thumbnails, missing_paths, notes)


def create_thumbnail(preview: str, base_directory: Path, size_pixels: int = SMALL_THUMBNAIL_PIXELS) -> str | None:
    """Return a data URI, or None unless `preview` is the path of a readable image."""
    path = base_directory / preview
    try:
        if not path.is_file():
            return None
        with Image.open(path, formats=IMAGE_FORMATS) as image:
            image.draft(None, (size_pixels, size_pixels))
            thumbnail = _convert_to_rgba(ImageOps.exif_transpose(image))
        thumbnail.thumbnail((size_pixels, size_pixels))
    except Exception:  # noqa: BLE001 (decoders raise errors of many types for a corrupt file)
        return None
    thumbnail.info.clear()
    buffer = io.BytesIO()
    thumbnail.save(buffer, "WEBP", quality=WEBP_QUALITY, lossless=max(thumbnail.size) <= MAX_LOSSLESS_PIXELS)
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _create_thumbnails(file_paths: Sequence[str], base_directory: Path) -> tuple[dict[str, str], int]:
    """Return the thumbnails that fit the limits, and how many of `file_paths` were processed to get them."""
    thumbnails: dict[str, str] = {}
    attempted_count = 0
    total_bytes = 0
    max_bytes = MAX_THUMBNAIL_MEGABYTES * 1e6
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        for batch in batched(file_paths[:MAX_THUMBNAILS], THUMBNAIL_BATCH_SIZE, strict=False):
            is_large = attempted_count < MAX_LARGE_THUMBNAILS and total_bytes < max_bytes / 2
            size_pixels = LARGE_THUMBNAIL_PIXELS if is_large else SMALL_THUMBNAIL_PIXELS
            uris = executor.map(
                partial(create_thumbnail, base_directory=base_directory, size_pixels=size_pixels), batch
            )
            for file_path, uri in zip(batch, uris, strict=True):
                if uri:
                    total_bytes += len(uri)
                    if total_bytes > max_bytes:
                        return thumbnails, attempted_count
                    thumbnails[file_path] = uri
                attempted_count += 1
    return thumbnails, attempted_count


def _find_missing_images(previews: np.ndarray, base_directory: Path) -> list[str]:
    """Text with spaces that ends in an image suffix counts as a path only if most previews have such a suffix."""
    distinct_texts = [text for text in dict.fromkeys(previews.tolist()) if text]
    paths = [text for text in distinct_texts if text.lower().endswith(IMAGE_SUFFIXES)]
    if 2 * len(paths) <= len(distinct_texts):
        paths = [path for path in paths if " " not in path]
    return [path for path in paths if not (base_directory / path).is_file()]


def _convert_to_rgba(image: Image.Image) -> Image.Image:
    """Rescale 16-bit, 32-bit and float grayscale to 8 bits, since Pillow would clip it to white."""
    if image.mode.startswith(("I", "F")):
        levels = np.nan_to_num(np.asarray(image, np.float64))
        image = Image.fromarray((255 * (levels - levels.min()) / (np.ptp(levels) or 1)).astype(np.uint8))
    return image.convert("RGBA")
