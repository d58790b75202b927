"""`train`'s reporting, signals and exit, around a node that does as a test says."""

import os
import sys
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

PATIENCE = 120


class Strings:
    """The test's end. Each order returns once the node's event loop has carried it out."""

    def __init__(self):
        self._ours, self._theirs = Pipe()
        self.descriptor = self._theirs.fileno()
        self.command = [sys.executable, str(Path(__file__).resolve()), str(self.descriptor)]

    def _order(self, *order):
        self._ours.send(order)
        assert self._ours.poll(PATIENCE), f"the event loop did not get to {order[0]}"
        return self._ours.recv()

    def report(self, *events):
        """Returns the process's id."""
        return self._order("report", events)

    def write(self, descriptor, data):
        self._order("write", (descriptor, data))

    def end(self, error=None):
        self._order("end", error)


def main():
    import typer

    from chain_client.cli import main as cli
    from chain_client.cli.common.options import with_groups
    from chain_client.cli.common.signals import run_until_signal
    from chain_client.cli.train.options.reporting import ReportOptions
    from chain_client.concurrency import in_daemon_thread

    async def obey(test, reporting):
        async with reporting.opened() as report:
            while True:
                order, argument = await in_daemon_thread(test.recv)
                if order == "report":
                    for event in argument:
                        report(event)
                elif order == "write":
                    os.write(*argument)
                test.send(os.getpid())
                if order == "end":
                    if argument:
                        raise argument
                    return

    @with_groups
    def train(descriptor: int, reporting: ReportOptions):
        run_until_signal(obey(Connection(descriptor), reporting))

    cli.app = typer.Typer(pretty_exceptions_enable=False)
    cli.app.command()(train)
    cli.main()


if __name__ == "__main__":
    main()
