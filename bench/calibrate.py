"""Fit the network behind the boundary condition, and write it into the package.

Each generated problem gives a forest, probe rows, and the votes that a second forest gives those
rows in trees that did not draw them. Later rounds first stream requests through the forests with
the previous round's network, so that the next one learns to discount past edits. No real dataset is
used, which leaves all of them free for `bench.forgetting` to judge the result.
"""

import argparse
import copy
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from joblib import Memory, Parallel, delayed
from safetensors.numpy import save_file
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from bench.cases import GROUP_ROWS, Case, make_case
from mumi_gpu._forest.journal import Journal
from mumi_gpu._methods.base import Request
from mumi_gpu._methods.local import out_of_bag
from mumi_gpu._methods.local.method import Local
from mumi_gpu._model import Model
from mumi_gpu.kernels.cpu.common import Array
from mumi_gpu.kernels.cpu.features import HIDDEN, N_LEAF_FEATURES

BIAS_WEIGHT = 30.0
N_REQUESTS = 8


class Group(NamedTuple):
    """Probe rows of one class in one state of a forest."""

    leaf_features: Array
    class_inputs: Array
    drops: Array


def _features(case: Case, model: Model, chosen: Array) -> tuple[Array, Array]:
    leaves, labels = model.forest.find_leaves(case.rows.compared[chosen]), case.labels[chosen]
    return out_of_bag.leaf_features_of(model, leaves, labels, None), labels


def _observe(
    case: Case, model: Model, soft: bool, rises: Array, rng: np.random.Generator
) -> list[Group]:
    leaf_features, labels = _features(case, model, case.probes)
    drops, groups = leaf_features[:, int(soft)] - case.unseen_votes[:, int(soft)], []
    blank = out_of_bag.blank_class_means(model.forest.n_classes)
    for label in rng.permutation(np.unique(labels))[:3]:
        members = rng.permutation(np.flatnonzero(labels == label))
        # A model that never saw its training rows has means of only those it has forgotten.
        for known in (members, members[: int(GROUP_ROWS ** rng.random())]):
            class_means = out_of_bag.update_class_means(
                model,
                model.states[Local.name]._replace(class_means=blank),
                leaf_features[known],
                labels[known],
            )[0]
            chosen = rng.choice(known, min(len(known), GROUP_ROWS), replace=False)
            inputs = out_of_bag.class_inputs(model, class_means, soft)[label]
            groups.append(Group(leaf_features[chosen], inputs, drops[chosen] + rises[label]))
    return groups


def _stream(
    case: Case, soft: bool, network: out_of_bag.Network, rng: np.random.Generator
) -> Iterator[Group]:
    """Observe a forest along a stream of requests.

    Later requests relabel some leaves, so the votes of the first rows rise again. Each request
    learns to drop further by that rise so far, which keeps the mean over all forgotten rows right.
    """
    model, n_rows, method = copy.deepcopy(case.model), len(case.labels), Local(lambda: network)
    forest, settings = model.forest, SimpleNamespace(voting="soft" if soft else "hard")
    probed = forest.find_leaves(case.rows.compared[case.probes]), case.labels[case.probes], None
    start = out_of_bag.estimate(model, model.states[Local.name], *probed, False, method.network)
    model = model.with_state(Local.name, out_of_bag.State(0, start.class_means))
    others = rng.permutation(np.setdiff1d(np.arange(n_rows), case.probes))
    share = out_of_bag.MOST_FORGOTTEN * rng.random() ** 1.5
    requests = np.array_split(others[: max(N_REQUESTS, int(share * n_rows))], N_REQUESTS)
    for step, chosen in enumerate(requests):
        own = case.labels[chosen]
        class_rows = np.bincount(own, minlength=forest.n_classes)
        request = Request(case.rows.take(chosen), own, own, chosen, chosen, None, class_rows)
        model, _ = method.plan(model, request, settings, Journal())(Journal())
        model = model._replace(masked=model.masked + class_rows)
        if step == 0:
            first, labels = _features(case, model, chosen)
        elif step in (2, N_REQUESTS - 1):
            changes = (_features(case, model, requests[0])[0] - first)[:, int(soft)]
            # The first request's own share of the stream is made up for; few rows are not trusted.
            sums = np.bincount(labels, changes * (step + 1) / step, forest.n_classes)
            rises = sums / (np.bincount(labels, minlength=forest.n_classes) + 1)
            yield from _observe(case, model, soft, rises, rng)


