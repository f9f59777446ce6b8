"""The live page in a real browser, and the timelines that it plots."""

import json
import re
import signal
import subprocess
import threading
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from browsers import (
    INJECTION_TEXT,
    PHONE_VIEWPORT,
    get_texts,
    has_no_injected_markup,
    is_within_viewport,
    open_checked_page,
)
from playwright.sync_api import expect
from servers import RELGRAPH_COMMAND, get_statuses, run_server, wait_until
from synthetic import to_arrays

from relgraph.client import Client
from relgraph.service.frontends.http import timeline

EMPTY_SUMMARY = "No rows have been received yet."
HEALTHY_SUMMARY = "No source is degraded."
FETCH_CROSS_ORIGIN = """async ([url, body]) => Promise.all([
    fetch(url + "v1/store"),
    fetch(url + "v1/score", { method: "POST", body, headers: { "Content-Type": "application/json" } }),
    fetch(url + "v1/score", { method: "POST", body, mode: "no-cors" }),
].map((request) => request.then((response) => response.text(), () => "")))"""


@pytest.fixture
def server(store, tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "SAMPLE_INTERVAL_SECONDS", 0.05)
    with run_server(store, tmp_path / "state", http_port=0) as server:
        yield server


@pytest.fixture
def page(browser):
    with open_checked_page(browser) as page:
        yield page


def get_url(server):
    return f"http://127.0.0.1:{server.http_port}/"


def test_it_shows_a_source_degrade_and_recover(server, client, data_generator, page):
    page.goto(get_url(server))
    summary = page.locator("#summary")
    expect(summary).to_have_text(EMPTY_SUMMARY)
    for seed, source in enumerate(["a", "b", "camera"]):
        client.score(**to_arrays(data_generator.sample_rows(1000, seed)), source=source)
    expect(page.locator(".source svg")).to_have_count(9)
    expect(summary).to_have_text(HEALTHY_SUMMARY)

    ids = [f"frame{row_index}" for row_index in range(2500)]
    client.score(**to_arrays(data_generator.sample_ood_rows(2500)), ids=ids, source="camera")
    expect(summary).to_contain_text("1 of 3 sources is degraded: camera has out-of-distribution rows")
    status = get_statuses(client)["camera"]
    first_card = page.locator(".source").first
    expect(first_card.locator("h3")).to_have_text("camera")
    expect(first_card.locator(".legend b").first).to_have_text(f"{status.estimated_accuracy:.1%}")

    ood_alert = next(alert for alert in status.alerts if alert.kind == "foreign")
    assert ood_alert.ids
    alert_item = first_card.locator(".alerts li", has_text="out of distribution")
    expect(alert_item).to_contain_text(f"row {ood_alert.onset_row:,}")
    expect(alert_item).to_contain_text(" ".join(ood_alert.ids))
    expected_comparison = f"camera{status.divergence:.2f}{status.divergence_from_others:.2f}"
    expect(page.locator("#comparison tbody tr").first).to_have_text(expected_comparison)

    outlier_chart = first_card.locator(".chart", has_text="Outliers")
    expect(outlier_chart.locator(".legend b")).to_have_text(re.compile(r"^[3-9]\d\.|^100"))
    y_coordinates = re.findall(r" ([\d.]+)h0", outlier_chart.locator(".line").get_attribute("d"))
    assert float(y_coordinates[0]) > 90 > float(y_coordinates[-1])

    client.score(**to_arrays(data_generator.sample_rows(6000, seed=9)), source="camera")
    expect(summary).to_have_text(HEALTHY_SUMMARY)
    expect(page.locator("#history tbody tr").first).to_contain_text("recovered")
    assert {url.startswith(get_url(server)) for url in page.requested_urls} == {True}


def test_sources_with_markup_in_their_names_can_be_paged_and_searched_on_a_phone(server, client, data_generator, page):
    names = [f"{INJECTION_TEXT}&source={'x' * 100}{number:02}" for number in range(14)]
    for name in names:
        client.score(**to_arrays(data_generator.sample_rows(120)), source=name)
    ids = [f"{INJECTION_TEXT}{row_index}" for row_index in range(300)]
    client.score(**to_arrays(data_generator.sample_ood_rows(300)), ids=ids, source=names[-1])

    page.set_viewport_size(PHONE_VIEWPORT)
    page.goto(get_url(server))
    expect(page.locator(".source h3")).to_have_count(6)
    shown_names = get_texts(page, ".source h3")
    assert shown_names[0] == names[-1]
    assert has_no_injected_markup(page)
    assert is_within_viewport(page)
    for _ in range(2):
        page.locator("#sources").get_by_label("Next page").click()
        shown_names += get_texts(page, ".source h3")
    assert sorted(shown_names) == names

    page.get_by_label("Find a source").fill("X07")
    expect(page.locator(".source h3")).to_have_text([names[7]])
    expect(page.locator(".source .chart")).to_have_count(3)


