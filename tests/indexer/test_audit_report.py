import re
from dataclasses import replace

import dense
import numpy as np
import pytest
from browsers import (
    INJECTION_TEXT,
    PHONE_VIEWPORT,
    collect_all_ids,
    get_texts,
    get_visible_ids,
    has_no_injected_markup,
    is_within_viewport,
    select_tab,
)
from playwright.sync_api import expect
from synthetic import CLASS_NAMES, SyntheticClassifier, add_jitter, as_dataset, save_rows
from typer.testing import CliRunner

from relgraph.cli.main import app
from relgraph.core.runtime.arrays import concatenate_rows
from relgraph.indexer.audit import audit
from relgraph.indexer.heads import MAX_PROBABILITY_DISTANCE
from relgraph.indexer.report.audit import write_audit_report
from relgraph.indexer.report.row_lists import MIN_CONFIDENT_LABEL_SCORE

SOURCES = np.array(["north", "south", "east", "west"])


@pytest.fixture(scope="module")
def audit_result(training_rows):
    rows = np.arange(len(training_rows))
    return audit(
        as_dataset(
            training_rows, classes=CLASS_NAMES, previews=[f"text {row}." for row in rows], sources=SOURCES[rows % 4]
        )
    )


@pytest.fixture
def render_report(tmp_path):
    def write_report(audit_result, name="data.npz", **changes):
        write_audit_report(
            replace(audit_result, data=replace(audit_result.data, **changes)), tmp_path / "report.html", name=name
        )
        return tmp_path / "report.html"

    return write_report


def get_flagged_ids(audit_result, is_included=True):
    """Return the expected ids of the two lists of label errors, in display order."""
    label_scores = audit_result.scores["label_score"]
    rows = np.argsort(-label_scores, kind="stable")
    rows = rows[(audit_result.is_label_error & is_included)[rows]]
    is_confident = label_scores[rows] >= MIN_CONFIDENT_LABEL_SCORE
    return audit_result.data.ids[rows[is_confident]].tolist(), audit_result.data.ids[rows[~is_confident]].tolist()


def test_every_flagged_row_is_listed_by_confidence(audit_result, render_report, page):
    page.goto(render_report(audit_result).as_uri())
    confident_ids, uncertain_ids = get_flagged_ids(audit_result)
    assert len(confident_ids) > 100
    assert collect_all_ids(page) == confident_ids
    page.get_by_role("spinbutton").first.fill("2")
    page.keyboard.press("Enter")
    assert get_visible_ids(page) == confident_ids[24:48]
    select_tab(page, "Possible")
    assert uncertain_ids
    assert collect_all_ids(page) == uncertain_ids


def test_filters_combine_and_start_at_the_top_of_their_list(audit_result, render_report, page):
    page.goto(render_report(audit_result).as_uri())
    page.locator(".list").get_by_label("Next page").last.click()
    page.locator(".entry").last.scroll_into_view_if_needed()
    page.get_by_label("Class").select_option(label="cat")
    expect(page.locator(".entry").first).to_be_in_viewport(ratio=1)
    is_cat = audit_result.data.labels == CLASS_NAMES.index("cat")
    assert collect_all_ids(page) == get_flagged_ids(audit_result, is_cat)[0]
    assert set(get_texts(page, "#classes tbody th")) == set(get_texts(page, "#pairs tbody th")) == {"cat"}
    page.get_by_label("Source").select_option(label="east")
    assert collect_all_ids(page) == get_flagged_ids(audit_result, is_cat & (audit_result.data.sources == "east"))[0]
    page.locator("#sources").get_by_text("west").click()
    assert collect_all_ids(page) == get_flagged_ids(audit_result, audit_result.data.sources == "west")[0]


def test_a_row_is_found_by_its_id_or_text_in_whichever_list_it_is(audit_result, render_report, page):
    page.goto(render_report(audit_result).as_uri())
    confident_ids, uncertain_ids = get_flagged_ids(audit_result)
    page.get_by_label("Find").fill(f"TEXT {uncertain_ids[-1]}.")
    assert get_visible_ids(page) == uncertain_ids[-1:]
    shortest_id = min(confident_ids, key=int)
    page.get_by_label("Find").fill(shortest_id)
    assert get_visible_ids(page)[0] == shortest_id
    page.get_by_label("Find").fill("nowhere")
    expect(page.locator(".list")).to_contain_text("No listed row matches")


def test_a_flagged_row_is_shown_next_to_its_strongest_conflicts(audit_result, training_rows, render_report, page):
    page.goto(render_report(audit_result).as_uri())
    row = int(audit_result.scores["label_score"].argmax())
    relations = -dense.compute_weights(training_rows[row : row + 1], training_rows)[0]
    expected_rows = relations.argsort()[:3]
    first_entry = page.locator(".entry").first
    assert get_texts(first_entry, ".text") == [f"text {index}." for index in (row, *expected_rows)]
    assert get_texts(first_entry, ".wrong") == [CLASS_NAMES[training_rows.labels[row]]]
    shown = re.findall(r"relation \N{MINUS SIGN}([\d.]+)", first_entry.inner_text())
    assert [-float(text) for text in shown] == pytest.approx(relations[expected_rows].tolist(), rel=0.06)


def test_a_conflicting_row_that_is_also_flagged_is_marked(audit_result, render_report, page):
    page.goto(render_report(audit_result).as_uri())
    select_tab(page, "Possible")
    marked = ["also flagged" in text for text in get_texts(page, ".conflicts .sample")]
    assert marked == audit_result.is_label_error[list(map(int, get_texts(page, ".conflicts .id")))].tolist()
    assert 0 < sum(marked) < len(marked)


