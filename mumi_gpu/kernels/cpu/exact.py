"""Find where rows that leave or arrive would make a fresh fit grow another tree."""

from typing import NamedTuple

from mumi_gpu.kernels.core.arrays import DeviceArray, HostArray
from mumi_gpu.kernels.core.intrinsics import prefetch
from mumi_gpu.kernels.core.jit import compiled, helper, inlined, integer, unsigned
from mumi_gpu.kernels.core.nodes import has_split, is_split, next_slot, write_leaf
from mumi_gpu.kernels.core.task import MEAN, WEIGHT
from mumi_gpu.kernels.cpu.binned_split import (
    BinnedScratch,
    any_varies,
    best_binned_split,
    bin_of,
    fill_record,
    new_binned_scratch,
    rank_row,
    record_at,
)
from mumi_gpu.kernels.cpu.leaf_index import (
    Subtree,
    draws_of,
    remains,
    row_of,
    step_down,
    weight_of,
    write_about,
)
from mumi_gpu.kernels.cpu.records import (
    ADJUSTED,
    N_ROWS,
    N_VISITED,
    NO_RECORD,
    RANGE_AT,
    STALE,
    STATE,
    TOTALS,
    UNCHANGED,
    Pool,
    Records,
    child_link,
    count_classes,
)
from mumi_gpu.kernels.cpu.samples import TreeSamples, laid_out, new_samples
from mumi_gpu.kernels.cpu.scoring import NO_FEATURE, SplitRule, child_seed, may_split
from mumi_gpu.kernels.cpu.targets import (
    HIGH,
    LOW,
    N_HIGH,
    N_LOW,
    STEP,
    first_part,
    mean_of,
    measure_targets,
    step_of,
)


class StoredRows(NamedTuple):
    """Every row of the store."""

    X_encoded: DeviceArray
    labels: DeviceArray
    draw_weights: DeviceArray
    keys: DeviceArray
    targets: DeviceArray  # empty unless for regression


class Change(NamedTuple):
    """The rows that leave or arrive, with the fields of `StoredRows`."""

    X_encoded: DeviceArray
    labels: DeviceArray
    draw_weights: DeviceArray
    keys: DeviceArray
    targets: DeviceArray
    draws: DeviceArray  # (n_trees, n_rows), negative if the rows leave


class _Job(NamedTuple):
    words: HostArray
    left_sizes: HostArray
    regression: bool
    shift: int
    entries: HostArray
    row_bits: int
    rows: StoredRows
    max_depth: int
    rule: SplitRule
    records: Records
    pool: Pool


@inlined
def _adjust_range(head: HostArray, target: float, weight: float, sign: int) -> float:
    """Return the row's part in the first class, or mark the node stale if its range changes."""
    range_ = head[RANGE_AT:]
    total = head[TOTALS] + head[TOTALS + 1] + sign * weight
    low = range_[LOW]
    high = range_[HIGH]
    step = range_[STEP]
    range_[N_LOW] += sign * (target == low)
    range_[N_HIGH] += sign * (target == high)
    if not (low <= target <= high and range_[N_LOW] and range_[N_HIGH] and step_of(total) == step):
        head[STATE] = STALE
    return sign * first_part(target, weight, low, high, step)


@inlined
def _adjust(
    record: Records, regression: bool, change: Change, row: int, draws: int, seed: int, paths: int
) -> None:
    """Count a row into a record, or out of it if its `draws` are negative."""
    head = record.head
    sign = 1 if draws > 0 else -1
    weight = weight_of(draws, change.draw_weights[row])
    n_classes = count_classes(record)
    head[STATE] = max(head[STATE], ADJUSTED)
    # For regression, a row's weight is shared between the first class and the second.
    first = 0.0
    label = integer(change.labels[row])
    if regression:
        first = _adjust_range(head, change.targets[row], abs(weight), sign)
        label = 1
    head[TOTALS] += first
    head[TOTALS + label] += weight - first
    head[N_ROWS] += sign
    stratum, priority = rank_row(seed, change.keys[row])
    # The row gives a threshold, or it may vary a feature that was passed over as constant.
    if priority >= head[stratum] or (sign > 0 and head[N_VISITED] > len(record.features)):
        head[N_VISITED] = 0
    for column in range(len(record.features) if head[N_VISITED] else 0):
        cell = bin_of(record, column, change.X_encoded[row, record.features[column]], paths)
        record.bins[cell] += first
        record.bins[cell + unsigned(label)] += weight - first
        record.bins[cell + unsigned(n_classes)] += sign


