"""What kernels are called. In each table the first match wins, and case is ignored.

A pattern sees the function's name with its namespaces, and the template arguments only of a launcher such as
`cutlass::device_kernel`. To stay linear in time, a pattern that holds `.*` starts with `^`.
"""

from vprof.catalog.roles import Role

# Names that hold the words of a collective but only compute. Inductor names a kernel after its neighbours too.
NOT_COMM = r"^triton_(poi|red|per|tem|for|spl|unk)_|at::native::|cub::|small_?gather|block_?all_?reduce"

# A kernel is communication if it has a backend.
BACKENDS = (
    (r"^ncclSym", "nccl_symmetric"),
    (r"^(nccl|rccl|msccl)", "nccl"),
    (r"deep_?ep::|^(internode(_ll)?|intranode)::", "deepep"),
    (r"^(pplx::)?(dispatch|combine)Kernel$|pplx", "pplx"),
    (r"mori::|^Ep(Dispatch|Combine)", "mori"),
    (r"moeA2A|moe_?all_?to_?all|mnnvl|trtllm_allreduce|allreduce_?fusion|lamport", "flashinfer"),
    (r"^flashinfer.*(all_?reduce|all_?gather|reduce_?scatter)", "flashinfer"),
    (r"multimem_|(one|two)_shot_all_reduce|symmetric_memory|^barrier_kernel$", "symm_mem"),
    (r"nvshmem", "nvshmem"),
    (r"cross_device_reduce|quickreduce|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|all2all", "custom"),
)

OPERATIONS = (
    (r"barrier", "barrier"),
    (r"all_?reduce|cross_device_reduce|quickreduce|rmsNormLamport", "all_reduce"),
    (r"reduce_?scatter", "reduce_scatter"),
    (r"all_?gather", "all_gather"),
    (r"combine", "combine"),
    (r"dispatch", "dispatch"),
    (r"all_?to_?all|all2all|a2a", "all_to_all"),
    (r"broadcast", "broadcast"),
    (r"send_?recv", "send_recv"),
    (r"_reduce_", "reduce"),
)

# The tails and helpers of a collective: communication time, but not another call.
COMM_HELPERS = (
    r"rmsNormLamport|lamport_?init|notify|layout|clean_low_latency|prologue|epilogue|moeA2A(?!Dispatch|Combine)"
    r"|local_device_load|deep_?ep::(\w+::)?barrier|nvshmemi_(init|proxy)"
)
FUSED_WITH_NORM = r"norm|fusion|mhc"
PLAIN_FUSION = r"AllReduceFusionPattern\)0"  # the template argument with which FlashInfer fuses nothing

# The template arguments that make a general GEMM the experts' grouped one. DeepGEMM's types 0 and 4 are dense.
GROUPED_GEMM = r"GroupProblemShape|GemmType\)[1235]\b|GemmType::[MK]?Grouped|GroupedWithOffset|MoeFCGemm|GemmGrouped"

