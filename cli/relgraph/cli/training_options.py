"""What `audit` and `index` share: the model's settings, reading the training data, and the preflight checks."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from relgraph.cli.options import read_dataset
from relgraph.cli.terminal import stderr_console
from relgraph.core.graph.kernel import Kernel
from relgraph.core.model.model import Head, Settings
lazy from relgraph.core.runtime.ranks import is_leader, verify_same_input
lazy from relgraph.indexer.dataset import Dataset
lazy from relgraph.indexer.files import read_head
lazy from relgraph.indexer.forecast import check_memory, estimate_cpu_seconds, estimate_working_bytes

MIN_REPORTED_MINUTES = 0.5
"""The resource estimate is printed only for a run that is expected to take at least this long."""

HeadOption = Annotated[
    Path | None,
    typer.Option("--head", exists=True, help="The classifier's last layer, to compute probabilities from features."),
]
TrustClassOrderOption = Annotated[
    bool, typer.Option("--trust-class-order", help="Continue even if entire classes are predicted as other classes.")
]


def create_settings(
    reference_size: Annotated[
        int | None,
        typer.Option(help="The size of relation_outlier's reference set. By default 1% of DATA, and at least 4,000."),
    ] = None,
    keep_flagged: Annotated[
        bool, typer.Option("--keep-flagged", help="Allow rows with flagged labels in the reference set.")
    ] = False,
    temperature: Annotated[
        float, typer.Option(help="The kernel's exponent for cut_score and conflicts.")
    ] = Kernel.temperature,
    outlier_temperature: Annotated[
        float, typer.Option(help="The kernel's exponent for relation_outlier.")
    ] = Settings.outlier_temperature,
    cutoff: Annotated[float, typer.Option(help="Similarities up to this value are set to 0.")] = Kernel.cutoff,
    penalty: Annotated[
        float, typer.Option(help="The cut_score above which a row joins the noisy set.")
    ] = Settings.penalty,
    similarity: Annotated[
        Literal["cosine", "rbf"], typer.Option(help="The kernel's feature similarity.")
    ] = Kernel.similarity,
    gamma: Annotated[float, typer.Option(help="The inverse bandwidth of the rbf similarity.")] = Kernel.gamma,
    use_probs: Annotated[bool, typer.Option(help="Whether the kernel also compares probabilities.")] = Kernel.use_probs,
    exact: Annotated[
        bool,
        typer.Option("--exact", help="Compute all pairs. Otherwise, above 200,000 rows, cut_score may be off by 0.01."),
    ] = False,
) -> Settings:
    kernel = Kernel(temperature, cutoff, similarity, gamma, use_probs)
    return Settings(kernel, outlier_temperature, penalty, reference_size, keep_flagged, exact)


def merge_settings(stored_settings: Settings, context: typer.Context) -> Settings:
    """Return a store's settings, overridden by the options that were passed explicitly."""
    values = asdict(stored_settings)
    values.update(values.pop("kernel"))
    for name in values:
        parameter_source = context.get_parameter_source(name)
        if parameter_source and parameter_source.name != "DEFAULT":
            values[name] = context.params[name]
    return create_settings(**values)


def read_training_data(
    path: Path, column_options: list[str] | None, labels_path: Path | None, head_path: Path | None
) -> tuple[Dataset, Head | None]:
    head = read_head(head_path) if head_path else None
    class_count = len(head.bias) if head else None
    data = read_dataset(path, column_options, labels_path, class_count=class_count)
    if data.probs is None and head is None:
        stderr_console.print(
            "Found no probs or logits, so a classifier will be fitted. "
            "If the data has them under another name, pass --column probs=NAME."
        )
    return data, head


def run_preflight_checks(data: Dataset, settings: Settings) -> None:
    """Raise if the ranks' inputs differ or memory is insufficient. For a long run, print its estimated cost."""
    verify_same_input(data.features, data.labels, settings)
    check_memory(data)
    minutes = estimate_cpu_seconds(data, settings) / 60
    if minutes >= MIN_REPORTED_MINUTES and is_leader():
        gigabytes = (estimate_working_bytes(data) + data.features.nbytes) / 1e9
        stderr_console.print(
            f"Expect about {gigabytes:,.1f} GB of memory, and roughly {minutes:,.1f} minutes without a GPU."
        )
