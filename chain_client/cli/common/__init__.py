"""What several commands share: options, the connection, output and confirmation."""
