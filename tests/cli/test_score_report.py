"""The HTML report of `relgraph score`, in a browser."""

import json

import numpy as np
import pyarrow.csv
import pytest
from browsers import (
    INJECTION_TEXT,
    PHONE_VIEWPORT,
    collect_all_ids,
    get_texts,
    has_no_injected_markup,
    is_within_viewport,
    select_tab,
)
from playwright.sync_api import expect
from synthetic import CLASS_NAMES, save_rows
from typer.testing import CliRunner

from relgraph.cli.main import app
from relgraph.core.runtime.arrays import concatenate_rows

ROWS_PER_SOURCE = 1000


@pytest.fixture
def open_score_report(store, page, tmp_path):
    """Runs the command and opens its report in `page`. Returns the JSON summary and the output table."""

    def run(rows, *options, **arrays):
        data_path = save_rows(tmp_path / "rows.npz", rows, **arrays)
        output_path = tmp_path / "scores.csv"
        report_path = tmp_path / "report.html"
        arguments = ["score", data_path, "--store", store, "-o", output_path, "--report", report_path, "--json"]
        result = CliRunner().invoke(app, list(map(str, [*arguments, *options])), catch_exceptions=False)
        page.goto(report_path.as_uri())
        return json.loads(result.stdout), pyarrow.csv.read_csv(output_path).to_pandas()

    return run


def read_chart_percentage(chart, x_fraction):
    """Hover at `x_fraction` of the chart's width, and return the first value of its legend."""
    plot = chart.locator("svg")
    plot.hover(position={"x": x_fraction * plot.bounding_box()["width"], "y": 20})
    return float(chart.locator(".legend b").first.inner_text().rstrip("%"))


def test_report_lists_degraded_sources_first_and_charts_each(open_score_report, data_generator, page):
    clean_rows = data_generator.sample_rows(ROWS_PER_SOURCE, seed=1)
    stuck_rows = data_generator.sample_rows(ROWS_PER_SOURCE, seed=2)
    stuck_rows.features[:, 5] = 7
    rows_before_shift = data_generator.sample_rows(ROWS_PER_SOURCE // 2, seed=3)
    rows_after_shift = data_generator.sample_ood_rows(ROWS_PER_SOURCE // 2)
    rows = concatenate_rows([clean_rows, stuck_rows, rows_before_shift, rows_after_shift])
    sources = np.repeat(["clean", "stuck", "unstable"], ROWS_PER_SOURCE)
    previews = [f"text {row_index}" for row_index in range(len(rows))]

    summary, table = open_score_report(rows, "--previews", "--conflicts", 2, sources=sources, previews=previews)

    expect(page.locator(".summary-banner")).to_contain_text("2 of 3 sources are degraded")
    assert get_texts(page, ".source h3")[-1] == "clean"
    cards = {name: page.locator(".source", has=page.get_by_role("heading", name=name)) for name in set(sources)}
    expect(cards["clean"].locator(".badge")).to_have_text("Not degraded")
    expect(cards["stuck"].locator(".badge")).to_contain_text("a broken column")
    expect(cards["stuck"].locator(".columns b").first).to_have_text("Column 5")

    accuracy_chart, outlier_chart = cards["unstable"].locator(".chart").all()[:2]
    overall_accuracy = summary["sources"][2]["estimated_accuracy"]
    expect(accuracy_chart.locator(".legend b").first).to_have_text(f"{overall_accuracy:.1%}")
    assert read_chart_percentage(outlier_chart, 0.2) < 10
    assert read_chart_percentage(outlier_chart, 0.8) > 30
    accuracies = [read_chart_percentage(accuracy_chart, x_fraction) for x_fraction in np.arange(0.025, 1, 0.05)]
    assert accuracies[0] > accuracies[-1]
    assert np.mean(accuracies) == pytest.approx(100 * overall_accuracy, abs=0.2)

    top_label_error = table.sort_values("label_score", ascending=False, kind="stable").iloc[0]
    first_entry = page.locator(".entry").first
    assert get_texts(first_entry, ".text") == [top_label_error.preview]
    assert get_texts(first_entry, ".conflicts .id")[0] == top_label_error.conflict_1_id
    cards["unstable"].get_by_role("button", name="Its rows").click()
    select_tab(page, "Outliers")
    expected_ids = set(table.id[table.is_outlier & (sources == "unstable")])
    assert expected_ids
    assert set(map(int, collect_all_ids(page))) == expected_ids
    assert page.requested_urls == [page.url]


def test_report_of_a_tiny_file_with_invalid_rows_and_markup_in_names(open_score_report, data_generator, page):
    rows = data_generator.sample_rows(5)
    rows.features[1, 0] = np.nan
    rows.features[2] = 50
    labels = [CLASS_NAMES[0], "", INJECTION_TEXT, "", ""]
    page.set_viewport_size(PHONE_VIEWPORT)

    open_score_report(rows, "--source", INJECTION_TEXT, labels=labels, previews=[INJECTION_TEXT] * 5)

    expect(page.locator(".source h3")).to_have_text(INJECTION_TEXT)
    select_tab(page, "Outliers")
    expect(page.locator(".entry .tag").first).to_have_text(INJECTION_TEXT)
    select_tab(page, "Not scored")
    assert collect_all_ids(page) == ["1"]
    assert has_no_injected_markup(page)
    assert is_within_viewport(page)


def test_report_includes_rows_without_labels_or_a_source(open_score_report, data_generator, page):
    open_score_report(data_generator.sample_rows(600, seed=4), labels=np.full(600, -1), sources=["", "named"] * 300)
    expect(page.locator(".summary-banner")).to_have_text("None of the 2 sources is degraded.")
    assert sorted(get_texts(page, ".source h3")) == ["default", "named"]
    assert get_texts(page, ".empty-message") == ["No labels that can be evaluated"] * 2
