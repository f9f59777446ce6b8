"""A table gives the same scores in every container and through every interface, and reports show its values."""

import asyncio
import json
import urllib.request

import grpc
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from browsers import get_texts, has_no_injected_markup, select_tab
from customers import flip_labels, sample_customers
from servers import run_server
from typer.testing import CliRunner

from relgraph.cli.main import app
from relgraph.client import AsyncClient, BadRequest, Client
from relgraph.indexer.audit import audit
from relgraph.indexer.files import dataset
from relgraph.indexer.report.audit import write_audit_report
from relgraph.service import Scorer
from relgraph.v1 import relgraph_pb2 as pb
from relgraph.v1.relgraph_pb2_grpc import RelgraphServiceStub

TABLE, PROBS, _ = sample_customers(40, seed=3)
RECORDS = json.loads(TABLE.to_json(orient="records", date_format="iso"))


@pytest.fixture
def server(table_store, tmp_path):
    with run_server(table_store, tmp_path / "state", http_port=0) as server:
        yield server


@pytest.fixture(scope="module")
def expected_scores(table_store):
    with Scorer(table_store) as scorer:
        return pytest.approx(scorer.score(TABLE, PROBS).outlier_score, abs=1e-3)


def to_polars(table):
    return pytest.importorskip("polars").from_arrow(pa.table(table.astype({"plan": "category"})))


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table.iloc[:, ::-1],
        lambda table: table.drop(columns=["customer", "seen"]),
        lambda table: table.astype({"plan": "category", "region": "category"}),
        lambda table: table.convert_dtypes(),
        lambda table: table.astype(str),
        lambda table: table.assign(born=table["born"].dt.tz_localize("UTC")),
        lambda table: table.to_numpy(),
        lambda table: table.to_dict("list"),
        lambda table: table.to_dict("records"),
        lambda table: table.to_numpy().tolist(),
        lambda table: pa.table(table.astype({"plan": "category"})),
        to_polars,
    ],
)
def test_every_container_gives_the_same_scores(convert, client, expected_scores):
    assert client.score(convert(TABLE), PROBS).outlier_score == expected_scores


@pytest.mark.parametrize(
    "get_row", [TABLE.iloc.__getitem__, RECORDS.__getitem__, lambda row: list(RECORDS[row].values())]
)
def test_single_rows_give_the_same_scores(get_row, client, expected_scores):
    assert np.ravel([client.score(get_row(row), PROBS[row]).outlier_score for row in range(40)]) == expected_scores


def test_a_large_table_is_split_into_requests(server, expected_scores):
    async def score_table():
        async with AsyncClient(server.target) as client:
            return await client.score(pd.concat([TABLE] * 120), np.tile(PROBS, (120, 1)))

    assert asyncio.run(score_table()).outlier_score[-40:] == expected_scores


def test_json_records_give_the_same_scores(server, expected_scores):
    body = json.dumps({"features": RECORDS, "probs": PROBS.tolist()}).encode()
    url = f"http://127.0.0.1:{server.http_port}/v1/score"
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as response:
        assert np.array(json.load(response)["outlier_score"]) == expected_scores


def test_a_columnar_grpc_request_is_scored_and_validated(server, expected_scores):
    columns = [
        pb.Column(name=name, numbers=values)
        if values.dtype.kind in "if"
        else pb.Column(name=name, texts=values.astype(str))
        for name, values in TABLE.items()
    ]

    def score_columns(*columns):
        request = pb.ScoreRequest(table=pb.Table(columns=columns), probs=pb.Matrix(values=PROBS.ravel(), columns=2))
        with grpc.insecure_channel(server.target) as channel:
            return RelgraphServiceStub(channel).Score(request)

    assert np.array(score_columns(*columns).outlier_score) == expected_scores
    for column, message in [
        (pb.Column(name="rating", numbers=[1]), "from 1 to 40 rows"),
        (pb.Column(name="rating", texts=["1"], text_indices=[1] * 40), "do not fit"),
        (pb.Column(name="rating", texts=["1"] * 40, numbers=[1] * 40), "both numbers and texts"),
    ]:
        with pytest.raises(grpc.RpcError, match=f"(?s)INVALID_ARGUMENT.*{message}"):
            score_columns(*columns[:-1], column)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.drop(columns="plan"), r"missing \(plan\)"),
        (TABLE.assign(charge="free"), "column 'charge': 'free' is not a number"),
        (TABLE.assign(born="02/03/1980"), "column 'born': '02/03/1980' is not an unambiguous date"),
    ],
)
def test_a_table_that_does_not_fit_the_schema_is_rejected(table, message, server):
    with Client(server.target) as client, pytest.raises(BadRequest, match=message):
        client.score(table, PROBS)


def test_the_commands_take_a_csv_and_show_its_schema(later_customers, tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    customers = sample_customers(1500)
    customers.table.assign(label=customers.labels).to_csv("train.csv", index=False)
    later_customers.table.loc[:99, "plan"] = "Trial"
    later_customers.table.drop(columns="position").to_csv("today.csv", index=False)

    def run_command(command):
        result = CliRunner().invoke(app, [*command.split(), "--json"])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    run_command("index train.csv -o store --column features=* --column categorical=months --column ignore=town")
    summary = run_command("info store")
    assert summary["categorical_columns"] == ["plan", "region", "autopay", "months"]
    assert summary["ignored_columns"]["town"] == "declared"

    run_command("score today.csv --store store --column features=* -o scores.csv --report report.html")
    assert pd.read_csv("scores.csv")["is_outlier"][:100].mean() > 0.5
    page.goto((tmp_path / "report.html").as_uri())
    select_tab(page, "Outliers")
    assert get_texts(page, ".unusual").count("plan Trial") >= 12


def test_an_audit_report_marks_unusual_columns_and_compares_conflicting_rows(tmp_path, page):
    table, probs, labels = sample_customers(1500)
    table.loc[7, "charge"] = 7000.5
    table.loc[::5, "town"] = "<img src=x onerror=alert(1)>"
    result = audit(dataset(table, probs, flip_labels(labels)[0]))
    write_audit_report(result, tmp_path / "report.html", name="customers")
    page.goto((tmp_path / "report.html").as_uri())

    row = result.scores["label_score"].argmax()
    (conflict_rows,), _ = result.find_conflicts(np.array([row]), 3)
    line = page.locator(".comparison").first.locator("tr", has_text="customer")
    assert line.locator("td").all_inner_texts() == table["customer"][[row, *conflict_rows]].tolist()
    assert has_no_injected_markup(page)
    select_tab(page, "Outliers")
    assert page.locator(".entry").first.locator(".unusual").all_inner_texts() == ["charge 7000.5"]
