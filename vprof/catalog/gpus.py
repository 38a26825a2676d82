"""Nominal memory bandwidth by GPU name. This outranks a report's own figure: nsys gives 546 GB/s for the GB10."""

import re
from dataclasses import dataclass

from vprof.errors import VprofError


@dataclass(frozen=True)
class Gpu:
    name: str
    bandwidth_gb_s: float
    also: str = ""  # other words that drivers and people add to the name

    @property
    def most_memory_gib(self) -> int:
        """That of the largest model sold under this name. Makers write GB for GiB."""
        return max(map(int, re.findall(r"(\d+)GB", f"{self.name} {self.also}")))


GPUS = (
    Gpu("GB10", 273, "128GB"),
    Gpu("GB300", 8000, "NVL72 288GB"),
    Gpu("GB200", 8000, "NVL72 186GB 192GB"),
    Gpu("B300", 8000, "SXM AC PC 288GB"),
    Gpu("B200", 8000, "SXM 180GB 192GB"),
    Gpu("GH200 96GB", 4000, "120GB 480GB HBM3"),
    Gpu("GH200 144GB", 4900, "HBM3e"),
    Gpu("H200", 4800, "SXM NVL 141GB HBM3e"),
    Gpu("H100 SXM", 3350, "80GB HBM3"),
    Gpu("H100 PCIe", 2000, "80GB HBM2e"),
    Gpu("H100 NVL", 3900, "94GB"),
    Gpu("H800 SXM", 3350, "80GB HBM3"),
    Gpu("H800 PCIe", 2000, "80GB"),
    Gpu("H20", 4000, "SXM 96GB"),
    Gpu("H20-3e", 4800, "SXM 141GB"),
    Gpu("A100 SXM 80GB", 2039),
    Gpu("A100 PCIe 80GB", 1935),
    Gpu("A100 40GB", 1555, "SXM PCIe"),
    Gpu("A800 SXM 80GB", 2039),
    Gpu("A800 PCIe 80GB", 1935),
    Gpu("A40", 696, "48GB"),
    Gpu("A30", 933, "24GB"),
    Gpu("A10", 600, "24GB"),
    Gpu("A10G", 600, "24GB"),
    Gpu("L40S", 864, "48GB"),
    Gpu("L40", 864, "48GB"),
    Gpu("L20", 864, "48GB"),
    Gpu("L4", 300, "24GB"),
    Gpu("V100", 900, "SXM PCIe 16GB 32GB"),
    Gpu("T4", 320, "16GB"),
    Gpu("RTX PRO 6000 Workstation", 1792, "Blackwell Max-Q 96GB"),
    Gpu("RTX PRO 6000 Server", 1597, "Blackwell 96GB"),
    Gpu("RTX 6000 Ada", 960, "48GB"),
    Gpu("RTX A6000", 768, "48GB"),
    Gpu("RTX A5000", 768, "24GB"),
    Gpu("RTX 5090", 1792, "32GB"),
    Gpu("RTX 5080", 960, "16GB"),
    Gpu("RTX 5070 Ti", 896, "16GB"),
    Gpu("RTX 4090", 1008, "D 24GB 48GB"),
    Gpu("RTX 4080 Super", 736, "16GB"),
    Gpu("RTX 4080", 717, "16GB"),
    Gpu("RTX 3090 Ti", 1008, "24GB"),
    Gpu("RTX 3090", 936, "24GB"),
    Gpu("MI300X", 5300, "192GB"),
    Gpu("MI325X", 6000, "256GB"),
    Gpu("MI350X", 8000, "288GB"),
    Gpu("MI355X", 8000, "288GB"),
)

_SAYS_NOTHING = frozenset(
    ("nvidia", "geforce", "tesla", "rtx", "amd", "instinct", "oam", "gpu", "edition", "generation", "dgx", "hgx")
)
# A name without one of these is another product, not a shorter name for the same one.
_ALWAYS_SAID = frozenset(("ti", "super", "3e", "pro", "ada"))
_SPELLINGS = (
    (r"(dgx)?spark|gx10", "gb10"),
    (r"\b(rtx|pro)(?=pro|a?\d)", r"\1 "),
    (r"\bpro(?=\d)", "pro "),
    (r"(?<=\d)(ti|super|d|sxm|pcie|nvl)", r" \1"),
    (r"sxm\d", "sxm"),
    (r"(?<=\d) ?gb?\b", "gb"),
)


def find_gpu(name: str) -> Gpu:
    """The GPU that a driver or a person means. An unknown word (Laptop, MIG) makes it another device: no guess."""
    words = _words(name)
    matches = [gpu for gpu in GPUS if _required(gpu) <= words <= _words(f"{gpu.name} {gpu.also}")]
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = " or ".join(f'--gpu "{gpu.name}" ({gpu.bandwidth_gb_s:,.0f} GB/s)' for gpu in matches)
        raise VprofError(f'"{name}" is the name of GPUs with different memory bandwidths. Choose {choices}.')
    raise VprofError(
        f'The memory bandwidth of "{name[:80]}" is not known to vprof. '
        "Pass the figure from its data sheet, in GB/s for one GPU, as in --bandwidth 273."
    )


def _required(gpu: Gpu) -> set[str]:
    chip = next(word for word in re.split("[ -]", gpu.name.lower()) if not word.isalpha())
    return _words(chip) | (_words(gpu.name) & _ALWAYS_SAID)


def _words(name: str) -> set[str]:
    text = re.sub("[^a-z0-9]+", " ", name.lower())
    for pattern, usual in _SPELLINGS:
        text = re.sub(pattern, usual, text)
    return set(text.split()) - _SAYS_NOTHING
