"""What each kind of document says of the run, and each flag."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd

from vprof.catalog.capabilities import capability_of
from vprof.catalog.dtypes import BF16, FP16, Dtype, chosen_dtype, find_dtype
from vprof.catalog.kernels import classify
from vprof.catalog.model_names import is_moe_family, is_named_moe
from vprof.deployment import Deployment
from vprof.errors import VprofError
from vprof.log.arguments import Arguments
from vprof.log.ending import find_ending
from vprof.log.settings import logged_capability, read_settings
from vprof.log.starts import StartLog
from vprof.model.quantisation import is_quantised, matrix_dtypes
from vprof.phrases import listed
from vprof.run.checks.account import Account, WeightTypes
from vprof.run.checks.model_rules import layout_of
from vprof.run.options import Options
from vprof.tables.description import Description
from vprof.tables.expert_counts import ExpertCounts
from vprof.tables.kernel_table import KernelTable
from vprof.tables.line_kinds import LineKind
from vprof.tables.load import Load
from vprof.tables.metrics import MetricsPage
from vprof.tables.model import BadSize, Config, Model
from vprof.trace.kernel_mix import KernelMix, kernel_mix

PLAIN = WeightTypes("not quantised", frozenset({16}))

# With any of these, the size that a rank loaded is not that of its share of the checkpoint.
_CHANGE_THE_SIZE = ("cpu_offload_gb", "offload_group_size", "enable_lora", "enable_eplb")


def log_account(start_log: StartLog, command: str = "") -> Account:
    settings, arguments = read_settings(start_log, command), Arguments(start_log, command)
    architectures = tuple(line.values["architecture"] for line in start_log.lines_of(LineKind.ARCHITECTURE))
    is_moe, dtype = settings.is_moe, find_dtype(arguments.named("dtype"))
    if is_moe is None and not arguments.config_overrides:
        # A drafter's architecture is logged after the model's.
        is_moe = is_moe_family(architectures[0]) if architectures else None
        is_moe = True if is_moe is None and any(map(is_named_moe, arguments.model_names)) else is_moe
    resized = any(arguments.given.get(name, "0") not in ("0", "0.0", "False", "None") for name in _CHANGE_THE_SIZE)
    # An engine's own line does not count the replicas beside it.
    dp = settings.dp if arguments.complete or (settings.dp or 1) > 1 else None
    return Account(
        "log",
        start_log.parts[0].log.label if start_log.parts else "",
        exact=replace(
            settings,
            is_moe=is_moe,
            dp=dp,
            nodes=None,
            acceptance_length=None,
            weights_gib_per_rank=None if resized or (dtype and dtype.bits > 16) else settings.weights_gib_per_rank,
        ),
        at_least=Deployment(nodes=settings.nodes),
        fewest_ranks=settings.tp and settings.tp * (settings.pp or 1),
        most_ranks=_most_ranks(start_log, arguments, dp),
        capability=logged_capability(start_log) or capability_of(settings.gpu),
        served=False if _died_early(start_log) else None,
        names=arguments.model_names,
        architectures=architectures,
        weights=_logged_weights(arguments),
        dtype=dtype.name.lower() if dtype in (BF16, FP16) and dtype and "dtype" in arguments.engine else None,
    )


def _died_early(start_log: StartLog) -> bool:
    """Before it had a KV cache, without which not even a warm-up step runs."""
    later = (LineKind.KV_SIZED, LineKind.CAPTURED, LineKind.ENGINE_READY, LineKind.READY, LineKind.STATS)
    leads = any(part.leads for part in start_log.parts)
    return leads and not start_log.lines_of(*later) and find_ending(start_log).outcome == "failed"


def _most_ranks(start_log: StartLog, arguments: Arguments, dp: int | None) -> int | None:
    tp, pp, context = (arguments.size(f"{name}_parallel_size") for name in ("tensor", "pipeline", "prefill_context"))
    if not (tp and pp and dp and context) or arguments.named("distributed_executor_backend") == "external_launcher":
        return None
    joined = [int(line.values["world"]) for line in start_log.lines_of(LineKind.JOINING, LineKind.JOINED)]
    return max([tp * pp * dp * context, *joined])


def _logged_weights(arguments: Arguments) -> WeightTypes | None:
    method = arguments.named("quantization")
    if method is None:
        # The engine names the method whether a flag or the checkpoint asked for it.
        return PLAIN if "quantization" in arguments.engine and not arguments.named("quantization_config") else None
    if not (dtype := find_dtype(method)):
        return None
    # GPTQ has 8 bits too, and an FP8 checkpoint may keep its experts in 4.
    either = any(word in method for word in ("gptq", "awq", "deepseek"))
    return WeightTypes(method, frozenset({4, 8} if either else {_width(dtype)}))


def kernels_weights(mix: KernelMix) -> WeightTypes | None:
    if mix.quantised:
        return weight_types([chosen_dtype(name) for name in sorted(mix.all_quantised)])
    return PLAIN if mix.is_plain else None


def weight_types(dtypes: Sequence[Dtype]) -> WeightTypes:
    quantised = [dtype for dtype in dtypes if dtype.bits < 16]
    words = listed(sorted({dtype.name for dtype in quantised}))
    return WeightTypes(words, frozenset(map(_width, quantised))) if quantised else PLAIN


def _width(dtype: Dtype) -> int:
    """Kernels widen 2 and 3 bits to 4, and 5 and 6 to 8. A scale adds less than one bit."""
    return 4 if dtype.bits < 5.5 else 8 if dtype.bits < 16 else 16


def config_account(model: Model, chosen: str | None, seen: Sequence[str | None]) -> Account:
    """`chosen` is --weights, which replaces the config's type. `seen` are types that the run may have had."""
    is_moe, weights, layout = None, None, layout_of(model)
    with suppress(BadSize):  # which the ceiling reports
        is_moe = model.experts is not None
    # A plain config fits any quantisation: the server may convert the weights as it loads them.
    if layout and is_quantised(model.config) and not chosen:
        with suppress(VprofError):
            weights = weight_types(matrix_dtypes(model, None))
    return Account(
        "config",
        model.label,
        exact=Deployment(is_moe=is_moe),
        architectures=_architectures(model),
        weights=weights,
        is_recurrent=any(cache.recurrent for cache in layout.caches) if layout else None,
        model=model,
        loaded_as=(None, chosen, *(() if is_quantised(model.config) else seen)),
    )


