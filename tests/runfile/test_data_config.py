import pytest

from chain_client.protocol.model import TokenSize
from chain_client.runfile.findings import RunFileError
from chain_client.runfile.reader import DataConfig, read_data_config
from tests import conformance

TEXT = f'dir = "tokens"\ntoken_size = "FourBytes"\nseq_len = 8\nshuffle_seed = {[7] * 32}\n'


def test_upstreams_files():
    files = sorted(conformance.path("upstream-files/run-configs").glob("*/data.toml"))
    seed = bytes(range(1, 33))
    assert [read_data_config(file) for file in files] == [
        DataConfig(file.parent / "../../data" / name, TokenSize.TwoBytes, length, seed)
        for file, name, length in zip(
            files, ["fineweb-10bt", "dolma", "dolma"], [512, 2048, 2048], strict=True
        )
    ]


def test_a_file_as_people_save_it(tmp_path):
    text = TEXT.replace("\n", " \r\n").replace("dir", "DIR").replace("FourBytes", "fourbytes ")
    (file := tmp_path / "data.toml").write_bytes(text.encode("utf-8-sig"))
    assert read_data_config(file) == DataConfig(tmp_path / "tokens", TokenSize.FourBytes, 8, bytes([7] * 32))


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ('"tokens"', "3", "dir: must be a string"),
        ("tokens", r"\u0000", "dir: has a zero byte"),
        ("FourBytes", "FourByte", "did you mean FourBytes"),
        ("seq_len", "seqlen", "did you mean seq_len"),
        ("[7, ", "[", "shuffle_seed: must be a list of 32 numbers"),
        ("dir", "[config]\ndir", "configures a run"),
    ],
)
def test_faults(tmp_path, old, new, fault):
    (file := tmp_path / "data.toml").write_text(TEXT.replace(old, new))
    with pytest.raises(RunFileError, match=fault):
        read_data_config(file)
