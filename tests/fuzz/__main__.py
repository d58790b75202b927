"""Coverage-guided fuzzing of the decoders. Needs `pip install atheris`."""

import argparse
import importlib
import os
import re
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

from tests.fuzz.limits import TARGETS, run_within_limits

INSTRUMENTED = ["chain_client", "trainer", "idl", "construct", "borsh_construct", "anchorpy"]
HANG_SECONDS = 60


def fuzz(name, folder, seconds):
    import atheris

    with atheris.instrument_imports(include=INSTRUMENTED):
        target = importlib.import_module(f"tests.fuzz.{name}")
        corpus = folder / name
        corpus.mkdir(exist_ok=True)
        for number, seed in enumerate(target.seeds()):
            (corpus / f"seed-{number}").write_bytes(seed)
            target.decode(seed[0], seed[1:])  # late imports happen here, outside the limits
    options = [f"-max_total_time={seconds}", f"-timeout={HANG_SECONDS}", "-max_len=8192"]
    options += [f"-artifact_prefix={folder / name}-", "-print_final_stats=1"]
    tracemalloc.start()
    atheris.Setup([sys.argv[0], str(corpus), *options], lambda data: run_within_limits(target, data))
    atheris.Fuzz()


def fuzz_side_by_side(names, folder, seconds):
    children = {}
    for name in names:
        command = [sys.executable, "-m", "tests.fuzz", name, "--seconds", str(seconds), "--out", folder]
        with (folder / f"{name}.log").open("w") as log:
            children[name] = subprocess.Popen([*command, "--child"], stdout=log, stderr=log)
    failed = False
    for name, child in children.items():
        _, status, usage = os.wait4(child.pid, 0)
        log = folder / f"{name}.log"
        runs = re.findall(r"number_of_executed_units: (\d+)", log.read_text(errors="replace")) or [0]
        verdict = f"FAILED, see {log}" if status else "nothing found"
        print(f"{name}: {int(runs[-1]):,} inputs, {usage.ru_utime + usage.ru_stime:.0f} CPU s, {verdict}")
        failed |= status != 0
    return failed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(TARGETS)} (default: all)")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--out", type=Path, help="keeps the corpus, logs and failing inputs")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"no such target: {', '.join(unknown)}")
    folder = arguments.out or Path(tempfile.mkdtemp(prefix="chain-client-fuzz-"))
    folder.mkdir(parents=True, exist_ok=True)
    if arguments.child:
        return fuzz(arguments.targets[0], folder, arguments.seconds)
    return fuzz_side_by_side(arguments.targets or TARGETS, folder, arguments.seconds)


if __name__ == "__main__":
    sys.exit(main())
