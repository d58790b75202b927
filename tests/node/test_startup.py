import fcntl

import pytest
from solders.pubkey import Pubkey

from chain_client.errors import UserError
from chain_client.node import startup


def test_the_lock_excludes_a_second_client_and_its_file_is_never_replaced(monkeypatch, tmp_path):
    monkeypatch.setattr(startup, "local_folder", lambda: tmp_path)
    run, wallet = Pubkey.new_unique(), Pubkey.new_unique()
    with startup.instance_lock(run, wallet):
        (file,) = tmp_path.iterdir()
        opened_before_the_release = file.open()
        with pytest.raises(UserError, match=str(wallet)), startup.instance_lock(run, wallet):
            pass
        with startup.instance_lock(run, Pubkey.new_unique()):
            pass
    with opened_before_the_release:
        fcntl.flock(opened_before_the_release, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(UserError), startup.instance_lock(run, wallet):
            pass
