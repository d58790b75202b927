"""Metrics and logs for an OpenTelemetry collector, over OTLP/HTTP. Needs the `otel` extra."""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain

from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.logs import SeverityNumber
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource

from chain_client.node import events
from chain_client.observe.log import TextLog
from chain_client.observe.metrics.table import METRICS, PREFIX, Metric
from chain_client.observe.observer import Observer

_SCOPE = "psyche_client"
_LOG_SECONDS = 4.0
_SECONDS_BETWEEN_COMPLAINTS = 600.0
_EARLY_EVENTS = 1000


@dataclass(frozen=True, repr=False)
class Collector:
    """Its URLs and header may hold keys."""

    metrics_url: str | None
    logs_url: str | None
    authorization: str | None
    interval: float

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": self.authorization} if self.authorization else {}


def export(collector: Collector, observer: Observer, happenings: Iterator[events.Event]) -> None:
    early = deque[events.Event](maxlen=_EARLY_EVENTS)  # until it is known whose they are
    for event in happenings:
        early.append(event)
        if isinstance(event, events.Started):
            resource = _resource(event)
            break
    else:
        return
    with _failures_as_warnings(observer.warn), ExitStack() as stack:
        log = stack.enter_context(_logs(collector, resource)) if collector.logs_url else None
        if collector.metrics_url:
            stack.enter_context(_metrics(collector, resource, observer))
        for event in chain(early, happenings):
            if log:
                log(event)


def _resource(started: events.Started) -> Resource:
    """Upstream's service, so that its dashboards find us."""
    return Resource.create(
        {
            "service.name": "psyche-solana-client",
            "service.namespace": "psyche",
            "service.instance.id": started.wallet,
            "deployment.environment.name": os.environ.get("DEPLOYMENT_ENV") or "development",
            "run.id": started.run_id,
        }
    )


@contextmanager
def _metrics(collector: Collector, resource: Resource, observer: Observer) -> Iterator[None]:
    def observe(metric: Metric, _: CallbackOptions) -> list[Observation]:
        return [Observation(value, labels) for labels, value in metric.samples(observer.picture)]

    exporter = OTLPMetricExporter(collector.metrics_url, headers=collector.headers)
    reader = PeriodicExportingMetricReader(exporter, 1000 * collector.interval)
    provider = MeterProvider([reader], resource, shutdown_on_exit=False)
    meter = provider.get_meter(_SCOPE)
    for metric in METRICS:
        name, callbacks = PREFIX + metric.name, [partial(observe, metric)]
        if metric.is_counter:
            meter.create_observable_counter(name, callbacks, description=metric.help)
        else:
            meter.create_observable_gauge(name, callbacks, description=metric.help)
    try:
        yield
    finally:
        provider.shutdown()  # which exports once more


@contextmanager
def _logs(collector: Collector, resource: Resource) -> Iterator[events.Report]:
    def emit(line: str) -> None:
        severity = SeverityNumber.WARN if line.startswith("warning: ") else SeverityNumber.INFO
        logger.emit(body=line, severity_number=severity, severity_text=severity.name)

    exporter = OTLPLogExporter(collector.logs_url, headers=collector.headers)
    provider = LoggerProvider(resource, shutdown_on_exit=False)
    provider.add_log_record_processor(
        BatchLogRecordProcessor(exporter, schedule_delay_millis=1000 * _LOG_SECONDS)
    )
    logger = provider.get_logger(_SCOPE)
    try:
        yield TextLog(emit, with_time=False)
    finally:
        provider.shutdown()


@contextmanager
def _failures_as_warnings(warn: Callable[[str], None]) -> Iterator[None]:
    """The library's own words quote URLs and headers, so only an HTTP status is passed on."""

    class Summarize(logging.Handler):
        complained = -math.inf

        def emit(self, record: logging.LogRecord) -> None:
            if time.monotonic() - self.complained > _SECONDS_BETWEEN_COMPLAINTS:
                self.complained = time.monotonic()
                status = "".join(f" (HTTP {code})" for code in record.args or () if code in range(400, 600))
                warn(f"the OpenTelemetry collector takes no data{status}; check it, and the --oltp flags")

    logger, handler = logging.getLogger("opentelemetry.exporter"), Summarize(logging.WARNING)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
