import json
import subprocess
import sys

from solders.keypair import Keypair


def test_localnet_funds_wallets_at_its_start_and_later(cli, pytestconfig):
    address, backend = str(Keypair().pubkey()), pytestconfig.getoption("localnet")
    options = "--port", "0", "--backend", backend, "--fund", address, "--json"
    command = [sys.executable, "-m", "chain_client", "localnet", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            started = json.loads(process.stdout.readline())
            later = cli("localnet", "fund", address, "--amount", "0.5", "--rpc", started["rpc_url"], "--json")
        finally:
            process.terminate()
    assert started["wallets"] == [{"address": address, "balance": "1000", "lamports": 2 * 10**9}]
    assert (later.json["mint"], later.json["wallets"][0]["balance"]) == (started["mint"], "1000.5")
    cli("localnet", "--port", "1234", "fund", address, code=2)


def test_localnet_funds_the_files_named_whatever_wallet_the_environment_holds(
    cli, stranger, owner, monkeypatch
):
    monkeypatch.setenv("RAW_WALLET_PRIVATE_KEY", str(owner))
    (funded,) = cli("localnet", "fund", stranger.path, "--json").json["wallets"]
    assert funded["address"] == stranger.address
