"""The flags that say where a client's events go."""

import math
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO
from urllib.parse import urlsplit

from chain_client.chain.rpc.endpoint import unquoted
from chain_client.cli.common.options import OptionGroup, panel
from chain_client.cli.common.output import warn
from chain_client.errors import UserError, missing_extra
from chain_client.observe.background_sink import background_sink, write_lines

if TYPE_CHECKING:
    from chain_client.node.events import Report
    from chain_client.observe.observer import Observer

_LOOPBACK = "127.0.0.1"
_QUICKEST_REPORTS = 1.0


class Logs(StrEnum):
    tui = "tui"
    tui_and_console = "tui-and-console"
    console = "console"
    json = "json"
    none = "none"


_option = panel("Monitoring")


def _text(help: str, variable: str, metavar: str) -> Any:
    return _option(help, variable, metavar=metavar, parser=unquoted)


@dataclass(frozen=True, repr=False)
class ReportOptions(OptionGroup):
    logs: Annotated[
        Logs,
        _option(
            "tui, tui-and-console, console, json or none. Off a terminal, tui prints plain lines.",
            "LOGS",
            metavar="KIND",
            case_sensitive=False,
        ),
    ] = Logs.tui
    write_log: Annotated[
        Path | None, _option("Also append the log to this file.", "WRITE_LOG", metavar="FILE")
    ] = None
    events_dir: Annotated[
        Path | None, _option("Keep every event in DIR/<wallet>/.", "EVENTS_DIR", metavar="DIR")
    ] = None
    keep_event_files: Annotated[
        int,
        _option(
            "Files to keep there, one an epoch. The newest always stays.",
            "KEEP_EVENT_FILES",
            metavar="N",
            min=0,
        ),
    ] = 5
    metrics_local_port: Annotated[
        int | None,
        _option(
            "Serve /metrics, for Prometheus, and /health.",
            "METRICS_LOCAL_PORT",
            metavar="PORT",
            min=0,
            max=65535,
        ),
    ] = None
    metrics_host: Annotated[
        str, _option("Their address. A container needs 0.0.0.0.", None, metavar="HOST")
    ] = _LOOPBACK
    oltp_metrics_url: Annotated[
        str | None, _text("Send metrics here, by OTLP/HTTP.", "OLTP_METRICS_URL", "URL")
    ] = None
    oltp_logs_url: Annotated[
        str | None, _text("Send the log here, by OTLP/HTTP.", "OLTP_LOGS_URL", "URL")
    ] = None
    oltp_auth_header: Annotated[
        str | None, _text("Their Authorization header.", "OLTP_AUTH_HEADER", "VALUE")
    ] = None
    oltp_report_interval: Annotated[
        float,
        _option(
            "Between metrics. Less than 1 counts as 1.", "OLTP_REPORT_INTERVAL", metavar="SECONDS", min=0
        ),
    ] = 60.0
    wandb_project: Annotated[
        str | None,
        _text(
            "For Weights & Biases, which WANDB_API_KEY turns on. psyche if not given.",
            "WANDB_PROJECT",
            "NAME",
        ),
    ] = None
    wandb_run: Annotated[
        str | None, _text("Its run. <run id>-<wallet> if not given.", "WANDB_RUN", "NAME")
    ] = None
    wandb_group: Annotated[str | None, _text("Its group.", "WANDB_GROUP", "NAME")] = None
    wandb_entity: Annotated[str | None, _text("Its user or team.", "WANDB_ENTITY", "NAME")] = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator["Report"]:
        """Refuses bad flags. Once it has yielded, nothing that it has opened can stall or stop the node."""
        from chain_client.observe.log import warnings_as_events
        from chain_client.observe.observer import Observer

        observer = Observer()
        async with AsyncExitStack() as stack:
            # They close in reverse: the terminal shows the services' last words, and the files get its own.
            for open_sink in (self._log_file, self._event_files, self._terminal, self._otel, self._wandb):
                open_sink(observer, stack)
            await self._metrics_server(observer, stack)
            stack.enter_context(warnings_as_events(observer))
            yield observer

    def _terminal(self, observer: "Observer", stack: AsyncExitStack) -> None:
        from chain_client.observe.terminal.screen import full_screen, has_terminal

        if self.logs in (Logs.tui, Logs.tui_and_console) and has_terminal():
            stack.enter_context(full_screen(observer, keep_log=self.logs is Logs.tui_and_console))
        elif self.logs is not Logs.none and sys.stdout:
            self._log_to(sys.stdout, "standard output", warn, observer, stack)

    def _log_file(self, observer: "Observer", stack: AsyncExitStack) -> None:
        if self.write_log is None:
            return
        try:
            file = stack.enter_context(_at_home(self.write_log).open("a", encoding="utf-8"))
        except OSError as error:
            raise UserError(
                f"cannot write the log {self.write_log} ({error.strerror}); choose another --write-log"
            ) from None
        self._log_to(file, "the log file", observer.warn, observer, stack)

    def _log_to(
        self,
        stream: TextIO,
        name: str,
        complain: Callable[[str], None],
        observer: "Observer",
        stack: AsyncExitStack,
    ) -> None:
        from chain_client.observe.log import JsonLog, TextLog

        write = stack.enter_context(background_sink(name, partial(write_lines, stream), complain))
        observer.sinks.append(JsonLog(write) if self.logs is Logs.json else TextLog(write))

    def _event_files(self, observer: "Observer", stack: AsyncExitStack) -> None:
        from chain_client.observe.event_files import write_event_files
        from chain_client.observe.log import JsonLog

        if self.events_dir is None:
            return
        root = _at_home(self.events_dir)
        try:
            root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root).close()
        except OSError as error:
            raise UserError(
                f"cannot write in {root} ({error.strerror}); choose another --events-dir"
            ) from None
        put = stack.enter_context(
            background_sink(
                "the event log", partial(write_event_files, root, self.keep_event_files), observer.warn
            )
        )
        observer.sinks.append(JsonLog(lambda line: put((line, observer.picture))))

    def _otel(self, observer: "Observer", stack: AsyncExitStack) -> None:
        urls = {"--oltp-metrics-url": self.oltp_metrics_url, "--oltp-logs-url": self.oltp_logs_url}
        header, interval = self.oltp_auth_header or "", self.oltp_report_interval
        if not any(urls.values()):
            if header:
                warn(f"--oltp-auth-header has no effect without {' or '.join(urls)}")
            return
        # No message repeats a value: each may hold a key.
        for flag, url in urls.items():
            if url and not _is_http(url):
                raise UserError(
                    f"{flag} is not an HTTP URL; give one such as http://localhost:4318/v1/{flag.split('-')[3]}"
                )
        if not (header.isascii() and header.isprintable()):
            raise UserError(
                "--oltp-auth-header is not one line of ASCII; give a value such as 'Bearer TOKEN'"
            )
        if not math.isfinite(interval):
            raise UserError("--oltp-report-interval is not a length of time; give seconds, such as 60")
        try:
            from chain_client.observe.metrics import otel
        except ImportError:
            raise missing_extra("otel", "OpenTelemetry") from None
        collector = otel.Collector(
            self.oltp_metrics_url, self.oltp_logs_url, header, max(interval, _QUICKEST_REPORTS)
        )
        observer.sinks.append(
            stack.enter_context(
                background_sink("OpenTelemetry", partial(otel.export, collector, observer), observer.warn)
            )
        )

    def _wandb(self, observer: "Observer", stack: AsyncExitStack) -> None:
        names = self.wandb_project, self.wandb_run, self.wandb_group, self.wandb_entity
        if not unquoted(os.environ.get("WANDB_API_KEY", "")):
            if any(names):
                raise UserError(
                    "a --wandb flag or its variable is given without WANDB_API_KEY; set that, or remove them"
                )
            return
        try:
            from chain_client.observe.metrics import weights_and_biases as service
        except ImportError:
            if any(names):
                raise missing_extra("wandb", "Weights & Biases") from None
            # The key alone may be there for some other program.
            warn(f"WANDB_API_KEY has no effect: {missing_extra('wandb', 'Weights & Biases')}")
            return
        observer.sinks.append(stack.enter_context(service.exporting(service.Destination(*names), observer)))

    async def _metrics_server(self, observer: "Observer", stack: AsyncExitStack) -> None:
        if self.metrics_local_port is not None:
            from chain_client.observe.metrics.server import serve_metrics

            host = self.metrics_host.strip() or _LOOPBACK  # an empty one would mean every address
            await stack.enter_async_context(serve_metrics(observer, host, self.metrics_local_port))
        elif self.metrics_host != _LOOPBACK:
            warn("--metrics-host has no effect without --metrics-local-port")


def _at_home(path: Path) -> Path:
    """No shell has expanded the ~ of a path in an env file."""
    try:
        return path.expanduser()
    except RuntimeError:
        raise UserError(f"{path} starts with an unknown user's home; give the whole path") from None


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