COMPUTE: tuple[tuple[str, Role, str], ...] = (
    (r"^mem(cpy|set)|^\[CUDA mem|__amd_rocclr_(copy|fill)|(copy|swap)_blocks|batch_memcpy", "memory", ""),
    # Inductor's names list every operator nearby, so only the kind of kernel and a few words can be trusted.
    (r"^triton_tem_.*(attention|flex)", "attention", "core"),
    (r"^triton_tem_|^triton_b?mm", "gemm", ""),
    (r"^triton_(poi|red|per)_.*(rsqrt|_norm)", "norm_act", "norm"),
    (r"^triton_(poi|red|per)_.*(silu|gelu|relu|sigmoid)", "norm_act", "activation"),
    (r"^triton_(poi|red|per)_.*(argmax|softmax|exponential)", "sampling", ""),
    (r"^triton_(poi|red|per)_.*quant", "norm_act", "quant"),
    (r"^triton_(poi|red|per|for|spl|unk)_|^triton_+\d*$", "norm_act", "elementwise"),
    # The launcher's other arguments are full of misleading words.
    (r"^cutlass::\w+<(cutlass::)?gemm\b", "gemm", ""),
    (r"^cudnn_generated.*sdpa", "attention", "core"),
    # Training and convolution have no row of their own.
    (r"fprop|dgrad|wgrad|cudnn::|_s\d{0,5}cudnn|winograd|convolve|conv[23]d|conv_depthwise|_g?cgemm", "other", ""),
    (r"multi_tensor_apply|nll_loss|softmax\w{0,6}backward|(max|avg|average)_?pool", "other", ""),
    # PyTorch's own kernels. In a server, sorts, scans, softmax and random numbers are the sampler's.
    (r"ArgMaxOps|cunn_SoftMax|DeviceRadixSort|radix_sort::|DeviceSegmented\w{0,9}Sort|sort_postpro", "sampling", ""),
    (r"fill_index_and_se|scan_innermost_dim|mbtopk::|native::distribution", "sampling", ""),
    (r"^at::native::.*(layer_?norm|batch_norm|RowwiseMoments|GammaBeta)", "norm_act", "norm"),
    (r"^at::native::.*(silu|gelu|sigmoid)", "norm_act", "activation"),
    (r"^at::(native|cuda)::|^at_cuda_detail::|^elementwise_kernel|^(cub|rocprim)::", "norm_act", "elementwise"),
    # MoE
    (r"moe_?sum|finalizeMoe|moe::dev::finalize|^finalizeKernel|_finalize_matmul|_reduce_grouped", "moe", "combine"),
    (r"ep_gather|unpermute|post_reorder|apply_shuffle_mul_sum|moe_(fused_mul_sum|reduce|combine)", "moe", "combine"),
    (r"topk_?sum|^b12xmoe.*kernelW\dA\d+To", "moe", "combine"),
    (r"doActivation|doGatedActivation|moe::dev::activation|silu_and_mul_(masked_)?post_quant", "moe", "activation"),
    (r"silu_mul_fp8_quant_deep_gemm|experts?_quant|quant\w{0,20}_experts?|^b12xmoe.*Activ", "moe", "activation"),
    (r"topk_?Gating|grouped_topk|topk_with_k2|group_idx_and_topk|topk_(softmax|sigmoid)", "moe", "routing"),
    (r"moe_?align|moe_?sort|moeSoftmax|moeTopK|moe_fused_gate|moe_?permute|noaux_?tc|moe_inputs", "moe", "routing"),
    (r"moe::dev::routing|^routing[A-Z]|_routing_|bitmatrix|^_topk_forward|topk_routes|pack_topk_ids", "moe", "routing"),
    (r"count_and_sort_expert|count_expert|ExpertPrefixSum|ExpertMaps|expert_?(offsets|FirstToken)", "moe", "routing"),
    (r"expandInputRows|ep_scatter|pre_reorder|shuffleInputRows|compute_(problem_sizes|arg_sorts)", "moe", "routing"),
    (r"computeStridesTma|get_group_gemm_starts|get_ggemm_starts|compute_(seg_indptr|src2dst)", "moe", "routing"),
    (r"recv_topk|topk_to_local|append_shared_expert|eplb", "moe", "routing"),
    (r"router_gemm", "gemm", ""),
    (r"fused_?moe|moefused|marlin_moe|moe_wna16|moe_?gemm|mega_?moe|fmoe|batched_triton_kernel", "moe", "experts"),
    (r"^bmm_(Bfloat16|E4m3|E2m1|Mx|Fp16)|matmul_ogs|group(ed)?_?(matmul|gemm(?!a))|^b12xmoe", "moe", "experts"),
    # Writes to the KV cache, whose names borrow attention's words.
    (r"reshape_(and_)?cache|and_cache_(mla|kernel)|copy_kv|store_\w{0,12}kv|kv_buffer", "norm_act", "kv_write"),
    (r"quant_?(insert|store)|rope_(plain_)?insert|and_insert_k|AppendPagedKV", "norm_act", "kv_write"),
    # Attention, with linear attention, state spaces, and the indexer of sparse attention.
    (r"FwdCombine|splitkv_combine|mla_combine|merge_?(attn_)?states?|reduce_segments", "attention", "helper"),
    (r"kernel_stage2|(attention|attn|fmha|mla)\w{0,24}(merge|reduc|dequant|prepare)", "attention", "helper"),
    (r"merge_\w{0,8}(attn|mla)|prepare_varlen|(mla|prefill|chunk|seq|topk)_metadata", "attention", "helper"),
    (r"mqa_(logits|paged)|indexer|index_(block_)?score|kpool|compress\w{0,24}attn", "attention", "helper"),
    (r"(persistent|sparse|global|decode|prefill)_topk|top_?k_?per_?row|topk_(ind|lens)", "attention", "helper"),
    (r"ConcatMLA|concat_mla|gather_\w{0,24}cache|GatherKCache|gather_k_|save_partial_states", "attention", "helper"),
    (r"page_indices|kv_ind|slot_mapping|block_table|(kv|global|gather)_slots|valid_mask|_swa_", "attention", "helper"),
    (r"causal_conv1d|gdn_gating|post_conv|l2norm_fwd|chunk_(local_)?cumsum|scaled_dot_kkt", "attention", "helper"),
    (r"solve_tril|merge_16x16|recompute_w_u|chunk_(gla_)?fwd_kernel_o|chunk_kda|kda_gate", "attention", "helper"),
    (r"chunk_state|state_passing|bmm_chunk|process_mamba|attention_(chunk|state)", "attention", "helper"),
    (r"^vllmmodelsdeepseek_v4nvidiaops", "attention", "helper"),
    (r"flash_fwd|FlashAttn|fmha|Batch(Prefill|Decode|MLA)|Single(Prefill|Decode)|kernel_mha|^xqa", "attention", "core"),
    (r"^_fwd_(grouped_)?kernel(_stage1|_alibi)?$|decode_stage1|aiter::(pa|mla)_", "attention", "core"),
    (r"mla_(decode|prefill|sparse)|sparse_(mla|paged)|gqa_sparse|scores_with_sink", "attention", "core"),
    (r"delta_rule|selective_scan|chunk_scan_fwd|fused_recurrent|gdn_(decode|prefill)", "attention", "core"),
    (r"attention(?!ops)|attn(?!_res)|sdpa", "attention", "core"),
    (r"attentionops|flash_bwd", "attention", "helper"),
    # Dense GEMM
    (r"transpose_(and_pack_)?fp32", "norm_act", "quant"),
    (r"gemm(?!a)|gemv|nvjet|matmul|split_?k_?reduce|marlin|machete|^Cijk_|wvSplitK|LLMM1|(^|_)bmm_", "gemm", ""),
    (r"scaled_mm|einsum|cutlass_\d+_(wmma_)?(tensorop|simt)|cublas|^dot_kernel|^reduce_1Block", "gemm", ""),
    (r"lora_(shrink|expand)|fp[48]_linear|w4a16_skinny", "gemm", ""),
    # Sampling, with the verification of drafts.
    (r"sampl|top_?k|top_?p(?![a-z])|gumbel|argmax|softmax|temperature|penalt|min_p|logprob|logit", "sampling", ""),
    (r"rejection|bitmask|post_update|eagle|draft|ngram_(scan|finalize)|bad_words|bincount", "sampling", ""),
    (r"^_(ranks|bias|thinking_budget)_kernel", "sampling", ""),
    # The rest of a layer.
    (r"norm|^_?[mi]?hc_", "norm_act", "norm"),
    (r"rotary|rope(?!r)", "norm_act", "rotary"),
    (r"act_and_mul|silu|gelu|swiglu|relu|activation|sigmoid", "norm_act", "activation"),
    (r"quant|cvt_fp16_to_fp4|downcast_to_mx|scale_interleave|absmax|max_reduction", "norm_act", "quant"),
    (r"elementwise|embedding|^_prepare_|apply_write|zero_kv", "norm_act", "elementwise"),
)
