"""One host's records, written as nsys exports them."""

import sqlite3
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import datetime, timezone
from pathlib import Path

from . import kernels as k
from .log import ENGINE_PID, FIRST_WORKER_PID, SERVER_PID, command, log
from .machine import START_NS, Machine
from .program import MAIN_STREAM
from .rank import Range, Record
from .scenario import GB10, of_host
from .schema import columns, create_statement

EPOCH_NS = int(datetime(2026, 1, 15, 12, tzinfo=timezone.utc).timestamp()) * 10**9
VM = 1 << 48
PUSH_POP_RANGE, DOMAIN_CREATED, NCCL_DOMAIN = 59, 75, 1
PINNED, DEVICE = 1, 2
COPY_KINDS = {k.COPY_IN: (1, PINNED, DEVICE), k.COPY_OUT: (2, DEVICE, PINNED)}

Row = tuple[object, ...]


def write_host(machine: Machine, host: int, folder: Path) -> Path:
    path = folder / f"{machine.scenario.host_name}-{host}.sqlite"
    path.unlink(missing_ok=True)
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
        _Export(db, machine, host).write()
    return path


def _process(pid: int) -> int:
    return VM | pid << 24


def _main_thread(pid: int) -> int:
    return _process(pid) | pid


class _Export:
    def __init__(self, db: sqlite3.Connection, machine: Machine, host: int) -> None:
        self.db, self.machine, self.host = db, machine, host
        self.scenario = s = machine.scenario
        local_ranks = s.ranks // s.hosts
        self.ranks = machine.ranks[host * local_ranks : (host + 1) * local_ranks]  # by device
        self.first_step = int(of_host(s.first_steps, host))
        self.offset_ns = round(of_host(s.clock_offsets_s, host) * 1e9)
        self.strings = {"[Unknown]": 0}

    def write(self) -> None:
        on_gpu = "start end deviceId streamId correlationId globalPid"
        context = {"contextId": 1, "greenContextId": 0}
        shape = {"gridZ": 1, "blockX": 128, "blockY": 1, "blockZ": 1, "registersPerThread": 32, "launchType": 1}
        unused = "cacheConfig staticSharedMemory dynamicSharedMemory localMemoryPerThread localMemoryTotal gridId"
        self._events(
            "CUPTI_ACTIVITY_KIND_KERNEL",
            f"{on_gpu} demangledName shortName gridX gridY graphNodeId graphId",
            self._kernels(),
            context | shape | dict.fromkeys(unused.split(), 0),
        )
        self._events("CUPTI_ACTIVITY_KIND_MEMCPY", f"{on_gpu} bytes copyKind srcKind dstKind", self._copies(), context)
        self._events("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", f"{on_gpu} graphId graphExecId", self._graphs(), context)
        self._events(
            "CUPTI_ACTIVITY_KIND_RUNTIME",
            "start end eventClass globalTid correlationId nameId",
            self._calls(),
            {"returnValue": 0},
        )
        self._table("NVTX_EVENTS", self._ranges(), "start end eventType text globalTid textId domainId jsonText")
        self._describe_host()
        self._describe_capture()
        self._table("StringIds", [(number, text) for text, number in self.strings.items()])

    def _string(self, text: str) -> int:
        return self.strings.setdefault(text, len(self.strings))

    def _table(self, table: str, rows: list[Row], names: str = "", constants: dict[str, int] | None = None) -> None:
        if not rows:  # nsys leaves empty tables out
            return
        given, constants = names.split() or columns(table), constants or {}
        values = ["?"] * len(given) + [str(value) for value in constants.values()]
        self.db.execute(create_statement(table))
        self.db.executemany(f"INSERT INTO {table} ({','.join([*given, *constants])}) VALUES ({','.join(values)})", rows)

    def _events(self, table: str, names: str, events: Iterable[Row], constants: dict[str, int]) -> None:
        rows = sorted(events, key=lambda row: row[:2])
        self._table(table, rows, names, constants)
        period_ns, correlations = self.machine.period_ns, max(rank.correlation for rank in self.ranks)
        shifts = {"start": period_ns, "end": period_ns, "correlationId": correlations}
        shifted = ",".join(f"{name} + {shifts[name]} * :copy" if name in shifts else name for name in columns(table))
        if rows:
            self.db.executemany(
                f"INSERT INTO {table} SELECT {shifted} FROM {table} WHERE rowid <= {len(rows)}",
                [{"copy": copy} for copy in range(1, self.scenario.repeat)],
            )

    def _records(self) -> Iterator[tuple[int, int, Record]]:
        for device, rank in enumerate(self.ranks):
            for record in rank.records[self.first_step :]:
                yield device, _process(FIRST_WORKER_PID + device), record

    def _kernels(self) -> Iterator[Row]:
        shift, string = self.offset_ns, self._string
        for device, process, record in self._records():
            for start, end, correlation, op, graph, node in record.kernels:
                names = string(op.kernel.demangled), string(op.kernel.short)
                in_graph = (graph << 32 | node, graph) if graph else (None, None)
                yield start + shift, end + shift, device, op.stream, correlation, process, *names, *op.grid, *in_graph

    def _copies(self) -> Iterator[Row]:
        shift = self.offset_ns
        for device, process, record in self._records():
            for start, end, correlation, op in record.copies:
                kinds = COPY_KINDS[op.kernel]
                yield start + shift, end + shift, device, op.stream, correlation, process, op.size_bytes, *kinds

    def _graphs(self) -> Iterator[Row]:
        shift = self.offset_ns
        for device, process, record in self._records():
            for start, end, correlation, graph in record.graphs:
                yield start + shift, end + shift, device, MAIN_STREAM, correlation, process, graph, graph

    def _calls(self) -> Iterator[Row]:
        shift = self.offset_ns
        for device, _, record in self._records():
            thread = _main_thread(FIRST_WORKER_PID + device)
            for start, end, name, correlation in record.calls:
                is_driver = not name.startswith("cuda")
                yield start + shift, end + shift, is_driver, thread, correlation, self._string(name)

    def _ranges(self) -> list[Row]:
        s = self.scenario
        rows: list[Row] = []
        for device, rank in enumerate(self.ranks):
            pid = FIRST_WORKER_PID + device
            if s.ranks > 1:
                rows.append((-(10**9), None, DOMAIN_CREATED, "NCCL", _main_thread(pid), None, NCCL_DOMAIN, None))
            if s.markers == "plugin":
                began = min(found.start for found in rank.records[self.first_step].ranges)
                ep = s.ranks if s.expert_parallel else 1
                text = f"vprof/1 rank rank={rank.number} world={s.ranks} tp={s.ranks} pp=1 dp=1 ep={ep}"
                rows.append(self._range(Range(began - 3000, began - 2000, text), pid, 0))
        for number in range(self.first_step, len(s.schedule) * s.repeat):
            index = number % len(s.schedule)
            for device, rank in enumerate(self.ranks):
                rows += (self._range(found, FIRST_WORKER_PID + device, number) for found in rank.records[index].ranges)
            if s.markers == "plugin" and self.host == 0:
                rows.append(self._range(self.machine.outputs[index], ENGINE_PID, number))
        return sorted(rows, key=lambda row: row[:1])

    def _range(self, found: Range, pid: int, step: int) -> Row:
        shift = self.offset_ns + step // len(self.scenario.schedule) * self.machine.period_ns
        head = found.start + shift, found.end + shift, PUSH_POP_RANGE
        if found.payload:
            return *head, None, _main_thread(pid), self._string(found.text), NCCL_DOMAIN, found.payload
        return *head, found.text.format(n=step), _main_thread(pid), None, 0, None

    def _uuid(self, what: object) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{self.scenario} {self.host} {what}"))

    def _describe_host(self) -> None:
        s, gpu, devices = self.scenario, self.scenario.hardware, range(len(self.ranks))
        sizes = s.gpu != GB10, gpu.memory_bytes, gpu.reported_bytes_per_s, gpu.sm_count
        self._table(
            "TARGET_INFO_GPU",
            [
                (VM, n, s.gpu, f"0000:{n + 1:02x}:00.0", *sizes, self._uuid(n), gpu.chip, n, *gpu.compute)
                for n in devices
            ],
        )
        self._table("TARGET_INFO_CUDA_DEVICE", [(n, n, FIRST_WORKER_PID + n) for n in devices], "gpuId cudaId pid")
        self._table("TARGET_INFO_SYSTEM_ENV", [(VM, "Local (CLI)", "Hostname", 619, f"{s.host_name}-{self.host}")])
        # Linux cuts a process's name to 15 characters, and the rank's number with it.
        processes = {SERVER_PID: "vllm"} | {FIRST_WORKER_PID + n: "VLLM::Worker_TP" for n in devices}
        if self.host == 0:
            processes[ENGINE_PID] = "VLLM::EngineCor"
        self._table("PROCESSES", [(_process(pid), pid, name) for pid, name in processes.items()])
        self._table("ThreadNames", [(self._string(name), 20, _main_thread(pid)) for pid, name in processes.items()])
        if s.log:
            stream = self._string(f"pid_{SERVER_PID}_stdout.log"), self._string(log(self.machine, self.host))
            self._table("ProcessStreams", [(_process(SERVER_PID), *stream)])

    def _describe_capture(self) -> None:
        s = self.scenario
        origin_ns = EPOCH_NS - self.offset_ns + round(of_host(s.utc_errors_ms, self.host) * 1e6)
        origin = f"{datetime.fromtimestamp(origin_ns // 10**9, timezone.utc):%Y-%m-%dT%H:%M:%S}"
        duration_ns = self.offset_ns + START_NS + self.machine.period_ns * s.repeat
        self._table("TARGET_INFO_SESSION_START_TIME", [(origin_ns, origin, origin, 0)])
        self._table("ANALYSIS_DETAILS", [(VM, duration_ns, 0, duration_ns)])
        program, *arguments = command(s, self.host)
        capture = {
            "SIMULATED": "true",
            "DEVICE_DISPLAY_NAME": f"{s.host_name}-{self.host}",
            "PROCESS_0:COMMAND": program,
            **{f"PROCESS_0:ARGUMENT_{n}": word for n, word in enumerate(arguments)},
            "PROCESS_0:COLLECT_NVTX_TRACE": "true",
            "PROCESS_0:COLLECT_CUDA_TRACE": "true",
            "PROCESS_0:CUDA_GRAPH_TRACE_OPTIONS:MODE": s.graph_trace.title(),
            "PROFILING_SESSION_UUID": self._uuid("capture"),
            "RUN_DURATION_MS": str(duration_ns // 10**6),
        }
        self._table("META_DATA_CAPTURE", list(capture.items()))
        export = {
            "EXPORT_PRODUCT_NAME": "NVIDIA Nsight Systems",
            "EXPORT_PRODUCT_VERSION": "2026.1.0.0",
            "EXPORT_SCHEMA_VERSION": "3.24.8",
            "EXPORT_SCHEMA_VERSION_MAJOR": "3",
            "EXPORT_SCHEMA_VERSION_MINOR": "24",
            "EXPORT_SCHEMA_VERSION_MICRO": "8",
            "EXPORT_PARAM_LAZY": "true",
            "EXPORT_PARAM_TIME_NORMALIZE": "false",
            "EXPORT_PARAM_TIME_SHIFT": "0",
        }
        self._table("META_DATA_EXPORT", list(export.items()))
        self._table(
            "ENUM_CUDA_MEMCPY_OPER",
            [(1, "CUDA_MEMCPY_KIND_HTOD", "Host-to-Device"), (2, "CUDA_MEMCPY_KIND_DTOH", "Device-to-Host")],
        )
        self._table(
            "ENUM_CUDA_MEM_KIND",
            [
                (PINNED, "CUDA_MEMOPR_MEMORY_KIND_PINNED", "Pinned"),
                (DEVICE, "CUDA_MEMOPR_MEMORY_KIND_DEVICE", "Device"),
            ],
        )
