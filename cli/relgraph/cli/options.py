"""The arguments and options that several commands share, and their parsing and validation."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from relgraph.core.errors import InputError
lazy from relgraph.core.classes import Classes
lazy from relgraph.indexer.dataset import Dataset
lazy from relgraph.indexer.files import check_destination, read
lazy from relgraph.indexer.files.directories import is_read_as_data

Command = Callable[..., None]


def _validate_report_path(path: Path | None) -> Path | None:
    """This runs while the options are parsed, so a wrong path fails before any long computation."""
    if path and path.suffix.lower() not in (".html", ".htm"):
        raise typer.BadParameter(f"{path} must end in .html")
    if path and not path.parent.is_dir():
        raise typer.BadParameter(f"the directory {path.parent} does not exist")
    return path


DataArgument = Annotated[
    Path,
    typer.Argument(
        exists=True, help="A .npz, .safetensors, .pt, .parquet, .arrow, .jsonl or .csv file, or a directory."
    ),
]
StoreArgument = Annotated[Path, typer.Argument(help="A store directory, written by `relgraph index`.")]
ColumnsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="ROLE=NAME",
        help="Select a role, as in features=embedding, or declare column types, as in categorical=a,b or ignore=c.",
    ),
]
LabelsOption = Annotated[
    Path | None,
    typer.Option("--labels", exists=True, help="A table of ids and labels. Rows that it omits keep their labels."),
]
OutputTableOption = Annotated[
    Path, typer.Option("--output", "-o", dir_okay=False, help="The .csv or .parquet file to write.")
]
ReportOption = Annotated[
    Path | None,
    typer.Option("--report", dir_okay=False, callback=_validate_report_path, help="Also write this HTML report."),
]
PreviewsOption = Annotated[bool, typer.Option("--previews", help="Add each row's preview to the output table.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def with_option_group(parameter_name: str, factory: Callable[..., object]) -> Callable[[Command], Command]:
    """Replace a command's parameter with the parameters of `factory`, and pass the factory's result in its stead.

    Typer reads only a command's own signature, so a group of shared options must be spliced into it.
    """
    group_parameters = signature(factory).parameters

    def decorator(command: Command) -> Command:
        @wraps(command)
        def wrapper(**options: Any) -> None:
            group_options = {name: options.pop(name) for name in group_parameters}
            options[parameter_name] = factory(**group_options)
            command(**options)

        parameters: list[Parameter] = []
        for parameter in signature(command).parameters.values():
            parameters.extend(group_parameters.values() if parameter.name == parameter_name else [parameter])
        # Only keyword-only parameters may mix those with and without defaults in any order.
        parameters = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]
        wrapper.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorator


def check_output_path(output_path: Path, *input_paths: Path | None) -> None:
    """Raise unless `output_path` is writable, and neither replaces an input file nor becomes a shard of one."""
    check_destination(output_path)
    for input_path in filter(None, input_paths):
        if input_path.is_dir() and is_read_as_data(output_path, input_path):
            raise InputError(
                f"will not overwrite or add to the input: --output {output_path} would be read as data; "
                f"choose a path outside {input_path}"
            )
        if output_path.exists() and output_path.samefile(input_path):
            raise InputError(f"will not overwrite the input file {output_path}; choose another --output")


def parse_column_options(column_options: list[str] | None) -> dict[str, str]:
    """Return the column name for each role, from the values of `--column`."""
    name_by_role = {}
    for option in column_options or ():
        role, _, name = option.partition("=")
        if not name:
            raise typer.BadParameter(
                f"expected ROLE=NAME, such as features=embedding, but got {option!r}", param_hint="--column"
            )
        name_by_role[role] = name
    return name_by_role


def read_dataset(
    path: Path,
    column_options: list[str] | None,
    labels_path: Path | None = None,
    *,
    training_classes: Classes | None = None,
    class_count: int | None = None,
    is_calibration: bool = False,
) -> Dataset:
    """Without `training_classes`, the file is read as training data, which must have labels."""
    return read(
        path,
        columns=parse_column_options(column_options),
        labels_table=labels_path,
        classes=training_classes,
        class_count=class_count,
        needs_labels=training_classes is None,
        is_secondary=is_calibration,
    )
