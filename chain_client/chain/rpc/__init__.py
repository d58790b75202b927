"""Solana's JSON-RPC: requests, failover between endpoints, and subscriptions."""
