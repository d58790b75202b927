"""The flags that say where a client's events go."""

import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from chain_client.cli.options import OptionGroup
from chain_client.cli.output import warn
from chain_client.errors import UserError

if TYPE_CHECKING:
    from chain_client.node.events import Event, Report


class Logs(StrEnum):
    console = "console"
    json = "json"
    none = "none"
    tui = "tui"
    tui_and_console = "tui-and-console"


@dataclass(frozen=True, repr=False)
class ReportOptions(OptionGroup):
    logs: Annotated[Logs, typer.Option(envvar="LOGS", case_sensitive=False, metavar="console|json|none")] = (
        Logs.console
    )
    write_log: Annotated[
        Path | None, typer.Option(envvar="WRITE_LOG", help="Also append the log to this file.")
    ] = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator["Report"]:
        with ExitStack() as files:
            yield _reporter(self.logs, self.write_log, files)


def _reporter(logs: Logs, file: Path | None, files: ExitStack) -> "Report":
    from chain_client.observe.log import JsonLog, TextLog, warnings_as_events

    if logs in (Logs.tui, Logs.tui_and_console):
        warn(f"--logs {logs} prints plain lines: this client has no terminal interface")
    streams = [] if logs is Logs.none else [sys.stdout]
    try:
        streams += [files.enter_context(file.open("a", encoding="utf-8"))] if file else []
    except OSError as error:
        raise UserError(
            f"cannot write the log {file} ({error.strerror}); choose another --write-log"
        ) from None
    sinks = [JsonLog(stream) if logs is Logs.json else TextLog(stream) for stream in streams]

    def report(event: "Event") -> None:
        for sink in list(sinks):
            try:
                sink(event)
            except OSError as error:  # a full disk or a closed pipe is no reason to lose an epoch
                sinks.remove(sink)
                with suppress(OSError):
                    warn(f"a log can no longer be written ({error.strerror}); training goes on without it")

    files.enter_context(warnings_as_events(report))
    return report
