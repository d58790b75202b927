import pytest

from trainer.errors import TrainerError
from trainer.parallelism import Machine
from trainer.parallelism.machine import GPUS, find_gpu


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("8xH100", "8 x H100"),
        (" 8 X h100 ", "8 x H100"),
        ("4090,3090", "RTX 4090 + RTX 3090"),
        ("2xrtx4090 + RTX 3090,", "2 x RTX 4090 + RTX 3090"),
        ("4*A100-40GB", "4 x A100 40GB"),
        ("a100 40 gb", "A100 40GB"),
        ("2xH100-PCIe", "2 x H100 PCIe"),
        ("A100-80GB", "A100"),
    ],
)
def test_reads_gpus_as_people_write_them(text, shown):
    assert str(Machine.from_text(text)) == shown


@pytest.mark.parametrize(
    "text", ["", "8x", "0xH100", "65xH100", "64xH100,H100", "999999xH100", "8xH101", "8 H100", "4090 3090"]
)
def test_an_invalid_description_is_refused(text):
    with pytest.raises(TrainerError):
        Machine.from_text(text)


@pytest.mark.parametrize("text", ["RTX 3080 Ti", "RTX 3060 8GB", "H100 94GB"])
def test_a_variant_that_is_not_listed_is_not_taken_for_another(text):
    with pytest.raises(TrainerError, match=text):
        Machine.from_text(text)


@pytest.mark.parametrize(
    ("driver_name", "entry"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB"),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA RTX A400", None),
    ],
)
def test_knows_gpus_by_the_drivers_names(driver_name, entry):
    gpu = find_gpu(driver_name)
    assert (gpu and gpu.name) == entry


def test_every_entry_can_be_named():
    assert [Machine.from_text(gpu.name).devices[0].name for gpu in GPUS] == [gpu.name for gpu in GPUS]


def test_only_identical_server_gpus_share_nvlink():
    devices = Machine.from_text("2xH100,2x4090").devices
    assert [device.nvlink_peers for device in devices] == [{"cuda:1"}, {"cuda:0"}, set(), set()]
