import json

import pytest

from chain_client.errors import UserError
from chain_client.node.checkpoint.store import Checkpoint, CheckpointStore
from chain_client.protocol.checkpoint_choice import CheckpointId
from chain_client.swarm.files import describe, weights_hash


def store(root, account="Account1", owner="me", keep=3, run_id="run"):
    return CheckpointStore(root, run_id, account, owner, keep)


def save(checkpoints, epoch, step=None, weights=b"w", elected=False):
    folder = checkpoints.workspace("saving")
    (folder / "model.safetensors").write_bytes(weights)
    files = describe(folder.iterdir())
    id = CheckpointId(epoch, step or 10 * (epoch + 1), 8, bytes(32), weights_hash(files))
    return checkpoints.commit(Checkpoint(id, files, folder), elected=elected)


def names(root):
    return sorted(path.name for path in root.iterdir())


def test_a_checkpoint_is_read_back_and_damage_is_noticed(tmp_path):
    saved = save(store(tmp_path), 0)
    assert names(tmp_path) == ["run-step10"]
    assert store(tmp_path).checkpoints() == [saved]
    assert saved.is_intact()
    (saved.folder / "model.safetensors").write_bytes(b"x")
    assert not saved.is_intact()


def test_a_newer_manifest_is_refused(tmp_path):
    manifest = save(store(tmp_path), 0).folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(UserError, match="newer chain-client"):
        store(tmp_path)


@pytest.mark.parametrize(("keep", "steps"), [(2, [30, 5]), (0, [5]), (None, [10, 20, 30, 5])])
def test_the_latest_epochs_are_kept_even_after_a_rewind(tmp_path, keep, steps):
    checkpoints = store(tmp_path, keep=keep)
    for epoch, step in enumerate([10, 20, 30, 5]):
        save(checkpoints, epoch, step)
    assert [checkpoint.id.step for checkpoint in checkpoints.checkpoints()] == steps
    assert len(names(tmp_path)) == len(steps)


def test_a_reused_run_id_neither_sees_nor_touches_the_earlier_runs_weights(tmp_path):
    earlier = save(store(tmp_path), 0, weights=b"earlier")
    later = store(tmp_path, account="Account2", keep=1)
    assert later.checkpoints() == []
    assert save(later, 0, weights=b"later").folder == tmp_path / "Account2" / "run-step10"
    save(later, 1)
    assert earlier.is_intact()
    assert store(tmp_path).checkpoints() == [earlier]


def test_a_foreign_folder_hides_none_of_our_checkpoints_and_is_never_replaced(tmp_path):
    checkpoints = store(tmp_path)
    first = save(checkpoints, 0)
    (tmp_path / "run-step20").mkdir()
    (tmp_path / "run-step20/notes.txt").touch()
    second = save(checkpoints, 1)
    assert second.folder == tmp_path / "Account1/run-step20"
    assert store(tmp_path).checkpoints() == [first, second]
    assert names(tmp_path / "run-step20") == ["notes.txt"]


def test_clients_can_share_a_folder_and_only_an_elected_checkpoint_displaces_another(tmp_path):
    first, second = store(tmp_path, owner="first"), store(tmp_path, owner="second")
    assert save(first, 0) == (agreed := save(second, 0))
    assert names(tmp_path) == ["run-step10"]
    rival = save(second, 0, weights=b"rival")
    assert agreed.is_intact() and rival.is_intact()
    assert second.commit(rival, elected=True).folder == agreed.folder
    assert (agreed.folder / "model.safetensors").read_bytes() == b"rival"


def test_a_save_that_was_killed_is_no_checkpoint_and_is_cleared_away(tmp_path):
    whole = save(store(tmp_path), 0)
    (store(tmp_path).workspace("saving") / "model.safetensors").write_bytes(b"hal")
    assert store(tmp_path).checkpoints() == [whole]
    assert names(tmp_path) == ["run-step10"]


def test_a_run_id_cannot_lead_out_of_the_folder(tmp_path):
    assert save(store(tmp_path, run_id="../ä \x1b"), 0).folder == tmp_path / "..%2F%C3%A4%20%1B-step10"


def test_an_unusable_folder_and_a_small_disk_are_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="--checkpoint-dir"):
        store(tmp_path / "file")
    with pytest.raises(UserError, match="GB free"):
        store(tmp_path).require_room(10**18)
