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
from typing import Annotated, TextIO
from urllib.parse import urlsplit

from chain_client.chain.rpc.endpoint import unquoted
from chain_client.cli.common.options import OptionGroup, panel
from chain_client.cli.common.output import warn
from chain_client.errors import UserError, missing_extra
from chain_client.node.events import Report
from chain_client.observe.background_sink import background_sink, write_lines
from chain_client.observe.event_files import write_event_files
from chain_client.observe.log import JsonLog, TextLog, warnings_as_events
from chain_client.observe.observer import Observer

_LOOPBACK = "127.0.0.1"
_MIN_REPORT_SECONDS = 1.0


class Logs(StrEnum):
    tui = "tui"
    tui_and_console = "tui-and-console"
    console = "console"
    json = "json"
    none = "none"


_option = panel("Monitoring")
_text = partial(_option, metavar="TEXT", parser=unquoted)


@dataclass(frozen=True, repr=False)
class ReportOptions(OptionGroup):
    logs: Annotated[
        Logs, _option("Log format. Without a terminal, tui prints plain lines.", "LOGS", case_sensitive=False)
    ] = Logs.tui
    write_log: Annotated[Path | None, _option("Also append the log to this file.", "WRITE_LOG")] = None
    events_dir: Annotated[Path | None, _option("Save every event in PATH/<wallet>/.", "EVENTS_DIR")] = None
    keep_event_files: Annotated[
        int, _option("Event files to keep, one per epoch. 0 keeps one.", "KEEP_EVENT_FILES", min=0)
    ] = 5
    metrics_local_port: Annotated[
        int | None, _option("Serve Prometheus /metrics and /health.", "METRICS_LOCAL_PORT", min=0, max=65535)
    ] = None
    metrics_host: Annotated[str, _option("Where to serve metrics. A container needs 0.0.0.0.")] = _LOOPBACK
    oltp_metrics_url: Annotated[str | None, _text("OTLP/HTTP URL for metrics.", "OLTP_METRICS_URL")] = None
    oltp_logs_url: Annotated[str | None, _text("OTLP/HTTP URL for logs.", "OLTP_LOGS_URL")] = None
    oltp_auth_header: Annotated[str | None, _text("OTLP Authorization header.", "OLTP_AUTH_HEADER")] = None
    oltp_report_interval: Annotated[
        float, _option("Seconds between OTLP reports. The minimum is 1.", "OLTP_REPORT_INTERVAL", min=0)
    ] = 60.0
    wandb_project: Annotated[
        str | None, _text("Weights & Biases project. Needs WANDB_API_KEY. Default: psyche.", "WANDB_PROJECT")
    ] = None
    wandb_run: Annotated[str | None, _text("W&B run name. Default: <run id>-<wallet>.", "WANDB_RUN")] = None
    wandb_group: Annotated[str | None, _text("W&B group.", "WANDB_GROUP")] = None
    wandb_entity: Annotated[str | None, _text("W&B user or team.", "WANDB_ENTITY")] = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Report]:
        """Validates the flags and opens the sinks. After that, no sink can stall or stop the node."""
        observer = Observer()
        async with AsyncExitStack() as stack:
            # Closed in reverse order, so that each sink receives the last warnings of those after it.
            for open_sink in (self._log_file, self._event_files, self._terminal, self._otel, self._wandb):
                open_sink(observer, stack)
            await self._metrics_server(observer, stack)
            stack.enter_context(warnings_as_events(observer))
            yield observer

    def _terminal(self, observer: Observer, stack: AsyncExitStack) -> None:
        from chain_client.observe.terminal.screen import full_screen, has_terminal

        if self.logs in (Logs.tui, Logs.tui_and_console) and has_terminal():
            stack.enter_context(full_screen(observer, keep_log=self.logs is Logs.tui_and_console))
        elif self.logs is not Logs.none and sys.stdout:
            self._log_to(sys.stdout, "standard output", warn, observer, stack)

    def _log_file(self, observer: Observer, stack: AsyncExitStack) -> None:
        if self.write_log is None:
            return
        try:
            file = stack.enter_context(_expand_home(self.write_log).open("a", encoding="utf-8"))
        except OSError as error:
            raise UserError(
                f"cannot write the log {self.write_log} ({error.strerror}); choose another --write-log"
            ) from None
        self._log_to(file, "the log file", observer.warn, observer, stack)

    def _log_to(
        self,
        stream: TextIO,
        name: str,
        on_error: Callable[[str], None],
        observer: Observer,
        stack: AsyncExitStack,
    ) -> None:
        write = stack.enter_context(background_sink(name, partial(write_lines, stream), on_error))
        observer.sinks.append(JsonLog(write) if self.logs is Logs.json else TextLog(write))

    def _event_files(self, observer: Observer, stack: AsyncExitStack) -> None:
        if self.events_dir is None:
            return
        root = _expand_home(self.events_dir)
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
        observer.sinks.append(JsonLog(lambda line: put((line, observer.status))))

    def _otel(self, observer: Observer, stack: AsyncExitStack) -> None:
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
        collector = otel.OtlpSettings(
            self.oltp_metrics_url, self.oltp_logs_url, header, max(interval, _MIN_REPORT_SECONDS)
        )
        observer.sinks.append(
            stack.enter_context(
                background_sink("OpenTelemetry", partial(otel.export, collector, observer), observer.warn)
            )
        )

    def _wandb(self, observer: Observer, stack: AsyncExitStack) -> None:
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
        observer.sinks.append(stack.enter_context(service.exporting(service.WandbSettings(*names), observer)))

    async def _metrics_server(self, observer: Observer, stack: AsyncExitStack) -> None:
        if self.metrics_local_port is not None:
            from chain_client.observe.metrics.server import serve_metrics

            host = self.metrics_host.strip() or _LOOPBACK  # an empty one would mean every address
            await stack.enter_async_context(serve_metrics(observer, host, self.metrics_local_port))
        elif self.metrics_host != _LOOPBACK:
            warn("--metrics-host has no effect without --metrics-local-port")


def _expand_home(path: Path) -> Path:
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