def test_it_asks_for_a_token_and_reports_a_lost_connection(store, data_generator, page, tmp_path):
    with ExitStack() as server_lifetime:
        server = server_lifetime.enter_context(run_server(store, tmp_path, http_port=0, tokens=("secret",)))
        with Client(server.target, token="secret") as client:
            client.score(**to_arrays(data_generator.sample_rows(5)), source="private")
        assert "private" not in page.goto(get_url(server)).text()
        for token, expected_text in (("wrong", "The token was rejected."), ("secret", "private")):
            page.get_by_label("needs a token").fill(token)
            page.keyboard.press("Enter")
            expect(page.get_by_text(expected_text)).to_be_visible()
        page.reload()
        expect(page.locator(".source h3")).to_have_text("private")
        server_lifetime.close()
        expect(page.get_by_role("alert")).to_contain_text("out of date")
    assert not [url for url in page.requested_urls if "secret" in url]


def test_another_origin_can_only_link_to_it(server, data_generator, browser, tmp_path):
    url = get_url(server)
    (tmp_path / "index.html").write_text(f'<a href="{url}">live</a><iframe src="{url}"></iframe>')
    body = json.dumps({name: array.tolist() for name, array in to_arrays(data_generator.sample_rows(1)).items()})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as other_site:
        threading.Thread(target=other_site.serve_forever, daemon=True).start()
        with browser.new_page() as page:
            page.goto(f"http://127.0.0.1:{other_site.server_port}/")
            assert page.evaluate(FETCH_CROSS_ORIGIN, [url, body]) == ["", "", ""]
            assert page.frames[1].locator("#summary").count() == 0
            page.get_by_role("link").click()
            expect(page.locator("#summary")).to_have_text(EMPTY_SUMMARY)
        other_site.shutdown()
    assert server.read_metric("relgraph_requests_total", method="Score") is None


def test_a_timeline_is_downsampled_and_is_deleted_with_its_source(server, client, data_generator, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_RECENT_POINTS", 4)
    monkeypatch.setattr(timeline, "MAX_DOWNSAMPLED_POINTS", 3)
    sampler = timeline.TimelineSampler(server.engine)
    is_outlier = []
    for step in range(20):
        rows = data_generator.sample_rows(250, step) if step < 19 else data_generator.sample_ood_rows(250)
        is_outlier += client.score(**to_arrays(rows), source="a").is_outlier.tolist()
        sampler.sample_rates(now=100 * step)
    sampler.sample_rates(now=5000)

    (result,) = sampler.get_timelines(["a", "unknown"])
    assert result.time == [900, 1200, 1500, 1600, 1700, 1800, 1900]
    assert result.outlier_rate[-2:] == pytest.approx([sum(is_outlier[-750:-250]) / 500, sum(is_outlier[-500:]) / 500])
    assert result.wrong_label_rate[-2] == pytest.approx(data_generator.label_noise_rate, abs=0.03)

    client.forget("a")
    sampler.sample_rates(now=6000)
    assert sampler.get_timelines(["a"]) == []


def test_the_demo_serves_the_page_until_it_is_interrupted(page, tmp_path):
    output_path = tmp_path / "stdout"
    command = [*RELGRAPH_COMMAND, "demo", "--http-port", "0"]
    with output_path.open("w") as output_file, subprocess.Popen(command, stdout=output_file) as process:
        try:
            url_match = wait_until(lambda: re.search(r"http://\S+/", output_path.read_text()), timeout_seconds=180)
            page.goto(url_match[0])
            expect(page.locator("#summary")).to_contain_text("drifting has out-of-distribution rows")
            row_count_tile = page.locator("#tiles > div", has_text="Rows")
            expect(row_count_tile).not_to_have_text(row_count_tile.text_content())
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()
