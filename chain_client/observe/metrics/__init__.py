"""The client's status as metrics: one table, and its Prometheus, OpenTelemetry and W&B exporters."""
