"""Stands in for solana-test-validator: records how it was started, and answers the readiness check."""

import json
import os
import signal
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

BEHAVIOUR = os.environ["STAND_IN_BEHAVIOUR"]


class Handler(BaseHTTPRequestHandler):
    slot = 0

    def do_POST(self):
        method = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["method"]
        if BEHAVIOUR == "unhealthy":
            reply = {"error": {"code": -32005, "message": "Node is unhealthy"}}
        elif method == "getHealth":
            reply = {"result": "ok"}
        else:
            reply = {"result": Handler.slot}
            Handler.slot += 1
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *args):
        pass


def main():
    arguments = sys.argv[1:]
    Path(arguments[arguments.index("--ledger") + 1]).mkdir()
    if BEHAVIOUR == "stubborn":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "120"])
    report = Path(os.environ["STAND_IN_REPORT"])
    partial = report.with_suffix(".part")
    partial.write_text(json.dumps({"arguments": arguments, "pids": [os.getpid(), child.pid]}))
    partial.rename(report)
    if BEHAVIOUR == "crash":
        sys.exit("Error: failed to start\nvalidator")
    HTTPServer(("127.0.0.1", int(arguments[arguments.index("--rpc-port") + 1])), Handler).serve_forever()


if __name__ == "__main__":
    main()
