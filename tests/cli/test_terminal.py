"""The formatting of summaries."""

import json

import pytest

from relgraph.cli.terminal import print_summary


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (12345, "12,345"),
        (0, "0"),
        (False, "no"),
        (None, "none"),
        ("", "none"),
        ([], "none"),
        ([1000, 20], "1000, 20"),
        (["a", "b,c", "", " d", "e\n"], r"a, 'b,c', '', ' d', 'e\n'"),
        ({"cutoff": 0.03, "reference_size": None, "ids": ["a", "b"]}, "cutoff=0.03, ids=(a, b)"),
    ],
)
def test_summary_values_are_readable(capsys, value, expected):
    print_summary({"some_key": value})
    assert capsys.readouterr().out.strip() == f"some key  {expected}"


def test_long_list_is_truncated_only_in_text(capsys):
    summary = {"unmatched_ids": [f"id{row_index}" for row_index in range(5000)]}
    print_summary(summary)
    assert " ".join(capsys.readouterr().out.split()).endswith("id18, id19 and 4,980 more (--json lists all)")
    print_summary(summary, as_json=True)
    assert json.loads(capsys.readouterr().out) == summary


@pytest.mark.parametrize("as_json", [False, True])
def test_warnings_are_printed_on_standard_error(capsys, as_json):
    summary = {"removed": 2, "warnings": ["The store has no calibration rows.", "The refit failed."]}
    print_summary(summary, as_json=as_json)
    output = capsys.readouterr()
    assert output.err.splitlines() == ["Warning: The store has no calibration rows.", "Warning: The refit failed."]
    assert output.out.strip() == (json.dumps(summary) if as_json else "removed  2")