def _architectures(model: Model) -> tuple[str, ...]:
    """The whole model's, and that of the language model inside it."""
    names = [*Config("", json.loads(model.config_json)).items("architectures"), *model.config.items("architectures")]
    return tuple(dict.fromkeys(map(str, names)))


def tables_mix(tables: Sequence[KernelTable]) -> KernelMix:
    kernels = pd.concat([table.kernels for table in tables], ignore_index=True).rename(columns={"total_ns": "ns"})
    return kernel_mix(kernels.assign(role=[classify(name).role for name in kernels["name"]]))


def tables_account(tables: Sequence[KernelTable]) -> Account:
    mix = tables_mix(tables)
    # A table cuts names short and may leave rows out, so it shows what is there and never what is not.
    weights = kernels_weights(mix) if mix.quantised else None
    shown = Deployment(is_moe=mix.is_moe or None)
    return Account("kernel table", tables[0].label, shown, weights=weights, is_recurrent=mix.is_recurrent or None)


def described(description: Description) -> Deployment:
    """As the plug-in found it. The result names no sources."""
    contents, settings = description.contents, description.contents.settings
    return Deployment(
        engine="vLLM",
        version=contents.version,
        model=settings.model,
        gpu=next((worker.gpu for worker in contents.workers if worker.gpu), None),
        nodes=settings.nodes,
        tp=settings.tp,
        pp=settings.pp,
        dp=settings.dp,
        ep=settings.ep,
        quantization=settings.quantization,
        kv_dtype="float32" if settings.kv_cache_dtype == "auto" and settings.is_32_bits else settings.kv_cache_dtype,
        eager=settings.enforce_eager,
        capture_sizes=tuple(sorted(settings.cudagraph_capture_sizes or ())) or None,
        speculative=None if settings.draft_tokens is None else settings.draft_tokens > 0,
        draft_tokens=settings.draft_tokens,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
    )


def description_account(description: Description) -> Account:
    """A node may hold only some of the replicas, and a log shortens the version."""
    said = described(description)
    return Account(
        "description",
        description.label,
        exact=replace(said, dp=None, nodes=None, version=None),
        at_least=Deployment(dp=said.dp, nodes=said.nodes),
        capability=capability_of(said.gpu),
        names=(said.model,) if said.model else (),
    )


def bench_account(bench: Load) -> Account:
    shown = Deployment(is_moe=_moe_by_name(bench.model), speculative=True if bench.acceptance_length else None)
    return Account("benchmark", bench.label, shown, alias=bench.model)


def page_account(page: MetricsPage) -> Account:
    shown = Deployment(is_moe=_moe_by_name(page.model), speculative=True if page.draft_tokens else None)
    return Account("metrics page", page.label, shown, alias=page.model)


def _moe_by_name(name: str | None) -> bool | None:
    return True if name and is_named_moe(name) else None


def routes_account(routes: ExpertCounts) -> Account:
    return Account("routes", routes.label, Deployment(is_moe=True), routes=routes)


def flag_accounts(options: Options, model: Model | None) -> Iterator[tuple[str, Account]]:
    """By the option's name. --context and --bandwidth contradict nothing."""

    def flag(option: str, **said: Any) -> tuple[str, Account]:
        value = getattr(options, option)
        label = f"--{option.replace('_', '-')} {f'{value:g}' if isinstance(value, float) else value}"
        return option, Account("flag", label, **said)

    if options.gpu:
        yield flag("gpu", exact=Deployment(gpu=options.gpu), capability=capability_of(options.gpu))
    if options.tp:
        yield flag("tp", exact=Deployment(tp=options.tp), fewest_ranks=options.tp)
    if options.pp:
        yield flag("pp", exact=Deployment(pp=options.pp), fewest_ranks=options.pp)
    if options.dp:
        yield flag("dp", exact=Deployment(dp=options.dp))
    if options.batch:
        yield flag("batch", exact=Deployment(batch=options.batch))
    if options.ep and options.ep > 1:
        yield flag("ep", exact=Deployment(is_moe=True))
    if options.nodes:
        yield flag("nodes", exact=Deployment(nodes=options.nodes))
    if options.link:
        yield flag("link", exact=Deployment(link=options.link.lower()))
    if options.kv_dtype:
        yield flag("kv_dtype", exact=Deployment(kv_dtype=options.kv_dtype))
    if options.weights:
        weights = weight_types([chosen_dtype(options.weights)])
        yield flag("weights", weights=weights, model=model, loaded_as=(options.weights,))
    if options.draft_tokens is not None:
        drafts = options.draft_tokens
        yield flag("draft_tokens", exact=Deployment(speculative=drafts > 0, draft_tokens=drafts))
    if options.acceptance and options.acceptance > 1:
        yield flag("acceptance", exact=Deployment(speculative=True, acceptance_length=options.acceptance))
