"""A host's command line, and the few lines that vLLM and NCCL would print there."""

from .machine import Machine
from .scenario import Scenario
from .truth import acceptance_length

SERVER_PID, ENGINE_PID, FIRST_WORKER_PID = 100, 180, 260  # alike on every host, as in containers


def command(s: Scenario, host: int) -> list[str]:
    words = ["vllm", "serve", s.model_name, "-tp", str(s.ranks)]
    if s.hosts > 1:
        words += ["--nnodes", str(s.hosts), "--node-rank", str(host)]
    if host:
        words.append("--headless")
    if s.expert_parallel:
        words.append("--enable-expert-parallel")
    if s.graphs == "none":
        words.append("--enforce-eager")
    elif s.graphs != "full_and_piecewise":
        words += ["--compilation-config", f'{{"cudagraph_mode":"{s.graphs.upper()}"}}']
    if s.draft_tokens:
        words += ["--speculative-config", f'{{"method":"mtp","num_speculative_tokens":{s.draft_tokens}}}']
    return words


def log(machine: Machine, host: int) -> str:
    s = machine.scenario
    local_ranks = s.ranks // s.hosts
    workers = [line for device in range(local_ranks) for line in _worker(s, host, host * local_ranks + device, device)]
    if host:
        return "\n".join(workers) + "\n"
    server, engine = f"APIServer pid={SERVER_PID}", f"EngineCore pid={ENGINE_PID}"
    worker = f"Worker_TP0 pid={FIRST_WORKER_PID}"
    config = (
        f"model='{s.model_name}', dtype=torch.bfloat16, tensor_parallel_size={s.ranks}, pipeline_parallel_size=1, "
        f"data_parallel_size=1, enforce_eager={s.graphs == 'none'}"
    )
    lines = [
        _line(server, 0, "api_server.py", f"vLLM server version 0.35.0, serving model {s.model_name}"),
        _line(engine, 4, "core.py", f"Initializing a V1 LLM engine (v0.35.0) with config: {config}"),
        *workers,
        _line(worker, 8, "model_runner.py", "Loading model from scratch..."),
        _line(worker, 38, "default_loader.py", "Loading weights took 30.00 seconds"),
        _line(engine, 50, "core.py", "init engine (profile, create kv cache, warmup model) took 12.00 s"),
        _line(server, 52, "api_server.py", "Starting vLLM server on http://127.0.0.1:8000"),
        f"({server}) INFO:     Application startup complete.",
    ]
    if length := acceptance_length(machine):
        lines.append(_line(server, 70, "metrics.py", f"SpecDecoding metrics: Mean acceptance length: {length:.2f}"))
    return "\n".join(lines) + "\n"


def _line(process: str, second: int, file: str, text: str) -> str:
    return f"({process}) INFO 01-15 11:{58 + second // 60}:{second % 60:02d} [{file}:100] {text}"


def _worker(s: Scenario, host: int, rank: int, device: int) -> list[str]:
    pid, local_ranks = FIRST_WORKER_PID + device, s.ranks // s.hosts
    assigned = f"rank {rank} in world size {s.ranks} is assigned as DP rank 0, PP rank 0, TP rank {rank}"
    if s.experts:
        assigned += f", EP rank {rank}"
    lines = [_line(f"Worker_TP{rank} pid={pid}", 6, "parallel_state.py", assigned)]
    if s.ranks == 1:
        return lines
    address = f"eth0:192.0.2.{host + 1}<0>"
    network = "IB" if s.link.transport == "roce" else "Socket"
    if network == "IB":
        nccl = [f"NET/IB : Using [0]roce0:1/RoCE [RO]; OOB {address}"]
    else:
        nccl = ["NET/IB : No device found.", f"NET/Socket : Using [0]{address}"]
    peer = (rank + 1) % s.ranks
    route = "via P2P/CUMEM" if s.link.transport == "nvlink" else f"[send] via NET/{network}/0"
    nccl += [
        f"Using network {network}",
        f"comm 0x5a00 rank {rank} nRanks {s.ranks} nNodes {s.hosts} localRanks {local_ranks} "
        f"localRank {device} MNNVL 0",
        *(f"Channel {channel:02d}/0 : {rank}[{device}] -> {peer}[{peer % local_ranks}] {route}" for channel in (0, 1)),
    ]
    return lines + [f"{s.host_name}-{host}:{pid}:{pid} [{device}] NCCL INFO {text}" for text in nccl]