def test_flagged_rows_beyond_the_limit_of_conflicts_are_still_listed(audit_result, render_report, page, monkeypatch):
    monkeypatch.setattr("relgraph.indexer.report.findings.MAX_ROWS_WITH_CONFLICTS", 5)
    page.goto(render_report(audit_result).as_uri())
    expect(page.locator(".note")).to_contain_text("only the top 5")
    assert (page.locator(".conflicts").count(), get_visible_ids(page)) == (5, get_flagged_ids(audit_result)[0][:24])


def test_near_duplicates_are_grouped_and_conflicting_groups_come_first(data_generator, render_report, page):
    original_rows = data_generator.sample_rows(600)
    rows = concatenate_rows([original_rows, add_jitter(original_rows[np.array([10, 10, 10, 20, 20])])])
    rows.labels[-1] = (rows.labels[-1] + 1) % len(CLASS_NAMES)
    rows.features[3] = 0
    page.goto(render_report(audit(as_dataset(rows))).as_uri())
    select_tab(page, "Near-duplicates")
    assert get_texts(page, ".entries h3") == ["Group 1: 3 copies with 2 labels", "Group 2: 4 copies"]
    assert [set(get_visible_ids(page)[:3]), set(get_visible_ids(page)[3:])] == [
        {"20", "603", "604"},
        {"10", "600", "601", "602"},
    ]
    select_tab(page, "Not scored")
    assert get_visible_ids(page) == ["3"]
    expect(page.locator(".entry")).to_contain_text("zero features")


def test_user_text_is_never_parsed_as_markup(audit_result, render_report, page):
    data = audit_result.data
    classes = replace(data.classes, names=[INJECTION_TEXT + name for name in CLASS_NAMES])
    injected_columns = {
        "ids": INJECTION_TEXT + data.ids,
        "previews": INJECTION_TEXT + data.previews,
        "sources": INJECTION_TEXT + data.sources,
    }
    page.goto(render_report(audit_result, INJECTION_TEXT, classes=classes, **injected_columns).as_uri())
    page.get_by_role("button", name="Other").first.click()
    assert has_no_injected_markup(page)
    for selector in ("h1", ".text", ".id", ".wrong", "#sources", "#pairs", ".choices button"):
        assert INJECTION_TEXT.strip() in page.locator(selector).first.inner_text()
    assert page.requested_urls == [page.url]


def test_the_content_security_policy_blocks_an_injected_script(audit_result, render_report, browser):
    path = render_report(audit_result)
    path.write_text(path.read_text().replace("<main>", "<main><script>document.title = 'ran'</script>"))
    with browser.new_page(offline=True) as page:
        page.goto(path.as_uri())
        assert (page.title(), len(get_visible_ids(page))) == ("data.npz · relgraph audit", 24)


def test_long_names_with_a_common_prefix_are_distinguishable_on_a_phone(audit_result, render_report, page):
    prefix = "catalogue/living_things/animals/" * 5
    classes = replace(audit_result.data.classes, names=[f"{prefix}{name}/other" for name in CLASS_NAMES])
    ids = prefix + audit_result.data.ids
    page.set_viewport_size(PHONE_VIEWPORT)
    page.goto(render_report(audit_result, classes=classes, ids=ids).as_uri())
    options = page.get_by_label("Class").locator("option").all_inner_texts()[1:]
    assert all(name in option and len(option) <= 36 for name, option in zip(CLASS_NAMES, options, strict=True))
    assert get_visible_ids(page) == [prefix + row_id for row_id in get_flagged_ids(audit_result)[0][:24]]
    assert is_within_viewport(page)


def test_names_the_noisy_source_and_the_pair_that_it_confuses(render_report):
    rows = SyntheticClassifier(label_noise_rate=0.02).sample_rows(2000)
    sources = SOURCES[np.arange(len(rows)) % 4]
    rows.labels[(sources == "east") & (rows.labels == CLASS_NAMES.index("cat"))] = CLASS_NAMES.index("fox")
    html = render_report(audit(as_dataset(rows, classes=CLASS_NAMES, sources=sources))).read_text()
    assert re.findall('<bdi class="tag">(.*?)<', re.search("<ol>.*</ol>", html, re.S)[0]) == ["fox", "cat", "east"]


def test_clean_and_partly_labelled_data(render_report, page):
    rows = SyntheticClassifier(label_noise_rate=0, ambiguous_fraction=0, noise_std=0.05).sample_rows(600)
    rows.labels[::2] = -1
    page.goto(render_report(audit(as_dataset(rows))).as_uri())
    expect(page.locator(".lead")).to_have_text("None of the 300 labels is likely to be wrong.")
    expect(page.get_by_role("tab")).to_contain_text("Outliers")
    assert "unlabelled" in get_texts(page, ".subject p")


def test_the_command_rejects_a_missing_report_directory_before_the_audit(data_generator, tmp_path):
    data = save_rows(tmp_path / "rows.npz", data_generator.sample_rows(400))
    scores = tmp_path / "scores.csv"
    result = CliRunner().invoke(app, ["audit", str(data), "-o", str(scores), "--report", f"{tmp_path}/no/report.html"])
    assert "does not exist" in result.output
    assert not scores.exists()


def test_features_alone_are_enough_even_where_the_folds_disagree(render_report):
    audit_result = audit(
        as_dataset(SyntheticClassifier(class_count=20, feature_count=64, noise_std=0.3).sample_rows(400), probs=None)
    )
    assert (
        abs(audit_result.model.head.predict_probs(audit_result.rows.features) - audit_result.rows.probs).sum(1).mean()
        / 2
        > MAX_PROBABILITY_DISTANCE
    )
    assert "probably wrong" in render_report(audit_result).read_text()
