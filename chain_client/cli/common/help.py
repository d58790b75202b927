"""Command classes that keep Python's types and numeric limits out of `--help`."""

from functools import partial
from typing import Any

from typer.core import TyperCommand, TyperGroup

_PLACEHOLDERS = {"<bool>": "", "<int>": "N", "<float>": "NUMBER", "<path>": "PATH", "<str>": "TEXT"}


def placeholder(parameter: Any, ctx: Any) -> str:
    """What stands for an option's value in help. Empty for a flag or an argument."""
    if parameter.param_type_name == "argument":
        return ""
    kind = parameter.display_type(ctx).replace(" range", "")
    return parameter.metavar or _PLACEHOLDERS.get(kind, kind.strip("<>"))


def _tidy(command: TyperCommand | TyperGroup, ctx: Any) -> None:
    for parameter in list[Any](command.get_params(ctx)):
        parameter.display_type_rich = partial(placeholder, parameter)
        parameter.min = parameter.max = None  # only displayed: Typer validates against its own copy


class PlainCommand(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _tidy(self, ctx)
        super().format_help(ctx, formatter)


class PlainGroup(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _tidy(self, ctx)
        super().format_help(ctx, formatter)
