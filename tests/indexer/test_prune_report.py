from dataclasses import replace

import numpy as np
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
from vendors import add_outlier_cluster, create_vendor_dataset, relabel_ants_as_bees

from relgraph.core.classes import Classes
from relgraph.indexer.prune import PruneSettings, prune
from relgraph.indexer.prune_evaluation import Trial
from relgraph.indexer.report.prune import write_prune_report
from relgraph.indexer.report.prune_summary import build_prune_summary


@pytest.fixture
def open_report(page, tmp_path):
    def prune_and_open(data, name="data.npz", **settings):
        pruning = prune(data, PruneSettings(**settings))
        report_path = tmp_path / "report.html"
        write_prune_report(data, pruning, report_path, name=name)
        page.goto(report_path.as_uri())
        return pruning

    return prune_and_open


def test_shows_the_summary_and_lists_the_removed_rows_in_order(open_report, page):
    data, _ = relabel_ants_as_bees(create_vendor_dataset())
    pruning = open_report(data)
    removed_count = int(pruning.is_spurious.sum())
    banner = page.locator(".summary-banner")
    expect(banner).to_contain_text(f"Removed {removed_count} of 980 rows: {removed_count} from a, labelled bee.")
    expect(banner).to_contain_text("Accuracy on sources left out rose by")
    assert collect_all_ids(page) == data.ids[pruning.removal_rank.argsort()[-removed_count:]].tolist()


def test_reports_an_accuracy_loss_without_an_explicit_evaluation(open_report, page):
    data = create_vendor_dataset((400,) * 3)
    is_moved_to_b = (data.labels >= 2) & (data.sources != "a")
    open_report(replace(data, sources=np.where(is_moved_to_b, "b", data.sources)), method="joint", share=0.6)
    expect(page.locator(".summary-banner[data-tone=alert]")).to_contain_text("Accuracy on sources left out fell by")


@pytest.mark.parametrize(
    ("accuracies", "expected_text", "expected_tone"),
    [
        ({"a": 0.7, "d": 0.7}, "fell by 20.0 points, from 90.0% to 70.0%", "alert"),
        ({"a": 0.901, "d": 0.9}, "hardly changed", "plain"),
        (
            {"a": 0.95, "d": 0.8},
            "rose by 2.5 points, from 90.0% to 92.5%, but on one of them it fell by 10.0",
            "caution",
        ),
    ],
)
def test_the_summary_weights_sources_by_size_and_reports_a_loss_on_one(accuracies, expected_text, expected_tone):
    data, _ = relabel_ants_as_bees(create_vendor_dataset())
    trials = [Trial(source, "SVM", 0.9, accuracy, 1, 1) for source, accuracy in accuracies.items()]
    summary = build_prune_summary(prune(data), trials)
    assert expected_text in str(summary)
    assert summary.tone == expected_tone


def test_embeds_the_curve_and_a_plot_for_each_source(open_report, page):
    data, _ = add_outlier_cluster(create_vendor_dataset())
    open_report(data, method="joint")
    assert page.locator("img").evaluate_all("images => images.map((image) => image.naturalWidth > 0)") == [True] * 5
    expect(page.locator("#removals")).to_contain_text("in a cluster that other sources lack")
    assert page.requested_urls == [page.url]


def test_lists_invalid_rows_and_evaluates_on_imputed_features(open_report, page):
    data, _ = relabel_ants_as_bees(create_vendor_dataset())
    data.features[::4, 5] = np.nan
    data.features[[3, 7]] = np.nan
    open_report(data)
    expect(page.locator(".summary-banner")).to_contain_text("Accuracy on sources left out rose by")
    expect(page.locator(".tiles")).to_contain_text("Not compared")
    expect(page.locator(".note")).to_contain_text("Rows with non-finite features are kept and not compared: 2 of 980.")
    select_tab(page, "Invalid")
    assert collect_all_ids(page) == ["row3", "row7"]


def test_omits_the_curve_if_nothing_can_be_removed(open_report, page):
    open_report(create_vendor_dataset())
    expect(page.locator(".summary-banner")).to_contain_text("Nothing was removed")
    headings = get_texts(page, "h2")
    assert "Pairwise divergence" in headings
    assert "Divergence curve" not in headings


def test_thirty_two_sources_with_long_names_fit_a_phone_viewport(open_report, page):
    prefix = "acquisition_site_europe_west_laboratory_line_"
    data = create_vendor_dataset((3200,))
    sources = np.array([f"{prefix}{row_index % 32:02}" for row_index in range(len(data))], object)
    data, _ = relabel_ants_as_bees(replace(data, sources=sources), [f"{prefix}31"], fraction=1)
    classes = Classes(4, [prefix * 2 + name for name in data.classes.names])
    page.set_viewport_size(PHONE_VIEWPORT)
    pruning = open_report(replace(data, classes=classes))

    assert is_within_viewport(page)
    assert get_texts(page, "#removals tbody th")[0] == f"{prefix}31"
    assert min(cell.bounding_box()["width"] for cell in page.locator("#removals tbody th").all()) > 300
    page.locator("#before .heat").nth(31 * 32 + 2).hover()
    expected_tooltip = f"{prefix}31 from {prefix}02: {pruning.pairwise_before[31, 2]:.3f}"
    expect(page.locator("#before .cell-tooltip")).to_have_text(expected_tooltip)


@pytest.mark.parametrize(
    ("source_sizes", "table_selector", "tab_name"),
    [((300, 200, 200), "#removals", "Removed"), ((300, 200), "#conflicts", "In conflict")],
)
def test_escapes_markup_in_names(open_report, page, source_sizes, table_selector, tab_name):
    data, _ = relabel_ants_as_bees(create_vendor_dataset(source_sizes))
    classes = Classes(4, [INJECTION_TEXT + name for name in data.classes.names])
    open_report(replace(data, sources=data.sources + INJECTION_TEXT, classes=classes), name=INJECTION_TEXT)
    select_tab(page, tab_name)
    assert has_no_injected_markup(page)
    for selector in ("h1", table_selector, ".entry"):
        expect(page.locator(selector).first).to_contain_text(INJECTION_TEXT.strip())
