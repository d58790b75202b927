"""Monitoring: logs, metrics and a terminal view of the node's events, and a web dashboard of the chain."""
