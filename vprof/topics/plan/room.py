"""How much memory a run's GPUs have for weights and cache, and what to say of a setup that strains it."""

from contextlib import suppress
from dataclasses import replace

from vprof.catalog.gpus import find_gpu
from vprof.catalog.machines import memory_sizes_gib
from vprof.errors import VprofError
from vprof.log.memory import logged_memory
from vprof.phrases import counted, figure
from vprof.predict import memory
from vprof.predict.memory import GIB, MemoryCheck, Room
from vprof.predict.setup import Setup
from vprof.run.loaded import LoadedRun


class Capacity:
    """The log's own figures hold where it has them: the weights that a rank loaded, and what was left for the cache."""

    def __init__(self, run: LoadedRun, deployed: Setup) -> None:
        self._deployed, self._deployment, self._logged = deployed, run.deployment, logged_memory(run.log.main)

    def check(self, setup: Setup, gpu_name: str | None = None) -> MemoryCheck | None:
        """None if the GPU's memory is unknown. `gpu_name` is as the user gave it, where it is another GPU."""
        if (room := self._room(setup, gpu_name)) is None:
            return None
        limits = {
            "longest_request": self._logged.max_model_len,
            "tokens_in_a_step": self._deployment.max_num_batched_tokens,
        }
        return memory.check_memory(setup, replace(room, **limits), self.weights_bytes(setup))  # type: ignore[arg-type]

    def weights_bytes(self, setup: Setup) -> float:
        """A checkpoint holds more than a config shows, such as a vision tower."""
        loaded_gib = self._deployment.weights_gib_per_rank
        if not loaded_gib or setup.holding.shard.storage.sizes != self._deployed.holding.shard.storage.sizes:
            return memory.weights_bytes(setup)
        return loaded_gib * GIB * memory.weights_bytes(setup) / memory.weights_bytes(self._deployed)

    def _room(self, setup: Setup, gpu_name: str | None) -> Room | None:
        sizes_gib: list[float] = []
        with suppress(VprofError):
            name = gpu_name or self._deployment.gpu or ""
            sizes_gib = memory_sizes_gib(find_gpu(name), name)
        rooms = [memory.room_on(size, self._logged.utilization or memory.USUAL_UTILIZATION) for size in sizes_gib]
        if setup.hardware != self._deployed.hardware:
            return rooms[0]
        # Of the cards sold under one name, it is the smallest that could have held the run.
        held = self.weights_bytes(self._deployed) + (self._logged.cache_gib or 0) * GIB
        room = next((room for room in rooms if room.most > held), rooms[0] if rooms else None)
        return Room(held, max(held, room.most if room else 0)) if self._logged.cache_gib else room


def shortage_words(setup: Setup, check: MemoryCheck) -> str:
    weights, room = figure(check.weights_bytes / GIB), figure(check.room.most / GIB)
    if not check.weights_fit:
        return f"Each GPU would hold {weights} GiB of weights, and has room for {room}."
    load = f"{counted(setup.batch, 'request')} of {counted(setup.context, 'token')}"
    return (
        f"Each GPU would hold {weights} GiB of weights and {figure(check.cache_bytes / GIB)} GiB of cache for {load}, "
        f"and has room for {room} in all."
    )


def memory_flags(check: MemoryCheck) -> list[str]:
    """Without these, vLLM would not start, or would not run the whole batch at once."""
    return [
        *([f"--gpu-memory-utilization {memory.HIGHEST_UTILIZATION}"] if check.needs_higher_utilization else []),
        *([f"--max-model-len {check.shorter_length}"] if check.shorter_length else []),
    ]
