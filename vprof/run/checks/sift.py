"""Sets aside the inputs that contradict more trusted ones, so that no answer rests on two that disagree.

A trace is what ran, so it is always believed. Then each other input is heard in turn, against all that are believed
so far: a capture's own description, the log, the config, benchmarks, /metrics pages and routes, and last each flag. One
that differs from any of them is left out. There are two exceptions. A config whose depth the trace confirms outranks
the log. And with no trace or log, those measurements outrank a config.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from vprof.deployment import Deployment
from vprof.errors import VprofError
from vprof.loads.of_benchmarks import completed
from vprof.loads.of_metrics import metrics_loads
from vprof.log.arguments import Arguments
from vprof.log.run_log import RunLog
from vprof.log.settings import read_settings
from vprof.log.starts import StartLog
from vprof.model.traffic import model_traffic
from vprof.readers.description import client_loads, described_experts, described_model, with_loaded_weights
from vprof.readers.model import find_config, read_model, with_overrides
from vprof.readers.source import Source
from vprof.run.checks import accounts
from vprof.run.checks.account import Account, Disagreement
from vprof.run.checks.compare import disagreement
from vprof.run.checks.trace_account import command_account, events_account, trace_label
from vprof.run.options import Options
from vprof.run.trace_files import TraceFiles
from vprof.tables.capture import recorded_command
from vprof.tables.description import Description
from vprof.tables.documents import Documents
from vprof.tables.load import Load
from vprof.tables.log import Log
from vprof.tables.model import Model
from vprof.trace.shown import Shown


@dataclass
class Sifted:
    """The inputs to go by."""

    options: Options  # without the flags that contradict the run
    documents: Documents  # without such descriptions, benchmarks, pages and routes; with those inside a description
    log: RunLog
    model: Model | None = None  # given or found, and as the server overrode it
    disagreements: list[Disagreement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on a config that was found, changed or passed over

    @cached_property
    def measured(self) -> list[Load]:
        """The loads of the benchmarks and the /metrics pages."""
        benches = [completed(bench) for bench in self.documents.benches]
        return benches + metrics_loads(self.documents.pages)

    @property
    def log_is_foreign(self) -> bool:
        return any(item.left_out.kind == "log" for item in self.disagreements)


def sift(options: Options, given: Documents, traces: TraceFiles, shown: Shown, logs_in_reports: list[Log]) -> Sifted:
    """`logs_in_reports` is the output inside the traces, which is part of them."""
    return _Sieve(options, given, traces, shown, logs_in_reports).sift()


class _Sieve:
    def __init__(
        self, options: Options, given: Documents, traces: TraceFiles, shown: Shown, logs_in_reports: list[Log]
    ) -> None:
        self._options, self._given, self._traces, self._shown = options, given, traces, shown
        has_served = any(table.steps["requests"].gt(0).any() for _, table in traces.ranks)
        got_ready = has_served or bool(given.descriptions)  # a worker describes itself once it has warmed up
        self._own_log = RunLog(logs_in_reports, got_ready)
        self._log_is_a_file = given.logs != logs_in_reports
        log = RunLog(given.logs, got_ready) if self._log_is_a_file else self._own_log
        self._sifted = Sifted(options, given, log)
        self._believed: list[Account] = []
        self._descriptions: list[Description] = []

    def sift(self) -> Sifted:
        given = self._given
        measurements = given.benches or given.pages or given.expert_counts
        to_check = self._log_is_a_file or given.descriptions or given.models or measurements
        if not (to_check or any(accounts.flag_accounts(self._options, None)) or self._config_nearby()):
            return self._sifted
        self._believed += self._of_the_kernels()
        self._descriptions = [item for item in given.descriptions if self._accepts(accounts.description_account(item))]
        if self._log_is_a_file:
            self._hear_log()
        if self._believed:
            self._hear_config()
            self._hear_measurements()
        else:
            self._hear_measurements()
            self._hear_config()
        self._hear_flags()
        return self._sifted

    def _objection(self, account: Account) -> Disagreement | None:
        others = (other for other in self._believed if other.kind != account.kind or other.kind == "flag")
        return next(filter(None, (disagreement(account, other) for other in others)), None)

    def _accepts(self, account: Account) -> bool:
        if objection := self._objection(account):
            # A file may hold many results, and they all have the same thing wrong.
            if all(told.sentence != objection.sentence for told in self._sifted.disagreements):
                self._sifted.disagreements.append(objection)
        else:
            self._believed.append(account)
        return objection is None

    def _of_the_kernels(self) -> list[Account]:
        traces, tables = self._traces, self._given.kernel_tables
        if not traces.files:
            return [accounts.tables_account(tables)] if tables else []
        command = command_account(traces)
        found = [events_account(traces, self._shown, command), command]
        if self._own_log.main.lines:
            found.append(replace(accounts.log_account(self._own_log.main), kind="trace", label=trace_label(traces)))
        return list(filter(None, found))

    def _hear_log(self) -> None:
        """A file may hold several starts, and the trace may be of any that got ready."""
        log = self._sifted.log
        if self._objection(accounts.log_account(log.main)):
            ready = [start for start, ending in reversed(log.starts) if ending.ready]
            fitting = (start for start in ready if not self._objection(accounts.log_account(start)))
            log = self._sifted.log = log.with_main(next(fitting, log.main))
        if not self._accepts(accounts.log_account(log.main)):
            self._leave_out_the_log()

    def _leave_out_the_log(self) -> None:
        self._believed = [account for account in self._believed if account.kind != "log"]
        self._sifted.log = self._sifted.log.with_main(self._own_log.main)

    def _arguments(self) -> Arguments:
        return Arguments(self._sifted.log.main, recorded_command(self._traces.captures))

    def _hear_config(self) -> None:
        self._allow_for_stages()
        if self._take_the_described_config():
            # It is what ran. One that is given as well is only checked.
            for model in self._given.models[:1]:
                self._accepts(self._config_account(model))
            return
        if not self._given.models:
            self._look_for_a_config()
            return
        config = self._config_account(self._given.models[0])
        objection = self._objection(config)
        counted = any(account.depth and account.depth.most_lost is not None for account in self._believed)
        if objection and objection.kept.kind == "log" and counted:
            self._sifted.disagreements.append(disagreement(objection.kept, config) or objection)
            self._leave_out_the_log()
            config = self._config_account(self._given.models[0])
        if self._accepts(config):
            self._take(config, self._given.models[0])

    def _allow_for_stages(self) -> None:
        """A pipeline's stage runs only some of the layers, and the stages need not be even."""
        sizes = [self._options.pp, *(account.exact.pp for account in self._believed)]
        first = self._believed[0] if self._believed else None
        if not (first and first.depth) or first.exact.pp == 1:
            return
        if self._shown.may_be_pipelined or any(size and size > 1 for size in sizes):
            self._believed[0] = replace(
                first, depth=replace(first.depth, most_lost=None), is_recurrent=first.is_recurrent or None
            )

    def _config_account(self, model: Model) -> Account:
        flags = dict(accounts.flag_accounts(self._options, None))
        chosen = self._options.weights if "weights" in flags and not self._objection(flags["weights"]) else None
        # The config may be that of the checkpoint from which the served one was quantised.
        quantised = self._arguments().named("quantization") or self._shown.kernels.quantised
        seen = ("fp8", "nvfp4") if quantised else ()
        return accounts.config_account(with_overrides(model, self._arguments().config_overrides), chosen, seen)

    def _take(self, config: Account, as_read: Model) -> None:
        self._sifted.model = config.model and with_loaded_weights(config.model, self._descriptions)
        if config.model is not as_read:
            self._sifted.notes.append(f"{as_read.label} is read with the server's --hf-overrides.")

    def _config_nearby(self) -> Source | None:
        """By the name that the server was given, else by the one that it reports, or that every benchmark asked for."""
        if self._sifted.log.main_failed and not self._traces.files:
            return None
        arguments = self._arguments()
        asked = {item.model for item in self._given.pages} or {item.model for item in self._given.benches}
        names = arguments.model_names or tuple(filter(None, asked if len(asked) == 1 else ()))
        return next(filter(None, (find_config(name, arguments.named("revision")) for name in names)), None)

    def _take_the_described_config(self) -> bool:
        """Whether there is one that vprof can use. If not, the checkpoint's own may still serve."""
        try:
            if (model := described_model(self._descriptions)) is None:
                return False
            model_traffic(model, Deployment(weights=self._options.weights), tp=1)
        except VprofError as error:
            self._sifted.notes.append(f"The config in the capture is not used. {error}")
            return False
        config = self._config_account(model)
        if objection := self._objection(config):
            self._sifted.notes.append(f"The config in the capture is not used: {objection.reasons}.")
            return False
        self._believed.append(replace(config, kind="description"))
        self._sifted.model = model
        return True

    def _look_for_a_config(self) -> None:
        """Nobody asked for this one, so whatever is wrong with it is no error."""
        if (source := self._config_nearby()) is None:
            return
        try:
            model = read_model(source)
            config = self._config_account(model)
            model_traffic(config.model or model, Deployment(weights=self._options.weights), tp=1)
        except VprofError as error:
            self._sifted.notes.append(f"The model's config was found, but is not used. {error}")
            return
        if objection := self._objection(config):
            self._sifted.notes.append(f"The config found at {source.label} is not used: {objection.reasons}.")
            return
        self._believed.append(config)
        self._sifted.notes.append(f"The model's config was not given, and was found at {source.label}.")
        self._take(config, model)

    def _hear_measurements(self) -> None:
        given, descriptions = self._given, self._descriptions
        benches = [bench for bench in given.benches if self._accepts(accounts.bench_account(bench))]
        pages = [page for page in given.pages if self._accepts(accounts.page_account(page))]
        routes = [item for item in given.expert_counts if self._accepts(accounts.routes_account(item))]
        self._sifted.documents = replace(
            given,
            descriptions=descriptions,
            benches=[*(load for item in descriptions for load in client_loads(item)), *benches],
            pages=pages,
            expert_counts=[*(counts for item in descriptions for counts in described_experts(item)), *routes],
        )

    def _hear_flags(self) -> None:
        # A drafter may find nothing to propose, and a model may bring its own. So steps without drafts, or a command
        # without a drafter, count only if nothing says that speculation is on.
        is_on = self._shown.drafts or any(account.exact.speculative for account in self._believed)
        command = read_settings(StartLog([]), recorded_command(self._traces.captures))
        if not is_on and (self._shown.one_token_each or command.speculative is False):
            self._believed.append(Account("trace", trace_label(self._traces), Deployment(speculative=False)))
        flags = accounts.flag_accounts(self._options, self._sifted.model)
        dropped: dict[str, Any] = {option: None for option, account in flags if not self._accepts(account)}
        self._sifted.options = replace(self._options, **dropped)
