"""Joining a Ray cluster, and sharing its devices out."""

import math

import ray

from logitd.engine.config import EngineConfig
from logitd.errors import StartupError


def worker_resources(workers: int, config: EngineConfig) -> dict[str, float]:
    """Return Ray's options for each worker: a GPU for each of its processes, or an even share of a node's cores."""
    if not ray.is_initialized():
        try:
            ray.init(address="auto")  # Whether to start a cluster, and how, is the operator's decision.
        except ConnectionError as error:
            raise StartupError(f"cannot join a Ray cluster; start one, or set RAY_ADDRESS ({error})") from None
    if config.device.startswith("cuda") or (config.device == "auto" and ray.cluster_resources().get("GPU")):
        return {"num_gpus": config.tensor_parallel_size}
    cores = [count for node in ray.nodes() if node["Alive"] and (count := node["Resources"].get("CPU"))] or [1]
    share: float = min(cores) / math.ceil(workers / len(cores))
    return {"num_cpus": math.floor(share) or math.floor(share * 100) / 100}
