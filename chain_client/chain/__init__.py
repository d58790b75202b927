"""Solana: endpoints, wallets, sending, and a module for each program."""
