"""One process's share of a request: its id in the log, a line when it ends, and with the `otel` extra a span.

A span's parent is passed by hand, as a W3C `traceparent`. So nothing depends on which task is running.
"""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from serving_core.errors import SetupError
from serving_core.telemetry.logs import REQUEST_ID, REQUESTS

_EXPORT_S = 2  # at exit too, so an absent collector cannot hold a drain up


@dataclass
class Span:
    request_id: str = ""
    traceparent: str = ""  # for the next process; empty if nothing is traced
    fields: dict[str, str | int | float] = field(default_factory=dict)  # never a prompt, an answer or a key
    stages: list[tuple[str, float, float]] = field(default_factory=list)  # name, start and end by the monotonic clock
    failure: str = ""


class Tracer:
    @contextlib.contextmanager
    def serving(self, name: str, request_id: str, traceparent: str) -> Iterator[Span]:
        span, before = Span(request_id), REQUEST_ID.set(request_id)
        try:
            with self._exported(name, span, traceparent):
                try:
                    yield span
                except Exception as error:
                    span.failure = span.failure or type(error).__name__
                    raise
        finally:
            REQUESTS.info(name, extra={"fields": span.fields | ({"failure": span.failure} if span.failure else {})})
            REQUEST_ID.reset(before)

    def close(self) -> None:
        """Send what is left."""

    def _exported(self, name: str, span: Span, traceparent: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class OtlpTracer(Tracer):
    def __init__(self, endpoint: str, service: str) -> None:
        url = _traces_url(endpoint)
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
        except ImportError as error:
            raise SetupError(
                f"--otlp-traces-endpoint needs OpenTelemetry ({error}). "
                f"In the checkout run: {sys.executable} -m pip install '.[otel]'"
            ) from None
        self._provider = TracerProvider(resource=Resource.create({"service.name": service}), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=_EXPORT_S)))
        self._tracer, self._headers = self._provider.get_tracer("baton"), TraceContextTextMapPropagator()

    def close(self) -> None:
        self._provider.shutdown()

    @contextlib.contextmanager
    def _exported(self, name: str, span: Span, traceparent: str) -> Iterator[None]:
        from opentelemetry import trace

        own = self._tracer.start_span(name, self._headers.extract({"traceparent": traceparent}), trace.SpanKind.SERVER)
        within, headers = trace.set_span_in_context(own), dict[str, Any]()
        self._headers.inject(headers, within)
        span.traceparent = headers.get("traceparent", "")
        try:
            yield
        finally:
            offset_ns = time.time_ns() - time.monotonic_ns()
            for stage, *times_s in span.stages:
                start_ns, end_ns = (round(1e9 * at_s) + offset_ns for at_s in times_s)
                self._tracer.start_span(stage, within, start_time=start_ns).end(end_ns)
            own.set_attributes({f"baton.{key}": value for key, value in span.fields.items()})
            own.set_attribute("baton.request_id", span.request_id)
            if span.failure:
                own.set_status(trace.StatusCode.ERROR, span.failure)
            own.end()


def _traces_url(endpoint: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(endpoint)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts._replace(path=parts.path.rstrip("/") or "/v1/traces").geturl()
    raise SetupError("--otlp-traces-endpoint must be a collector's OTLP/HTTP address, such as http://HOST:4318.")
