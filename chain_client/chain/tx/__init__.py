"""Transactions: fees, signing, sending and confirmation."""
