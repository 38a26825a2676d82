"""The kernels that a simulated model runs, named as nsys names them, each with its budget row."""

from typing import NamedTuple


class Kernel(NamedTuple):
    short: str
    demangled: str
    row: str
    api: str


def _triton(name: str, row: str) -> Kernel:
    return Kernel(name, name, row, "cuLaunchKernelEx")


def _cuda(namespace: str, name: str, template: str, row: str) -> Kernel:
    return Kernel(name, f"void {namespace}::{name}<{template}>(T1 *, const T1 *, int)", row, "cudaLaunchKernel_v7000")


def _nccl(name: str) -> Kernel:
    short = f"ncclDevKernel_{name}_RING_LL"
    return Kernel(short, f"{short}(ncclDevKernelArgsStorage<(unsigned long)4096>)", "comm", "cuLaunchKernelEx")


COPY_IN = Kernel("HtoD", "HtoD", "memory", "cudaMemcpyAsync_v3020")
COPY_OUT = Kernel("DtoH", "DtoH", "memory", "cudaMemcpyAsync_v3020")

PREFILL_INPUTS = _triton("_prepare_prefill_inputs_kernel", "norm_act")
POSITIONS = _triton("_prepare_pos_seq_lens_kernel", "norm_act")
COMBINE_TOKENS = _triton("_combine_sampled_and_draft_tokens_kernel", "sampling")
SLOT_MAPPINGS = _triton("_compute_slot_mappings_kernel", "attention")
GUMBEL = _triton("_gumbel_sample_kernel", "sampling")
REJECTION = _triton("_rejection_kernel", "sampling")
COUNT_SAMPLED = _triton("_get_num_sampled_and_rejected_kernel", "sampling")
POST_UPDATE = _triton("_post_update_kernel", "sampling")
V1_REJECTION = _triton("rejection_greedy_sample_kernel", "sampling")
ARGMAX = _cuda("at::native", "reduce_kernel", "(int)512, (int)1, at::native::ArgMaxOps<float>", "sampling")

FILL = _cuda("at::native", "vectorized_elementwise_kernel", "(int)4, at::native::FillFunctor<int>", "norm_act")
EMBEDDING = _triton("triton_poi_fused_embedding_masked_fill_0", "norm_act")
NORM = _cuda("vllm", "fused_add_rms_norm_kernel", "c10::BFloat16, (int)8", "norm_act")
ROTARY = _cuda("vllm", "rotary_embedding_kernel", "c10::BFloat16, (bool)1", "norm_act")
KV_WRITE = _cuda("vllm", "reshape_and_cache_flash_kernel", "__nv_bfloat16, __nv_bfloat16", "norm_act")
ACTIVATION = _cuda("vllm", "act_and_mul_kernel", "c10::BFloat16, &vllm::silu_kernel<c10::BFloat16>", "norm_act")

DECODE_ATTENTION = _cuda("flashinfer", "BatchDecodeWithPagedKVCacheKernel", "__nv_bfloat16", "attention")
PREFILL_ATTENTION = _cuda("flashinfer", "BatchPrefillWithPagedKVCacheKernel", "__nv_bfloat16", "attention")

QKV = _triton("nvjet_tst_64x8_64x16_4x1_v_bz_TNT", "gemm")
PROJECTION = _triton("nvjet_tst_64x8_64x16_2x1_v_bz_splitK_TNT", "gemm")
GATE_UP = _triton("nvjet_tst_192x8_64x8_2x1_v_bz_TNT", "gemm")
HEAD = _triton("nvjet_tst_384x8_64x4_2x1_v_bz_TNT", "gemm")
EXTRA_WORK = _triton("nvjet_tst_128x8_64x12_1x1_v_bz_TNN", "gemm")

ROUTING = _cuda("vllm::moe", "topkGating", "(int)8, (int)64", "moe")
EXPERTS = _triton("fused_moe_kernel", "moe")
EXPERT_SUM = _cuda("vllm::moe", "moe_sum_kernel", "c10::BFloat16", "moe")

ALL_GATHER = _nccl("AllGather")
ALL_REDUCE = {
    "nccl": _nccl("AllReduce_Sum_bf16"),
    "custom": _cuda("vllm", "cross_device_reduce_1stage", "__nv_bfloat16", "comm"),
    "flashinfer": _cuda(
        "flashinfer::trtllm_allreduce_fusion", "allreduce_fusion_kernel_oneshot_lamport", "__nv_bfloat16", "comm"
    ),
}
NCCL_RANGES = {ALL_GATHER: "ncclAllGather", ALL_REDUCE["nccl"]: "ncclAllReduce"}