@helper
def _read_node(
    rows: StoredRows, entries: HostArray, row_bits: int, samples: TreeSamples, head: HostArray
) -> int:
    """Put a node's remaining rows in `samples` and their totals in `head`, and count them."""
    n = 0
    totals = head[TOTALS:]
    for cell in range(len(totals)):
        totals[cell] = 0
    for place in range(len(entries)):
        ahead = row_of(entries[unsigned(min(place + 16, len(entries) - 1))], row_bits)
        prefetch(rows.labels, ahead)
        prefetch(rows.draw_weights, ahead)
        prefetch(rows.keys, ahead)
        row = row_of(entries[place], row_bits)
        if remains(row, rows.labels):
            draws = draws_of(entries[place], row_bits)
            weight = samples.weights[unsigned(n)] = weight_of(
                draws, rows.draw_weights[unsigned(row)]
            )
            label = samples.labels[unsigned(n)] = rows.labels[unsigned(row)]
            samples.starts[unsigned(n)] = row * rows.X_encoded.shape[1]
            samples.row_keys[unsigned(n)] = rows.keys[unsigned(row)]
            totals[unsigned(label)] += weight
            if samples.regression:
                samples.targets[unsigned(n)] = rows.targets[unsigned(row)]
            n += 1
    if samples.regression and n:
        measure_targets(
            samples.targets[:n], samples.weights[:n], samples.firsts[:n], head[RANGE_AT:], totals
        )
    head[N_ROWS] = n
    return n


@inlined
def _can_split(record: Records, depth_left: int, rule: SplitRule) -> bool:
    n_present = 0
    for label in range(TOTALS, len(record.head) - 1):
        n_present += record.head[label] > 0
    return may_split(n_present > 1, integer(record.head[N_ROWS]), depth_left, rule)


@inlined
def _needs_filling(record: Records, n_features: int) -> bool:
    """Say whether it has no counts yet, or only of constant features while others are left."""
    n_visited = record.head[N_VISITED]
    return not n_visited or (
        n_visited < n_features and not any_varies(record, len(record.features))
    )


@helper
def _is_stale(
    job: _Job, node: Subtree, seed: int, number: int, samples: TreeSamples, scratch: BinnedScratch
) -> bool:
    """Say whether a fresh fit would not make this node, whose record has this `number`.

    If the record lacks the counts that tell, it is first filled from the node's rows. A node small
    enough to be sorted has no counts, and so is always stale.
    """
    slot, depth, lo, hi = node
    rule = job.rule
    record = record_at(job.records, number, scratch)
    head = record.head
    n_features = job.rows.X_encoded.shape[1]
    was_split = is_split(job.words, slot)
    depth_left = job.max_depth - depth
    if number == NO_RECORD:
        if hi - lo <= rule.most_sorted or not was_split:
            return True
        head[N_VISITED] = 0  # the scratch stands in for a record, and has no counts yet
    elif head[N_ROWS] <= rule.most_sorted:
        return True
    elif not _can_split(record, depth_left, rule):
        return was_split  # a fresh fit would make it a leaf
    if _needs_filling(record, n_features):
        n = _read_node(job.rows, job.entries[lo:hi], job.row_bits, samples, head)
        # A node that has outgrown having no record gets one by being regrown.
        outgrown = number == NO_RECORD and n > 2 * job.pool.least_rows
        if n <= rule.most_sorted or outgrown or not _can_split(record, depth_left, rule):
            return True
        own = laid_out(samples, samples.cells, 1, lo)
        fill_record(own, 0, n, n_features, seed, record, scratch)
    best = best_binned_split(record, rule, scratch)
    if best.feature == NO_FEATURE:
        return was_split
    return not has_split(job.words, job.shift, slot, best.feature, best.missing_right, best.key)


@inlined
def _write_finding(cells: HostArray, node: Subtree, seed: int, link: int, record: int) -> None:
    """Store the fields of `kernels.exact.Findings`."""
    write_about(cells, node, (integer(seed), integer(link), integer(record)))


