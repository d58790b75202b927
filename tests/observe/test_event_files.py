import json
from dataclasses import replace

import pytest

from chain_client.cli.train.options.reporting import ReportOptions
from chain_client.node import events
from chain_client.observe import event_files
from tests.observe.sample_events import STARTED, WALLET, phase


@pytest.fixture
def folder(tmp_path):
    return tmp_path / WALLET


@pytest.fixture
def client(tmp_path):
    async def live(*reported, keep=3):
        async with ReportOptions(events_dir=tmp_path, keep_event_files=keep).opened() as report:
            for event in reported:
                report(event)

    return live


def epochs(*numbers):
    return [event for number in numbers for event in (phase(epoch=number), events.Witnessed(number))]


def kinds(folder):
    return {
        file.name: [json.loads(line)["event"] for line in file.read_text().splitlines()]
        for file in sorted(folder.iterdir())
    }


async def test_each_epoch_has_a_file_and_the_newest_are_kept(client, folder):
    await client(events.Notice("waiting"), STARTED, *epochs(7))
    assert kinds(folder) == {
        "tiny-000001-start.jsonl": ["Notice", "Started"],
        "tiny-000002-epoch7.jsonl": ["PhaseChanged", "Witnessed"],
    }
    await client(STARTED, *epochs(8, 9, 0))
    assert list(kinds(folder)) == [
        f"tiny-00000{n}-epoch{epoch}.jsonl" for n, epoch in [(3, 8), (4, 9), (5, 0)]
    ]
    await client(STARTED, *epochs(1), keep=0)
    assert list(kinds(folder)) == ["tiny-000006-epoch1.jsonl"]


async def test_restarts_add_to_the_file_even_after_a_torn_line(client, folder):
    await client(STARTED, *epochs(7))
    with (file := folder / "tiny-000002-epoch7.jsonl").open("a") as torn:
        torn.write('{"vers')
    for _ in range(5):
        await client(STARTED, *epochs(7))
    lines = file.read_text().splitlines()
    assert lines.pop(2) == '{"vers'
    assert [json.loads(line)["version"] for line in lines] == [1] * (2 + 5 * 3)
    assert len(list(folder.iterdir())) == 2


async def test_a_long_epoch_is_split_at_the_cap(client, folder, monkeypatch):
    monkeypatch.setattr(event_files, "MAX_FILE_BYTES", 1000)
    await client(STARTED, *epochs(0), *map(events.Witnessed, range(100)))
    files = sorted(folder.iterdir())
    assert len(files) == 3
    assert all(file.stat().st_size <= 1000 for file in files)
    steps = [json.loads(line)["step"] for file in files for line in file.read_text().splitlines()]
    assert steps == list(range(100 - len(steps), 100))


async def test_only_this_runs_own_files_are_touched(client, folder, tmp_path):
    await client(replace(STARTED, run_id="tiny-000001"), *epochs(1))
    await client(replace(STARTED, run_id="../up"), *epochs(1))
    ours = (folder / "tiny-000001-000002-epoch1.jsonl").read_text()
    (tmp_path / "elsewhere").write_text(ours)
    (folder / "tiny-000001-epoch0.jsonl").symlink_to(tmp_path / "elsewhere")
    (folder / "tiny-000002-epoch0.jsonl").write_text("my notes")
    (folder / "tiny-000003-epoch0.jsonl").write_text(ours.replace('"version": 1', '"version": 2'))
    (folder / "tiny-000003-epoch0 copy.jsonl").write_text(ours)
    before = {file: file.read_text() for file in folder.iterdir()}

    await client(STARTED, *epochs(*range(6)), keep=1)
    after = {file: file.read_text() for file in folder.iterdir()}
    assert before.items() < after.items()
    assert [file.name for file in after.keys() - before.keys()] == ["tiny-000010-epoch5.jsonl"]
    assert folder / "..%2Fup-000002-epoch1.jsonl" in after
