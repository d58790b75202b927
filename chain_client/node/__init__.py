"""The running client: it feeds events to the protocol and carries out what that decides."""
