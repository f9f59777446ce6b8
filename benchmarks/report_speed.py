"""The size of an audit report with over 100,000 flagged rows, and the time to write, open and search it in Chromium.

python benchmarks/report_speed.py
"""

import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import print_table, synthetic
from PIL import Image
from playwright.sync_api import Browser, sync_playwright
from sklearn.datasets import load_sample_image

from relgraph.indexer.audit import audit
from relgraph.indexer.report.audit import write_audit_report

ROW_COUNT = 260_000
DISTINCT_IMAGE_COUNT = 50


def write_images(directory: Path) -> list[str]:
    """Return one file name for each row. Most of the files are hard links, to save disk space."""
    photograph = Image.fromarray(load_sample_image("china.jpg"))
    file_names = [f"{row_index}.jpg" for row_index in range(ROW_COUNT)]
    for row_index, file_name in enumerate(file_names):
        if row_index < DISTINCT_IMAGE_COUNT:
            photograph.crop((row_index, row_index, row_index + 480, row_index + 360)).save(directory / file_name)
        else:
            (directory / file_name).hardlink_to(directory / file_names[row_index % DISTINCT_IMAGE_COUNT])
    return file_names


def measure_reports(browser: Browser, directory: Path) -> Iterator[list[str]]:
    classifier = synthetic.SyntheticClassifier(class_count=100, feature_count=32, label_noise_rate=0.42, noise_std=0.08)
    ids = [f"shard-{row_index % 97}/sample-{row_index:08}" for row_index in range(ROW_COUNT)]
    audit_result = audit(synthetic.as_dataset(classifier.sample_rows(ROW_COUNT), ids=ids))
    previews_by_kind = {
        "none": None,
        "texts": np.array([f"the text of row {row_index}, " * 8 for row_index in range(ROW_COUNT)], object),
        "photographs": np.array(write_images(directory), object),
    }
    report_path = directory / "report.html"
    for kind, previews in previews_by_kind.items():
        data = replace(audit_result.data, previews=previews, folder=directory)
        with browser.new_page() as page:
            timestamps = [time.perf_counter()]
            write_audit_report(replace(audit_result, data=data), report_path, name=kind)
            timestamps.append(time.perf_counter())
            page.goto(report_path.as_uri())
            page.locator(".entry").first.wait_for()
            timestamps.append(time.perf_counter())
            page.get_by_label("Find").fill("sample-001")
            timestamps.append(time.perf_counter())
        yield [
            kind,
            f"{audit_result.is_label_error.sum():,}",
            f"{report_path.stat().st_size / 1e6:.0f} MB",
            *(f"{seconds:.2f} s" for seconds in np.diff(timestamps)),
        ]


def main() -> None:
    with TemporaryDirectory() as directory, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        headings = ["previews", "flagged rows", "file", "writing", "opening", "a search"]
        print_table(headings, measure_reports(browser, Path(directory)))


if __name__ == "__main__":
    main()
