import pytest

from chain_client.errors import UserError
from chain_client.node.access_policy import AccessPolicy
from chain_client.protocol.model import HubRepo


@pytest.fixture
def here(tmp_path, monkeypatch):
    for name in ("allowed/model", "private", "allowed-not"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "allowed/link").symlink_to(tmp_path / "private")
    monkeypatch.chdir(tmp_path)
    return tmp_path.resolve()


@pytest.mark.parametrize("path", ["private", "/etc", "allowed/../private", "allowed/link", "allowed-not", ""])
def test_a_public_run_reads_only_under_an_allowed_folder(here, path):
    policy = AccessPolicy(local_chain=False, allowed_paths=(here / "allowed",))
    assert policy.folder("allowed/model", "data") == here / "allowed/model"
    with pytest.raises(UserError, match="--allow-path"):
        policy.folder(path, "data")


def test_a_hub_name_is_a_folder_only_where_that_is_trusted_and_no_revision_is_named(here):
    local, public = AccessPolicy(local_chain=True), AccessPolicy(local_chain=False)
    assert local.model_folder(HubRepo("allowed/model")) == here / "allowed/model"
    assert local.model_folder(HubRepo("allowed/model", "main")) is None
    assert local.model_folder(HubRepo("owner/model")) is None
    assert public.model_folder(HubRepo("allowed/model")) is None
    with pytest.raises(UserError, match="--allow-path"):
        public.model_folder(HubRepo("./private"))
    with pytest.raises(UserError, match="no folder here"):
        local.model_folder(HubRepo("./absent"))
