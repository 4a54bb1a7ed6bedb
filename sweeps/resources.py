"""The CPUs and GPUs of one trial, and the number of trials that a cluster runs at once."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from distill.config import Config, get_unused_keys
from distill.inference.scorer import count_model_cost
from distill.settings import Settings
from shards.errors import UserError
from sweeps.plan import Plan
from sweeps.study import Resources

CPU_TRIALS_PER_NODE = 4
MAX_TRIALS_PER_GPU = 4
# The limits of a small trial. Every `small` preset and the default model are within them, and no `paper` preset is.
SMALL_PARAMETER_COUNT = 60e6
SMALL_BATCH_FLOPS = 200e9
ADAPTIVE_ROUND_COUNT = 3  # Optuna learns nothing from trials that run at the same time


class Node(NamedTuple):
    cpus: int
    gpus: float


@dataclass
class TrialResources:
    cpus: int  # 0 if GPU trials outnumber the CPUs, and so share them
    gpus: float
    concurrent_trials: int


def count_trials_per_gpu(plan: Plan, nodes: list[Node]) -> int:
    """Return how many trials share a GPU by default: several if all are small, each has a core, and no GPU idles."""
    study, gpu_nodes = plan.study, [node for node in nodes if node.gpus]
    if not gpu_nodes or study.resources.gpus is not None or study.resources.processes > 1:
        return 1
    trial_count = study.budget // ADAPTIVE_ROUND_COUNT if study.method == "optuna" else len(plan.fixed_points)
    cpus_per_gpu = min(node.cpus / node.gpus for node in gpu_nodes)
    limits = trial_count / sum(node.gpus for node in gpu_nodes), cpus_per_gpu / (study.resources.cpus or 1)
    count = int(min(MAX_TRIALS_PER_GPU, *limits))
    configs = {json.dumps(_get_size_settings(config)): config for config in plan.sample_configs}
    return count if count > 1 and all(map(_is_small, configs.values())) else 1


def _get_size_settings(config: Config) -> Settings:
    """Return the settings that determine a trial's memory. Options with float values, such as loss weights, do not."""
    options = {name: value for name, value in config.model.items() if not isinstance(value, float)}
    return {"arch": config.arch, "size": config.image.size, "batch_size": config.train.batch_size, "model": options}


def _is_small(config: Config) -> bool:
    parameter_count, flops = count_model_cost(config)
    batch_size = 1 if "train.batch_size" in get_unused_keys(config) else config.train.batch_size
    return parameter_count <= SMALL_PARAMETER_COUNT and flops * batch_size <= SMALL_BATCH_FLOPS


def choose_trial_resources(requested: Resources, nodes: list[Node], trials_per_gpu: int = 1) -> TrialResources:
    """Fill in the defaults of `requested`, so that trials use every GPU of `nodes`."""
    largest_node = max(nodes, key=lambda node: (node.gpus, node.cpus))
    default_gpus = requested.processes / trials_per_gpu if largest_node.gpus else 0
    gpus = default_gpus if requested.gpus is None else requested.gpus
    cpus = requested.cpus or _choose_cpu_count(nodes, gpus, requested.processes)
    concurrent_trials = sum(_count_trials(node, cpus, gpus) for node in nodes)
    if not concurrent_trials:
        raise UserError(
            f"resources: a trial requests {max(1, cpus)} CPUs and {gpus:g} GPUs, "
            f"but the largest node has {largest_node.cpus} and {largest_node.gpus:g}."
        )
    return TrialResources(cpus, gpus, concurrent_trials)


def _choose_cpu_count(nodes: list[Node], gpus: float, process_count: int) -> int:
    if gpus:
        trial_counts = [_count_trials(node, 0, gpus) for node in nodes]
        return min((node.cpus // count for node, count in zip(nodes, trial_counts) if count), default=0)
    node_cpus = max(node.cpus for node in nodes)
    return min(node_cpus, max(process_count, node_cpus // CPU_TRIALS_PER_NODE))


def _count_trials(node: Node, cpus: int, gpus: float) -> int:
    limits = [node.cpus // cpus] if cpus else []
    if gpus >= 1:
        limits.append(int(node.gpus // gpus))
    elif gpus:  # a trial's fraction must fit on one GPU
        limits.append(int(node.gpus) * int(1 / gpus + 1e-9))
    return min(limits, default=0)
