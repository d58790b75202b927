"""Upstream's `train` flags that this client cannot honour. Each is warned of, never ignored."""

import os
from collections.abc import Iterator, Sequence
from difflib import get_close_matches

import typer

_WITHOUT_EFFECT = {
    flag: reason
    for flags, reason in [
        ("grad-accum-in-fp32", "the engine chooses the gradients' type"),
        ("sidecar-port", "workers choose their own ports"),
        ("dummy-training-delay-secs", "there is no dummy model"),
        ("max-concurrent-downloads", "downloads of results pace themselves"),
        ("write-gradients-dir optim-stats-steps", "the optimizer's internals are not recorded"),
        ("oltp-tracing-url", "this client records no traces"),
    ]
    for flag in flags.split()
}
_SWITCHES = ("grad-accum-in-fp32",)


def warnings_for(context: typer.Context) -> list[str]:
    """From the arguments that the command did not recognise, and from the environment."""
    known = [name for parameter in context.command.params for name in parameter.opts]
    given = {f"--{flag}": flag for flag in _flags(context.args, known)}
    for flag in _WITHOUT_EFFECT:
        variable = flag.upper().replace("-", "_")
        if os.environ.get(variable, "").strip('" ').lower() not in ("", "false"):
            given[variable] = flag
    return [f"{name} has no effect: {_WITHOUT_EFFECT[flag]}" for name, flag in given.items()]


def _flags(arguments: Sequence[str], known: Sequence[str]) -> Iterator[str]:
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith("-"):  # not repeated: it could be a secret
            raise typer.BadParameter("an argument belongs to no option; see --help")
        name, has_value, _ = argument.partition("=")
        flag = name.removeprefix("--")
        if flag not in _WITHOUT_EFFECT:
            guess = get_close_matches(name, known, 1)
            raise typer.BadParameter(
                f"no such option: {name}; {f'did you mean {guess[0]}?' if guess else 'see --help'}"
            )
        if not has_value and flag not in _SWITCHES:
            next(remaining, None)
        yield flag
