import pytest

from vprof.catalog.gpus import GPUS, find_gpu
from vprof.errors import VprofError


@pytest.mark.parametrize(
    ("name", "gb_s"),
    [
        ("NVIDIA GB10", 273),
        ("DGX Spark", 273),
        ("NVIDIA H100 80GB HBM3", 3350),
        ("h100-sxm5", 3350),
        ("H100PCIe", 2000),
        ("NVIDIA H100 NVL", 3900),
        ("NVIDIA H20", 4000),
        ("NVIDIA H20-3e", 4800),
        ("NVIDIA H200 NVL", 4800),
        ("NVIDIA GH200 144G HBM3e", 4900),
        ("NVIDIA GH200 480GB", 4000),
        ("NVIDIA A100-SXM4-80GB", 2039),
        ("NVIDIA A100 80GB PCIe", 1935),
        ("NVIDIA A100-PCIE-40GB", 1555),
        ("NVIDIA A10G", 600),
        ("NVIDIA B300 SXM6 AC", 8000),
        ("NVIDIA GeForce RTX 3090", 936),
        ("rtx3090ti", 1008),
        ("4090", 1008),
        ("NVIDIA RTX 6000 Ada Generation", 960),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 1792),
        ("rtxpro6000_server", 1597),
        ("Tesla V100-SXM2-32GB", 900),
        ("AMD Instinct MI300X", 5300),
    ],
)
def test_names_as_drivers_and_people_spell_them(name, gb_s):
    assert find_gpu(name).bandwidth_gb_s == gb_s


def test_every_gpu_has_a_memory_size():
    assert all(16 <= gpu.most_memory_gib <= 480 for gpu in GPUS)


def test_every_name_that_is_offered_as_a_choice_finds_its_gpu():
    assert [find_gpu(gpu.name) for gpu in GPUS] == list(GPUS)


@pytest.mark.parametrize("name", ["H100", "NVIDIA H100 80GB", "A100", "A100 80GB", "GH200", "RTX PRO 6000"])
def test_an_ambiguous_name_gets_a_choice(name):
    with pytest.raises(VprofError, match=r'Choose --gpu ".* or --gpu "'):
        find_gpu(name)


@pytest.mark.parametrize(
    "name", ["", "NVIDIA", "GeForce RTX 4090 Laptop GPU", "A100-SXM4-40GB MIG 1g.5gb", "RTX 5070", "Quadro RTX 6000"]
)
def test_a_relative_of_a_known_gpu_is_not_taken_for_it(name):
    with pytest.raises(VprofError, match="--bandwidth"):
        find_gpu(name)
