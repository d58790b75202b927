"""Solana's JSON-RPC and WebSocket API over the embedded chain."""
