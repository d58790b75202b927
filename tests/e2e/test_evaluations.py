from pathlib import Path

import psutil

from tests.e2e.harness import PATIENT, wait_until
from tests.trainer.evals.support import write_task
from trainer.evals.prompts import PROMPTS

TIE = {"context": "The", "choices": ["a", "a"]}  # it goes to the first, whatever the weights


def test_witnesses_carry_scores_and_text_and_training_is_unchanged(testbed):
    testbed.create_run(clients=2, steps=22, **PATIENT)
    # The fullest transaction: a priority fee, a task more than it holds, and names longer than it holds.
    files = [testbed.folder / f"{number}{'é' * 20}.jsonl" for number in range(9)]
    for number, file in enumerate(files):
        write_task(file, [TIE | {"answer": int(number % 2 == 0)}])
    flags = "--eval-tasks", ",".join(map(str, files)), "--prompt-task", "--eval-seed", 2
    examined = testbed.client().start(*flags, "--priority-fee", 1000)

    # Rounds here leave little idle time, but the wait for a second member leaves plenty.
    sample = examined.wait_for("Generated", prompt=PROMPTS[2])
    examined.wait_for("Evaluated", task=files[8].stem, score=0.0)
    if psutil.LINUX:
        libraries = Path(f"/proc/{examined.process.pid}/maps").read_text()
        assert "libtorch" not in libraries
        assert "/tokenizers/" not in libraries
    children, plain = examined.workers(), testbed.client().start()
    testbed.finish(examined, plain)
    wait_until(lambda: not any(child.is_running() for child in children), "the client's processes to end")

    kinds = [event["event"] for event in examined.events()]
    assert "Evaluated" in kinds[kinds.index("Applied") :]
    assert not [event for event in examined.events("Trouble") if "evaluate" in event["message"]]
    landed = testbed.witnesses()[::-1]
    ours, theirs = ([w.metadata for w in landed if w.signer == client.key] for client in (examined, plain))
    pieces = [one.prompt_results for one in ours if one.prompt_index == 2 and one.prompt_results]
    assert [len(piece) for piece in pieces] == [16] * 16
    assert b"".join(map(bytes, pieces)).decode(errors="replace") == sample["text"]
    assert {one.evals for one in ours} == {tuple((f"{n}{'é' * 15}", n % 2) for n in range(8))}
    assert theirs
    assert not any(one.evals or one.prompt_results for one in theirs)
