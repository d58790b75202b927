"""The on-chain programs' accounts and instructions."""
