"""Arguments and options that several commands share."""

import glob
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple, get_args

import click

from branchwise.contract.schema import check_name
from branchwise.errors import InputError
from branchwise.model.spec import Precision
from branchwise.storage.location import Location, is_uri, refuse_secret

PATH = click.Path(path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
precision_option = click.option(
    "--precision",
    type=click.Choice(get_args(Precision)),
    default="auto",
    help="Auto is the version's own if it has one, else bf16 on a GPU and fp32 on CPU.",
)
task_option = click.option("--task", help="Whose columns and questions DATA has, where there are several.")
overrides_argument = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")


def _refuse_nan(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if isinstance(value, float) and math.isnan(value):
        raise click.BadParameter("give a number")
    return value


def number_option(name: str, kind: click.ParamType, default: Any = None, help: str | None = None) -> Any:
    """Returns an option that shows its default, and refuses NaN, which click finds within any range."""
    return click.option(name, type=kind, default=default, show_default=True, callback=_refuse_nan, help=help)


def any_folder(context: click.Context, option: click.Parameter, value: str | None) -> Location | None:
    if value and Path(value).expanduser().is_file():
        raise click.BadParameter(f"{value} is a file. Give a folder.")
    return Location.at(value) if value is not None else None


def local_folder(context: click.Context, option: click.Parameter, value: str | None) -> Path | None:
    if value and is_uri(value):
        raise click.BadParameter("give a path, and not a URI.")
    folder = any_folder(context, option, value)
    return Path(folder.location) if folder else None


def existing_data(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    if value and not (is_uri(refuse_secret(value)) or glob.has_magic(value)):
        click.Path(exists=True).convert(value, option, context)
    return value


def web_address(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    if value and not value.startswith(("http://", "https://")):
        raise click.BadParameter("give the address of Ray's dashboard, as in http://127.0.0.1:8265")
    return refuse_secret(value).rstrip("/") if value else value


def base_url(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    if value and not value.startswith(("http://", "https://")):
        raise click.BadParameter("give the endpoint's root, as in http://127.0.0.1:8000")
    return value.rstrip("/").removesuffix("/systemone").removesuffix("/v1") if value else value


def address_option(is_required: bool = False, help: str = "The cluster's dashboard.") -> Any:
    """Returns --address. Only a command that always needs it takes it from the environment."""
    variable = "RAY_API_SERVER_ADDRESS" if is_required else None
    return click.option(
        "--address", required=is_required, envvar=variable, callback=web_address, metavar="URL", help=help
    )


@contextmanager
def keys_as_arguments() -> Iterator[None]:
    """Adds to an error that names a key of the source: a command with no recipe takes it as an argument."""
    try:
        yield
    except InputError as error:
        if "source's" not in str(error):
            raise
        raise InputError(f"{error} Here, give it as KEY=VALUE after the file.") from None


def job_name(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    try:
        return value if value is None else check_name(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def recipe_command(function: Callable[..., Any]) -> click.Command:
    path = click.argument("path", metavar="RECIPE", type=PATH)
    return click.command()(path(overrides_argument(json_option(function))))


class GivenData(NamedTuple):
    """DATA, and what says how to read it."""

    location: str | None
    overrides: Sequence[str]
    task: str | None

    def labelled(self, model: str, **names: Any) -> Any:
        """Returns it as the library takes it, or None."""
        if not self.location:
            if self.overrides or self.task:
                raise click.UsageError("KEY=VALUE and --task say how to read DATA, and there is none.")
            return None
        from branchwise_pipelines.ingest.labelled import labelled_data

        with keys_as_arguments():
            return labelled_data(model, self.location, self.overrides, self.task, **names)


def takes_data(parameter: Any = click.argument, name: str = "data", **settings: Any) -> Any:
    """Adds DATA, KEY=VALUE and --task, which reach the command as one `GivenData`."""

    def decorate(function: Callable[..., Any]) -> Any:
        @parameter(name, callback=existing_data, **settings)
        @overrides_argument
        @task_option
        @wraps(function)
        def command(data: str | None, overrides: Sequence[str], task: str | None, **others: Any) -> None:
            function(data=GivenData(data, overrides, task), **others)

        return command

    return decorate
