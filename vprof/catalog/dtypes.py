"""How many bits a stored number takes, with its share of the scales."""

from dataclasses import dataclass

from vprof.errors import VprofError


@dataclass(frozen=True)
class Dtype:
    name: str
    bits: float


def integers(bits: int, group_size: int | None, zero_points: bool) -> Dtype:
    """Each group has a 16-bit scale, and perhaps a zero point. One scale for a whole row is too little to count."""
    return Dtype(f"INT{bits}", bits + ((16 + bits * zero_points) / group_size if group_size else 0))


FP32 = Dtype("FP32", 32)
BF16 = Dtype("BF16", 16)
FP16 = Dtype("FP16", 16)
FP8 = Dtype("FP8", 8)  # a scale for each 128 x 128 block would add 0.02%
MXFP8 = Dtype("MXFP8", 8 + 8 / 32)
NVFP4 = Dtype("NVFP4", 4 + 8 / 16)
MXFP4 = Dtype("MXFP4", 4 + 8 / 32)
INT8 = integers(8, None, zero_points=False)
INT4 = integers(4, 128, zero_points=True)

# The first word found in a name decides: "W4A16_NVFP4", "W4A8_MXFP4_FP8", "fp8_e4m3", "torch.bfloat16".
_WORDS = (
    (("mxfp4",), MXFP4),
    (("fp4",), NVFP4),
    (("int4", "w4a"), INT4),
    (("mxfp8",), MXFP8),
    (("fp8", "float8"), FP8),
    (("int8", "w8a"), INT8),
    (("awq", "gptq"), INT4),
    (("bf16", "bfloat16"), BF16),
    (("fp16", "float16", "half"), FP16),
    (("fp32", "float32"), FP32),
)


def find_dtype(name: object) -> Dtype | None:
    text = name.lower() if isinstance(name, str) else ""
    return next((dtype for words, dtype in _WORDS if any(word in text for word in words)), None)


def chosen_dtype(name: str) -> Dtype:
    """The value of --weights."""
    if dtype := find_dtype(name):
        return dtype
    raise VprofError(f"--weights takes bf16, fp16, fp32, fp8, mxfp8, int8, nvfp4, mxfp4 or int4, not {name}.")
