"""How much memory a run's GPUs have for weights and cache."""

from contextlib import suppress
from dataclasses import replace

from vprof.catalog.gpus import find_gpu
from vprof.catalog.machines import memory_sizes_gib
from vprof.errors import VprofError
from vprof.log.memory import logged_memory
from vprof.predict import memory
from vprof.predict.memory import GIB, CacheRules, MemoryCheck, Room
from vprof.predict.setup import Setup
from vprof.run.loaded import LoadedRun


class Capacity:
    """The log's own figures hold where it has them: the weights loaded, the cache's size, and the requests it holds."""

    def __init__(self, run: LoadedRun, deployed: Setup) -> None:
        self._deployed, self._deployment, logged = deployed, run.deployment, logged_memory(run.log.main)
        self._utilization = logged.utilization or memory.USUAL_UTILIZATION
        self._rules = CacheRules(logged.max_model_len, run.deployment.max_num_batched_tokens)
        self._is_fixed = logged.is_fixed
        self._cache_bytes = logged.cache_gib and logged.cache_gib * GIB
        if logged.longest_requests and logged.max_model_len:
            by_the_config = logged.longest_requests * memory.request_bytes(deployed, logged.max_model_len, self._rules)
            self._cache_bytes = self._cache_bytes or by_the_config
            self._rules = replace(self._rules, padding=self._cache_bytes / by_the_config)

    def check(self, setup: Setup, gpu_name: str | None = None) -> MemoryCheck | None:
        """None if the GPU's memory is unknown. `gpu_name` is as the user gave it, where it is another GPU."""
        if (room := self._room(gpu_name)) is None:
            return None
        is_same_model = setup.holding.shard.layout.caches == self._deployed.holding.shard.layout.caches
        rules = self._rules if is_same_model else CacheRules(tokens_in_a_step=self._rules.tokens_in_a_step)
        return memory.check_memory(setup, self.weights_bytes(setup), room, rules)

    def weights_bytes(self, setup: Setup) -> float:
        """A checkpoint holds more than a config shows, such as a vision tower."""
        loaded_gib = self._deployment.weights_gib_per_rank
        if not loaded_gib or setup.holding.shard.storage.sizes != self._deployed.holding.shard.storage.sizes:
            return memory.weights_bytes(setup)
        return loaded_gib * GIB * memory.weights_bytes(setup) / memory.weights_bytes(self._deployed)

    def _room(self, other_gpu: str | None) -> Room | None:
        name, rooms = other_gpu or self._deployment.gpu or "", []
        with suppress(VprofError):
            rooms = [memory.room_on(size, self._utilization) for size in memory_sizes_gib(find_gpu(name), name)]
        if other_gpu and find_gpu(other_gpu).name != self._deployed.hardware.name:
            return rooms[0]
        # Of the cards sold under one name, it is the smallest that could have held the run.
        held = self.weights_bytes(self._deployed) + (self._cache_bytes or 0)
        room = next((room for room in rooms if room.most > held), rooms[0] if rooms else None)
        return Room(held, max(held, room.most if room else 0), self._is_fixed) if self._cache_bytes else room
