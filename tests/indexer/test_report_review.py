"""Reviewing rows in the audit report, and passing the decisions to the next audit or update."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
from browsers import collect_all_ids, get_texts, get_visible_ids, select_tab
from playwright.sync_api import expect
from synthetic import CLASS_NAMES, save_rows
from typer.testing import CliRunner

from relgraph.cli.main import app
from relgraph.indexer.files import read

ROW_COUNT = 1200
DROPPED = "<dropped>"


@pytest.fixture
def rows(data_generator):
    return data_generator.sample_rows(ROW_COUNT)


@pytest.fixture
def open_audit(rows, page, tmp_path):
    """Return a function that runs `relgraph audit`, opens the report and returns the summary."""

    def run_audit(*options, **arrays):
        data = save_rows(tmp_path / "rows.npz", rows, **{"classes": CLASS_NAMES} | arrays)
        report = tmp_path / "report.html"
        arguments = ["audit", data, "-o", tmp_path / "scores.csv", "--report", report, "--json", *options]
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        page.goto(report.as_uri())
        return json.loads(result.stdout)

    return run_audit


@pytest.fixture
def save_decisions(page, tmp_path):
    def download_file():
        with page.expect_download() as download:
            page.get_by_role("button", name="Save decisions").click()
        download.value.save_as(tmp_path / "decisions.csv")
        return tmp_path / "decisions.csv"

    return download_file


def read_records(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_saved_labels(path):
    """Return the label of each id, or `DROPPED`."""
    return {record["id"]: DROPPED if record.get("drop") == "yes" else record["label"] for record in read_records(path)}


def resave_like_a_spreadsheet(path):
    """Convert the cells that look like numbers or dates, and save with semicolons and minimal quoting."""

    def convert_cell(cell):
        if re.fullmatch(r"\d+-\d+(-\d+)?", cell):
            return "2-Jan"
        return f"{float(cell):.11G}" if re.fullmatch(r"[+-]?[\d.]+(e\d+)?", cell) else cell

    records = read_records(path)
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerow(records[0])
        writer.writerows(map(convert_cell, record.values()) for record in records)


def click_action(page, position, action):
    page.locator(".entry").nth(position).get_by_role("button", name=action).click()


def collect_listed_ids(page):
    listed_ids = set()
    for tab in page.get_by_role("tab").all():
        tab.click()
        listed_ids.update(collect_all_ids(page))
    return listed_ids


def test_twenty_decisions_reach_the_next_audit_and_the_one_after(open_audit, save_decisions, page, tmp_path):
    first_summary = open_audit()
    ids = get_visible_ids(page)
    given_labels = get_texts(page, ".subject .wrong")
    suggested_labels = get_texts(page, ".subject .right")
    other_labels = [
        next(name for name in CLASS_NAMES if name not in pair)
        for pair in zip(given_labels, suggested_labels, strict=True)
    ]
    for position, action in enumerate(["Accept"] * 4 + ["Keep"] * 4 + ["Drop", "Other"]):
        click_action(page, position, action)
    page.locator("dialog").get_by_role("button", name=other_labels[9]).click()
    page.keyboard.type("j" + "aaaa" + "ssss" + "d" + "o" + other_labels[19] + "\n")
    page.reload()
    expect(page.get_by_role("status")).to_have_text("20 decisions")
    assert get_texts(page, "[aria-pressed=true]") == (["Accept"] * 4 + ["Keep"] * 4 + ["Drop", "Other…"]) * 2
    choices = ([suggested_labels] * 4 + [given_labels] * 4 + [[DROPPED] * 20, other_labels]) * 2
    decided = {ids[position]: labels[position] for position, labels in enumerate(choices)}
    table = save_decisions()
    assert read_saved_labels(table) == decided

    kept = {row_id: label for row_id, label in decided.items() if label != DROPPED}
    second_summary = open_audit("--labels", table)
    scores = {record["id"]: record for record in read_records(tmp_path / "scores.csv")}
    assert {row_id: (scores[row_id]["label"], scores[row_id]["is_label_error"]) for row_id in kept} == {
        row_id: (label, "false") for row_id, label in kept.items()
    }
    assert scores.keys() == set(map(str, range(ROW_COUNT))) - {ids[8], ids[18]}
    assert [second_summary[key] for key in ("labels_changed", "dropped_rows", "rows")] == [10, 2, ROW_COUNT - 2]
    assert second_summary["label_errors"] < first_summary["label_errors"] - 10
    expect(page.get_by_role("status")).to_have_text("0 decisions, and 20 from before")
    assert not collect_listed_ids(page) & decided.keys()

    select_tab(page, "Likely")
    click_action(page, 0, "Drop")
    assert read_saved_labels(save_decisions()) == decided | {get_visible_ids(page)[0]: DROPPED}


def test_decisions_on_a_store_go_into_it_by_an_update(store, save_decisions, page, tmp_path):
    def run_command(*arguments):
        assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0

    def open_store_report():
        run_command("audit", store_directory, "-o", tmp_path / "scores.csv", "--report", tmp_path / "report.html")
        page.goto((tmp_path / "report.html").as_uri())
        return get_visible_ids(page)

    store_directory = shutil.copytree(store, tmp_path / "store")
    ids = open_store_report()[:20]
    page.keyboard.type("j" + "asad" * 5)
    table = save_decisions()
    run_command("update", store_directory, "--relabel", table)
    assert not set(open_store_report()) & set(ids)
    decisions = read_saved_labels(table)
    stored_labels = read_saved_labels(tmp_path / "scores.csv")
    assert {row_id: stored_labels.get(row_id, DROPPED) for row_id in ids} == decisions

    expect(page.get_by_role("status")).to_have_text("0 decisions, and 15 from before")
    page.locator("input[type=file]").set_input_files(tmp_path / "scores.csv")
    expect(page.locator("dialog")).to_contain_text("Not a decisions file")
    page.keyboard.press("Escape")
    resave_like_a_spreadsheet(table)
    page.locator("input[type=file]").set_input_files(table)
    expect(page.get_by_role("status")).to_have_text("0 decisions, and 20 from before")
    click_action(page, 0, "Drop")
    assert read_saved_labels(save_decisions()) == decisions | {get_visible_ids(page)[0]: DROPPED}


def test_decisions_on_rows_outside_the_data_are_carried_on(open_audit, save_decisions, page, tmp_path):
    (tmp_path / "earlier.csv").write_text(
        "id,label,confirmed,drop\nr1,,yes,no\nr2,,yes,yes\nx,cat,yes,no\ny,,yes,yes\n"
    )
    summary = open_audit("--labels", tmp_path / "earlier.csv", ids=[f"r{row}" for row in range(ROW_COUNT)])
    assert (summary["unmatched_label_rows"], summary["unmatched_label_ids"]) == (2, ["x", "y"])
    expect(page.get_by_role("status")).to_have_text("0 decisions, and 4 from before")
    assert read_saved_labels(save_decisions()) == {"r1": "", "r2": DROPPED, "x": "cat", "y": DROPPED}


@pytest.mark.parametrize("names", [["01", "1", "1-2", "1.10", "1.1", "1e3"], ["0", "1", "10", "2", "3", "4"]])
def test_the_saved_file_survives_a_spreadsheet(names, open_audit, save_decisions, page, tmp_path):
    id_formats = ["{0}", "00{0}", "{0}-1", "1234567890123456{0}", "2031-05-{0}", "'{0}"]
    ids = [id_formats[row % 6].format(row // 6) for row in range(ROW_COUNT)]
    open_audit(ids=ids, classes=names)
    expected_labels = dict(zip(get_visible_ids(page), get_texts(page, ".subject .right"), strict=True))
    assert len({ids.index(row_id) % 6 for row_id in expected_labels}) == 6
    page.get_by_role("button", name="Accept the suggestions").click()
    table = save_decisions()
    resave_like_a_spreadsheet(table)
    data = read(tmp_path / "rows.npz", labels_table=table)
    confirmed_data = data[data.is_confirmed]
    assert dict(zip(confirmed_data.ids, data.classes.labels[confirmed_data.labels], strict=True)) == expected_labels
    assert data.summarize_relabelling() == {"labels_changed": len(expected_labels)}


def test_undo_reverts_one_step_at_a_time_even_after_a_reload(open_audit, save_decisions, page):
    open_audit()
    ids = get_visible_ids(page)
    given_labels = get_texts(page, ".subject .wrong")
    for position, action in ((0, "Keep"), (0, "Drop"), (1, "Accept"), (1, "Accept")):
        click_action(page, position, action)
    assert read_saved_labels(save_decisions()) == {ids[0]: DROPPED}
    page.get_by_role("button", name="Accept the suggestions").click()
    expect(page.get_by_role("status")).to_have_text("24 decisions")
    page.reload()
    page.get_by_role("button", name="Undo").click()
    page.keyboard.press("Control+z")
    assert get_texts(page, "[aria-pressed=true]") == ["Drop", "Accept"]
    page.keyboard.type("uu")
    assert read_saved_labels(save_decisions()) == {ids[0]: given_labels[0]}


def test_shortcuts_continue_across_pages_and_are_inactive_in_inputs(open_audit, page):
    open_audit()
    ids = collect_all_ids(page)
    page.reload()
    page.keyboard.type("j" + "s" * 26 + "k")
    expect(page.locator(".entry:focus .subject .id")).to_have_text(ids[25])
    page.keyboard.type("/sad")
    expect(page.get_by_label("Find")).to_have_value("sad")
    page.get_by_label("Find").clear()
    page.get_by_label("Decision").select_option(label="Undecided")
    assert collect_all_ids(page) == ids[26:]
    page.get_by_label("Decision").select_option(label="Decided")
    assert collect_all_ids(page) == ids[:26]


def test_formulas_in_ids_and_labels_are_escaped_and_survive_the_round_trip(
    open_audit, save_decisions, rows, page, tmp_path
):
    prefixes = ["=cmd()", "-x", "'=x", '"a",b;', "@é\n", " +y", "-1.", "00"]
    ids = [f"{prefixes[row % 8]}{row}" for row in range(ROW_COUNT)]
    names = [f"={name}, +" for name in CLASS_NAMES]
    open_audit(ids=ids, classes=names)
    flagged_rows = [
        row for row, record in enumerate(read_records(tmp_path / "scores.csv")) if record["is_label_error"] == "true"
    ]
    for tab_name in ("Likely", "Possible"):
        select_tab(page, tab_name)
        page.locator(".entry").first.focus()
        page.keyboard.type("a" * 60)
    table = save_decisions()
    assert not [cell for record in read_records(table) for cell in record.values() if cell[0] in "=+-@"]
    data = read(tmp_path / "rows.npz", labels_table=table)
    changed = np.flatnonzero(data.labels != rows.labels)
    assert changed.tolist() == np.flatnonzero(data.is_confirmed).tolist()
    assert len(changed) == len(read_records(table))
    assert set(changed) <= set(flagged_rows)
    assert set(changed % 8) == set(range(8))


def test_a_decision_on_a_repeated_id_applies_to_all_its_rows(open_audit, save_decisions, page, tmp_path):
    open_audit(ids=[f"clip{row // 3}" for row in range(ROW_COUNT)])
    expect(page.locator(".entry").first).to_contain_text("3 rows have this id")
    click_action(page, 0, "Drop")
    data = read(tmp_path / "rows.npz", labels_table=save_decisions())
    assert list(data.dropped_ids) == get_visible_ids(page)[:1] * 3


def test_another_data_set_does_not_inherit_decisions(open_audit, rows, page):
    open_audit()
    click_action(page, 0, "Drop")
    open_audit()
    expect(page.get_by_role("status")).to_have_text("1 decision")
    open_audit(labels=np.roll(rows.labels[:30], 1).tolist() + rows.labels[30:].tolist())
    expect(page.get_by_role("status")).to_have_text("0 decisions")


def test_without_local_storage_the_page_warns_and_can_still_save(open_audit, save_decisions, page):
    page.add_init_script("Storage.prototype.setItem = () => { throw new Error('full') }")
    open_audit()
    click_action(page, 0, "Drop")
    expect(page.get_by_role("status")).to_contain_text("save before you leave")
    assert list(read_saved_labels(save_decisions())) == get_visible_ids(page)[:1]


def test_a_note_warns_that_unconfirmed_table_labels_are_not_saved(open_audit, page, tmp_path):
    (tmp_path / "own.csv").write_text("id,label\n0,\n")
    open_audit("--labels", tmp_path / "own.csv")
    expect(page.locator(".note")).to_contain_text("merge the two tables")
