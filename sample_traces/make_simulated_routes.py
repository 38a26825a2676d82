"""Write simulated-routes.npy: made-up routes in vLLM's layout, for `vprof moe`. They come from no real model."""

from pathlib import Path

import numpy as np

TOKENS, LAYERS, EXPERTS, TOP_K = 1000, 9, 32, 4
DENSE_LAYERS = 1


def simulated_routes() -> np.ndarray:
    random = np.random.default_rng(0)
    popularity = random.normal(size=(LAYERS, EXPERTS))
    scores = popularity + random.gumbel(size=(TOKENS, LAYERS, EXPERTS))
    routes = np.argsort(-scores, axis=2)[:, :, :TOP_K].astype(np.uint8)
    routes[:, :DENSE_LAYERS] = 0
    return routes


if __name__ == "__main__":
    np.save(Path(__file__).with_name("simulated-routes.npy"), simulated_routes())
