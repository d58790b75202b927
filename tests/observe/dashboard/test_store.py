import sqlite3
from contextlib import closing

import pytest
from solders.hash import Hash
from solders.pubkey import Pubkey
from solders.signature import Signature

from chain_client.chain.rpc.history import Listed
from chain_client.errors import UserError
from chain_client.observe.dashboard.store import VERSION, SeenRun, Store
from chain_client.observe.dashboard.tx_index import TxIndex

GENESIS, ADDRESS = Hash.new_unique(), Pubkey.new_unique()


def listing(count):
    return [Listed(Signature.new_unique(), True, slot, None) for slot in range(count, 0, -1)]


def change(file, statement):
    with closing(sqlite3.connect(file)) as database:
        database.executescript(statement)


def test_a_newer_format_is_refused_and_left_alone(file):
    Store(file).close()
    change(file, f"PRAGMA user_version = {VERSION + 1}")
    before = file.read_bytes()
    with pytest.raises(UserError, match="has format 2, and this client reads format 1; upgrade"):
        Store(file)
    assert file.read_bytes() == before


def test_another_database_is_left_alone(file):
    change(file, "CREATE TABLE notes (text)")
    with pytest.raises(UserError, match="another program's"):
        Store(file)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"not a database" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:-8192] + b"\xff" * 8192,
    ],
)
def test_a_damaged_file_gets_one_line(file, damage):
    with closing(Store(file)) as store:
        TxIndex(store, GENESIS, ADDRESS).extend(listing(500), None)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UserError, match=r"^the history in \S+ is damaged; delete it"):
        Store(file)


def test_a_place_that_cannot_hold_a_file(file):
    file.mkdir()
    with pytest.raises(UserError, match="cannot keep history in"):
        Store(file)


def test_clusters_share_nothing_even_at_one_address(file):
    with closing(Store(file)) as store:
        TxIndex(store, GENESIS, ADDRESS).extend(listing(3), None)
        store.remember(GENESIS, SeenRun(ADDRESS, "id", "", 1, 1))
        other = Hash.new_unique()
        assert (TxIndex(store, other, ADDRESS).coverage().listed, store.seen_runs(other)) == (0, [])
        assert (TxIndex(store, GENESIS, ADDRESS).coverage().listed, len(store.seen_runs(GENESIS))) == (3, 1)


def test_an_edge_marks_every_hole_until_a_page_spans_it(file):
    entries = listing(12)
    with closing(Store(file)) as store:
        trail = TxIndex(store, GENESIS, ADDRESS)
        trail.extend(entries[8:10], None)
        trail.extend(entries[1:3], None)
        trail.extend(entries[0:2], None)
        assert trail.edges() == [entries[2].signature, entries[9].signature]
        trail.extend(entries[3:8], entries[2].signature)
        assert trail.edges() == [entries[7].signature, entries[9].signature]
        trail.extend(entries[8:9], entries[7].signature)
        assert trail.edges() == [entries[9].signature]
        assert trail.unread(20) == [entry.signature for entry in entries[:10]]
