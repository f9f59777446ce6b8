"""`relgraph drift`, `accept`, `forget` and `reload`. Each calls every replica that `--server` resolves to."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Annotated

import typer

from relgraph.cli.connection_options import ConnectionOptions
from relgraph.cli.drift_display import print_alert, print_drift_report
from relgraph.cli.options import JsonOption, with_option_group
from relgraph.cli.terminal import print_json, print_table, stdout_console
lazy from relgraph.client import Client, DriftAlert


@with_option_group("connection", ConnectionOptions)
def run_drift(
    connection: ConnectionOptions,
    watch: Annotated[bool, typer.Option("--watch", help="Keep printing alerts as they fire and resolve.")] = False,
    history: Annotated[bool, typer.Option("--history", help="Show past alerts, oldest first.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the drift status of each source."""
    if history and watch:
        raise typer.BadParameter("pass either --history or --watch, not both")
    with connection.open_client() as client:
        if history:
            _print_history(client.history(), as_json)
        elif watch:
            _watch_alerts(client, as_json)
        else:
            _print_status(client, as_json)


def _print_history(alerts: list[DriftAlert], as_json: bool) -> None:
    if as_json:
        print_json([asdict(alert) for alert in alerts])
    elif alerts:
        _print_alerts(alerts)
    else:
        stdout_console.print("There have been no alerts.")


def _watch_alerts(client: Client, as_json: bool) -> None:
    reports = client.drift()  # This also fails at once if no replica is reachable.
    if as_json:
        for alert in client.watch():
            print_json(asdict(alert))
        return
    for report in reports:
        print_drift_report(report)
    _print_alerts(client.watch())


def _print_status(client: Client, as_json: bool) -> None:
    reports = client.drift()
    if as_json:
        print_json([asdict(report) for report in reports])
        return
    for report in reports:
        print_drift_report(report)
    for report in reports:
        for status in report.sources:
            _print_alerts(status.alerts)


def _print_alerts(alerts: Iterable[DriftAlert]) -> None:
    for alert in alerts:
        print_alert(alert)


@with_option_group("connection", ConnectionOptions)
def run_accept(
    source: Annotated[str, typer.Argument(help="The source whose distribution has legitimately changed.")],
    connection: ConnectionOptions,
    as_json: JsonOption = False,
) -> None:
    """Make a source's recent traffic its drift baseline. Requires the admin token."""
    with connection.open_client(admin=True) as client:
        row_count_by_replica = client.accept(source)
    if as_json:
        print_json([{"replica": replica, "baseline_rows": count} for replica, count in row_count_by_replica.items()])
    else:
        print_table(["replica", "rows in the new baseline"], row_count_by_replica.items())


@with_option_group("connection", ConnectionOptions)
def run_forget(
    source: Annotated[str, typer.Argument(help="The source's name, or a pattern such as 'cam-*'.")],
    connection: ConnectionOptions,
    as_json: JsonOption = False,
) -> None:
    """Delete a source's recent rows, alerts and accepted baseline. Requires the admin token."""
    with connection.open_client(admin=True) as client:
        replicas = client.forget(source)
    if as_json:
        print_json(replicas)
    else:
        print_table(["deleted on replica"], [[replica] for replica in replicas])


@with_option_group("connection", ConnectionOptions)
def run_reload(
    connection: ConnectionOptions,
    force: Annotated[
        bool, typer.Option("--force", help="Load the store even if its features, classes or model id differ.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Make the server reload its store directory. Requires the admin token."""
    with connection.open_client(admin=True) as client:
        store_infos = client.reload(force=force)
    if as_json:
        print_json([asdict(info) for info in store_infos])
    else:
        rows = [(info.replica, info.store_id, info.model_id) for info in store_infos]
        print_table(["replica", "store", "model"], rows)