@helper
def _check_tree(
    job: _Job,
    tree: int,
    root: Subtree,
    root_seed: int,
    change: Change,
    samples: TreeSamples,
    scratch: BinnedScratch,
    found: HostArray,
) -> None:
    """Adjust the records on every row's path, and then find where each row's walk must end."""
    words = job.words
    shift = job.shift
    pool = job.pool
    draws = change.draws[tree]
    for row in range(len(draws)):
        slot = root.slot
        seed = root_seed
        number = integer(pool.links[tree])
        while draws[row] and number != NO_RECORD:
            record = record_at(job.records, number, scratch)
            _adjust(record, job.regression, change, row, draws[row], seed, scratch.paths)
            slot = next_slot(words, shift, slot, change.X_encoded[row])
            seed = child_seed(seed, slot & 1)
            number = pool.links[child_link(pool, number, slot & 1)]
    for row in range(len(draws)):
        node = root
        seed = root_seed
        link = tree
        # This stands if the tree did not draw the row.
        _write_finding(found[row], Subtree(-1, 0, 0, 0), 0, NO_RECORD, NO_RECORD)
        while draws[row]:
            number = NO_RECORD if link == NO_RECORD else integer(pool.links[link])
            head = record_at(job.records, number, scratch).head
            if number == NO_RECORD or head[STATE] == ADJUSTED:
                is_stale = _is_stale(job, node, seed, number, samples, scratch)
                head[STATE] = STALE if is_stale else UNCHANGED
            if head[STATE] == STALE or not is_split(words, node.slot):
                kept = NO_RECORD if head[STATE] == STALE else number
                _write_finding(found[row], node, integer(seed), link, kept)
                break
            node = step_down(words, shift, job.left_sizes, change.X_encoded[row], node)
            seed = child_seed(seed, node.slot & 1)
            link = child_link(pool, number, node.slot & 1)


@compiled
def find_stale_nodes(
    start: int,
    stop: int,
    nodes: HostArray,
    counts: HostArray,
    left_sizes: HostArray,
    regression: bool,
    shift: int,
    roots: HostArray,
    offsets: HostArray,
    entries: HostArray,
    row_bits: int,
    rows: StoredRows,
    change: Change,
    seeds: HostArray,
    max_depth: int,
    rule: SplitRule,
    records: Records,
    pool: Pool,
    found: HostArray,
    paths: int,
) -> None:
    job = _Job(
        nodes.reshape(-1),
        left_sizes,
        regression,
        shift,
        entries,
        row_bits,
        rows,
        max_depth,
        rule,
        records,
        pool,
    )
    scratch = new_binned_scratch(records, paths)
    room = 0
    for tree in range(start, stop):
        room = max(room, offsets[tree + 1] - offsets[tree])
    samples = new_samples(
        rows.X_encoded.reshape(-1), room, rows.X_encoded.shape[1], rule, regression
    )
    for tree in range(start, stop):
        root = Subtree(integer(roots[tree]), integer(0), offsets[tree], offsets[tree + 1])
        _check_tree(job, tree, root, seeds[tree], change, samples, scratch, found[tree])


@inlined
def _push_free(pool: Pool, link: int) -> None:
    if link != NO_RECORD and pool.links[link] != NO_RECORD:
        pool.free[pool.n_free + pool.balance[0]] = pool.links[link]
        pool.balance[0] += 1


@compiled
def release_records(
    start: int, stop: int, links: HostArray, largest: int, records: Records, pool: Pool
) -> None:
    place = pool.n_free + pool.balance[0]
    for item in range(start, stop):
        _push_free(pool, links[item])
    # The top of the stack is also the queue of records whose children are yet to be freed.
    while place < pool.n_free + pool.balance[0]:
        record = pool.free[place]
        for side in range(2):
            _push_free(pool, child_link(pool, record, side))
        records.head[record].fill(0)
        records.features[record].fill(0)
        records.edges[record].fill(0)
        records.bins[record].fill(0)
        place += 1


@compiled
def recount_leaves(
    start: int,
    stop: int,
    nodes: HostArray,
    counts: HostArray,
    regression: bool,
    slots: HostArray,
    places: HostArray,
    records: Records,
    old_counts: HostArray,
    is_done: HostArray,
) -> None:
    for item in range(start, stop):
        slot = integer(slots[item])
        head = records.head[places[item]]
        totals = head[TOTALS:]
        range_ = head[RANGE_AT:]
        for label in range(counts.shape[1]):
            old_counts[item, label] = counts[slot, label]
            counts[slot, label] = totals[label]
        if regression:
            counts[slot, WEIGHT] = totals[0] + totals[1]
            counts[slot, MEAN] = mean_of(range_[LOW], range_[HIGH], totals[0], totals[1])
        write_leaf(nodes.reshape(-1), counts, slot, counts, slot)
    is_done[0] = 1
