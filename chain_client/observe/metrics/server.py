"""Prometheus text and a health check, over HTTP. They are served by the node's own event loop."""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from chain_client.node import events
from chain_client.observe.client_status import ClientStatus
from chain_client.observe.metrics.table import METRICS, PREFIX
from chain_client.observe.observer import Observer
from chain_client.observe.serving import listen, serving

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(frozen=True)
class _Families(Collector):
    picture: ClientStatus

    def collect(self) -> Iterator[Metric]:
        if started := self.picture.started:
            identity = {"run_id": started.run_id, "wallet": started.wallet}
            yield InfoMetricFamily(f"{PREFIX}client", "Whose figures these are", value=identity)
        for metric in METRICS:
            kind = CounterMetricFamily if metric.is_counter else GaugeMetricFamily
            family = kind(PREFIX + metric.name, metric.help, labels=[metric.label] if metric.label else [])
            for labels, value in metric.samples(self.picture):
                family.add_metric(list(labels.values()), value)
            if family.samples:
                yield family


def _health(picture: ClientStatus) -> dict[str, object]:
    phase, fault = picture.phase, picture.fault(time.monotonic())
    return {
        "healthy": fault is None,
        "reason": fault,
        "run_state": phase.run_state if phase else None,
        "role": phase.role if phase else None,
        "step": phase.step if phase else None,
    }


async def _send_metrics(observer: Observer, _: web.Request) -> web.Response:
    return web.Response(
        body=generate_latest(_Families(observer.picture)), headers={"Content-Type": _TEXT_FORMAT}
    )


async def _send_health(observer: Observer, _: web.Request) -> web.Response:
    document = _health(observer.picture)
    return web.json_response(document, status=200 if document["healthy"] else 503)


ROUTES = {"/metrics": _send_metrics, "/health": _send_health}


@asynccontextmanager
async def serve_metrics(observer: Observer, host: str, port: int) -> AsyncIterator[None]:
    """As upstream does, it only warns if the port cannot be had."""
    app = web.Application()
    app.add_routes(web.get(path, partial(answer, observer)) for path, answer in ROUTES.items())
    async with AsyncExitStack() as stack:
        try:
            listener = stack.enter_context(listen(host, port))
        except OSError as error:
            observer.warn(
                f"no metrics are served ({error.strerror}); check --metrics-local-port and --metrics-host"
            )
        else:
            url = await stack.enter_async_context(serving(app, listener))
            observer(events.Notice(f"metrics are at {url}/metrics"))
        yield