def examples(case: Case, network: out_of_bag.Network | None) -> list[Group]:
    """Observe a fresh forest and, given a network, the same forest along a stream of requests."""
    rng, groups = np.random.default_rng(case.model.seed), []
    for soft in (False, True):
        groups += _observe(case, case.model, soft, np.zeros(case.model.forest.n_classes), rng)
        groups += [] if network is None else _stream(case, soft, network, rng)
    return groups


def fit_network(groups: list[Group], n_steps: int) -> out_of_bag.Network:
    """Minimise the rows' squared error plus, weighted up, that of each group's mean, with Adam."""
    sizes = np.array([len(group.drops) for group in groups])
    starts = np.cumsum(sizes) - sizes
    leaf_features, drops = (np.concatenate([group[field] for group in groups]) for field in (0, 2))
    classes = np.array([group.class_inputs for group in groups])
    centre = np.append(leaf_features.mean(axis=0), classes.mean(axis=0)[:-1])
    scale = np.append(leaf_features.std(axis=0), classes.std(axis=0)[:-1])
    scale[scale < 1e-9] = np.inf  # the first round has no forgotten rows
    rng = np.random.default_rng(0)
    shapes = [(len(centre) + 1, HIDDEN[0]), (HIDDEN[0] + 1, HIDDEN[1]), (HIDDEN[1] + 1, 1)]
    layers = [(rng.normal(size=shape) / np.sqrt(shape[0])).astype(np.float32) for shape in shapes]
    moments = [np.zeros((2, *shape), np.float32) for shape in shapes]
    for step in tqdm(range(n_steps), "fitting", leave=False):
        batch = rng.integers(len(groups), size=48)
        owner = np.repeat(np.arange(len(batch)), sizes[batch])
        rows = (
            np.arange(len(owner)) + (starts[batch] - np.cumsum(sizes[batch]) + sizes[batch])[owner]
        )
        values = (
            (np.hstack([leaf_features[rows], classes[batch[owner], :-1]]) - centre) / scale
        ).astype(np.float32)
        inputs: list[Array] = []
        for layer in layers:
            inputs.append(np.maximum(values, 0) if inputs else values)
            values = inputs[-1] @ layer[:-1] + layer[-1]
        errors = values[:, 0] - 10 * drops[rows]
        # Errors count relative to the noise of a vote, which is least for easy rows.
        emphasis = 1 / (0.5 + 4 * leaf_features[rows, 1] * (1 - leaf_features[rows, 1]))
        errors = emphasis * errors + BIAS_WEIGHT * (np.bincount(owner, errors) / GROUP_ROWS)[owner]
        gradient = (errors / len(rows)).astype(np.float32)[:, None]
        pace = 3e-3 * min(step / 200, 1 - step / n_steps)
        for layer, given, moment in zip(layers[::-1], inputs[::-1], moments[::-1], strict=True):
            change = np.vstack([given.T @ gradient, gradient.sum(axis=0)])
            gradient = (gradient @ layer[:-1].T) * (given > 0)
            moment[0] += 0.1 * (change - moment[0])
            moment[1] += 0.01 * (change**2 - moment[1])
            layer -= pace * (moment[0] / (np.sqrt(moment[1]) + 1e-8) + 0.05 * layer)
    first = layers[0][:-1] / scale[:, None]
    for_class = np.vstack([first[N_LEAF_FEATURES:], layers[0][-1] - centre @ first])
    return out_of_bag.Network(
        first[:N_LEAF_FEATURES],
        for_class,
        layers[1].astype(float),
        layers[2][:, 0].astype(float) / 10,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=1200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=120_000)
    parser.add_argument(
        "--cache", type=Path, default=Path("results/calibration"), help="needs 15 GB"
    )
    parser.add_argument(
        "--out", type=Path, default=Path(out_of_bag.__file__).with_suffix(".safetensors")
    )
    parser.add_argument("--refine", action="store_true", help="start from the shipped network")
    args = parser.parse_args()
    cached_case = Memory(args.cache, verbose=0).cache(make_case)
    network = out_of_bag.shipped_network() if args.refine else None
    for _ in range(args.rounds):
        observe = delayed(lambda seed, network: examples(cached_case(seed), network))
        found = Parallel(-1)(
            observe(seed, network) for seed in tqdm(range(args.problems), "problems")
        )
        with threadpool_limits(1):
            network = fit_network([group for groups in found for group in groups], args.steps)
        save_file(
            {name: layer.astype(np.float32) for name, layer in network._asdict().items()}, args.out
        )


if __name__ == "__main__":
    main()
