"""The embedded chain: LiteSVM, with the time, fees and history that a validator adds to it."""
