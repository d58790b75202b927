"""A real `train` in a real pseudo-terminal."""

import json
import re
from dataclasses import replace

import psutil
import pytest

from tests.e2e.harness import COMMAND, ENDLESS, PATIENT
from tests.terminal import Terminal

HOSTILE = "[red]<b>\x1b]0;t\x07\x1b[2J"
AS_TEXT = r"[red]<b>\x1b]0;t\x07\x1b[2J"


@pytest.fixture
def terminal():
    opened = Terminal(120, 36)
    yield opened
    opened.close()


def train(terminal, stage):
    client = stage.client()
    flags = ["--rpc", stage.network.rpc_url, "--run-id", stage.run_id, "-w", client.wallet_file]
    terminal.start(
        [*COMMAND, "train", *flags, "--device", "cpu", "--checkpoint-dir", "out"], cwd=stage.folder
    )


def test_a_run_with_hostile_names_is_shown_to_its_end(stage, terminal):
    stage.write_run(clients=1, steps=ENDLESS, **PATIENT)
    (stage.folder / "model").rename(stage.folder / f"model{HOSTILE}")
    stage.run_file.write_text(
        stage.run_file.read_text().replace('"./model"', json.dumps(f"./model{HOSTILE}"))
    )
    stage.command("create-run", "--config-path", stage.run_file, "--open", "--start")
    stage.command("update-config", "--name", f"name{HOSTILE}", "--description", f"about{HOSTILE}")
    stage.as_owner(lambda run: [run.set_future_epoch_rates(1234, None)])
    train(terminal, stage)

    terminal.wait_for(*(f"{what}{AS_TEXT}" for what in ("name", "about", "model")), "witnessed step", "█")
    assert terminal.screen.title == ""
    terminal.resize(80, 24)
    terminal.wait_until(lambda: terminal.screen.display[-1].endswith("q quits ─╯"))
    terminal.wait_for("you train and witness", " left", "tokens/s in all", "compute", "plan ", "SOL fees")
    witnessed = int(re.search(r"witnessed step (\d+)", terminal.text)[1])
    assert 0 < witnessed <= stage.state().coordinator.progress.step

    coordinator = stage.pause().coordinator
    terminal.wait_for("Paused")
    steps = coordinator.progress.step + 4
    config = replace(coordinator.config, total_steps=steps + 1)
    stage.as_owner(lambda run: [run.update(config=config), run.set_paused(False)])
    assert terminal.finish() == 0
    assert terminal.is_restored
    assert f"out/tiny-step{steps} (weights" in "".join(terminal.screen.display)
    assert "1,234 points earned in this run" in terminal.text
    assert (stage.folder / "out" / f"tiny-step{steps}" / "model.safetensors").exists()


@pytest.mark.slow
def test_q_stops_the_client_and_its_workers(stage, terminal):
    stage.create_run(clients=2, steps=5)
    train(terminal, stage)
    terminal.wait_until(lambda: terminal.is_full_screen and psutil.Process(terminal.process.pid).children())
    workers = psutil.Process(terminal.process.pid).children(recursive=True)
    terminal.type("q")
    assert terminal.finish() == 130
    assert terminal.is_restored
    assert "Traceback" not in terminal.text
    assert psutil.wait_procs(workers, 60)[1] == []


@pytest.mark.slow
def test_an_error_stays_in_sight(stage, terminal):
    train(terminal, stage)
    assert terminal.finish() == 1
    assert terminal.is_restored
    assert terminal.text.startswith("error: there is no run 'tiny'")
