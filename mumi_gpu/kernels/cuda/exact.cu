// Find where rows that leave or arrive would make a fresh fit grow another tree.

#include "nodes.cuh"
#include "entries.cuh"
#include "block.cuh"
#include "split.cuh"
#include "record.cuh"
#include "filling.cuh"
#include "sweep.cuh"

// In place of a record: the walk has stopped at a node whose record must first be filled in tiles.
#define DEFERRED (-2)
#define COLUMN_THREADS 8

// Where a row's walk down a tree has ended.
struct Finding {
    Subtree node;
    u64 seed;
    i64 link, record;
};
static_assert(sizeof(Finding) == 7 * 8);

// COLUMN_THREADS threads a row in a tree, of which the first also takes the head. Rows may share a
// record: its sums are exact in any order, and its columns are not read again once any row has said
// that they must be filled in anew.
extern "C" __global__ void adjust_records(const __grid_constant__ FindStaleNodes args) {
    const Change& change = args.change;
    const i64 cell = thread_index() / COLUMN_THREADS;
    const i64 tree = cell / change.n_rows;
    const i64 row = cell % change.n_rows;
    if (thread_index() >= args.n_threads || !change.draws[cell]) return;
    const int lane = threadIdx.x % COLUMN_THREADS;
    const int sign = change.draws[cell] > 0 ? 1 : -1;
    const Sample sample{row, change.labels[row],
                        weight_of(sign * change.draws[cell], change.draw_weights[row]),
                        REGRESSION ? change.targets[row] : 0};
    const u32* keys = change.X_encoded + row * args.rows.n_features;
    u64 seed = args.seeds[tree];
    for (int slot = args.roots[tree], place = args.pool.links[tree]; place != NO_RECORD;) {
        const Record record(args.records, place, args.n_classes);
        double* head = record.head;
        // The sums would not be exact with a row that is out of range, or far too heavy.
        const Range range = record.range();
        const bool fits =
            !REGRESSION || (range.low <= sample.target && sample.target <= range.high &&
                            sample.weight < 0x1p52 * range.step);
        if (lane == 0) record.atomic(STATE).raise(fits ? ADJUSTED : STALE);
        if (!fits) break;
        // The row gives a threshold, or it may vary a feature that was passed over as constant.
        const u64 bits = rank_bits(seed, change.keys[row]);
        const double n_visited = record.atomic(N_VISITED).get();
        const bool spoils = priority_of(bits) >= head[stratum_of(bits)] ||
                            (sign > 0 && n_visited > record.n_columns);
        if (lane == 0) {
            if (spoils) record.atomic(N_VISITED).set(0);
            if (REGRESSION && sample.target == range.low) atomicAdd(head + N_LOW, (double)sign);
            if (REGRESSION && sample.target == range.high) atomicAdd(head + N_HIGH, (double)sign);
            sample.add_to(head + TOTALS, range, sign);
            atomicAdd(head + TOTALS + record.n_classes, (double)sign);
        }
        if (n_visited && !spoils)
            for (int column = lane; column < record.n_columns; column += COLUMN_THREADS)
                record.count(column, keys, sample, sign);
        if (!args.nodes[slot].is_split()) break;
        slot += args.nodes[slot].step(args.shift, keys);
        seed = child_seed(seed, slot & 1);
        place = args.pool.links[child_link(args.pool, place, slot & 1)];
    }
}

// One node that a block looks at. Its states are those of a record, with ADJUSTED for "not known".
struct Check {
    const FindStaleNodes& args;
    const Block& block;
    const Finding& finding;
    bool is_kept;
    Record record;

    __device__ Check(const FindStaleNodes& args, const Block& block, const Finding& finding,
                     int spare)
        : args(args),
          block(block),
          finding(finding),
          is_kept(record_number(args.pool, finding.link) != NO_RECORD),
          record(Record::of(args.records, record_number(args.pool, finding.link), args.spares,
                            spare, args.n_classes)) {}

    __device__ i64 depth_left() const { return args.max_depth - finding.node.depth; }
    __device__ bool was_split() const { return args.nodes[finding.node.slot].is_split(); }

    // Return the steps that fill the record from `n` entries, which start at `lo`.
    __device__ auto filling(i64 lo, int n) const {
        auto sample_at = [&args = args, lo](int place) {
            const StoredRows& rows = args.rows;
            const u32 entry = args.entries[lo + place];
            const i64 row = row_of(entry, args.row_bits);
            if (!remains(row, rows.labels, rows.n_rows)) return Sample{-1};
            const float weight = weight_of((entry >> args.row_bits) + 1, rows.draw_weights[row]);
            return Sample{row, rows.labels[row], weight, REGRESSION ? rows.targets[row] : 0};
        };
        return Filling{block,
                       record,
                       sample_at,
                       n,
                       finding.seed,
                       args.rows.X_encoded,
                       args.rows.n_features,
                       args.rows.keys,
                       args.bins_fit};
    }

    // Tell what can be told without the record's columns.
    __device__ int state_from_totals() const {
        const i64 most_sorted = args.rule.most_sorted;
        if (!is_kept)
            return finding.node.hi - finding.node.lo <= most_sorted || !was_split() ? STALE
                                                                                    : ADJUSTED;
        const double* head = record.head;
        if (record.size() <= most_sorted) return STALE;
        if (REGRESSION && !(head[N_LOW] && head[N_HIGH] &&
                            Range::step_of(head[TOTALS] + head[TOTALS + 1]) == head[STEP]))
            return STALE;
        if (record.may_split(depth_left(), args.rule)) return ADJUSTED;
        return was_split() ? STALE : UNCHANGED;
    }

    __device__ bool needs_filling() const {
        const double n_visited = is_kept ? record.head[N_VISITED] : 0;
        return !n_visited || (n_visited < args.rows.n_features && !record.any_varies());
    }

    // Compare the node with the one that its record, now whole, would give.
    __device__ int state_from_columns() const {
        // A node that has outgrown having no record gets one by being regrown.
        const bool is_outgrown = !is_kept && record.size() > 2 * args.pool.least_rows;
        if (record.size() <= args.rule.most_sorted || is_outgrown ||
            !record.may_split(depth_left(), args.rule))
            return STALE;
        const Split best = record.best_split(block, args.rule);
        const Node old = args.nodes[finding.node.slot];
        if (best.score == NO_SCORE) return old.is_split() ? STALE : UNCHANGED;
        return old.has_split(args.shift, best.feature, best.missing_right, best.key) ? UNCHANGED
                                                                                     : STALE;
    }

    // Blocks that look at one record at once reach the same state, and later ones are spared the
    // work.
    __device__ int keep(int state) const {
        if (is_kept && threadIdx.x == 0) record.atomic(STATE).set(state);
        return state;
    }

    // Return ADJUSTED if this block may not fill the record: it is too large, or others may read
    // it.
    __device__ int state() const {
        int state = is_kept && threadIdx.x == 0 ? record.atomic(STATE).get() : ADJUSTED;
        state = block.share(state, 0);
        if (state != ADJUSTED) return state;
        state = state_from_totals();
        if (state != ADJUSTED) return keep(state);
        if (needs_filling()) {
            const i64 n_entries = finding.node.hi - finding.node.lo;
            if (n_entries > args.block_limit || (is_kept && args.change.n_rows > 1))
                return ADJUSTED;
            filling(finding.node.lo, n_entries).fill_whole(depth_left(), args.rule);
        }
        return keep(state_from_columns());
    }
};

// One block a row in a tree, whose threads all follow the same path. The walks that were deferred
// go on in a later launch, from the states of their nodes.
extern "C" __global__ void __launch_bounds__(512, 1)
    find_stale_nodes(const __grid_constant__ FindStaleNodes args) {
    const Block block{(int)args.n_classes};
    const Change& change = args.change;
    const Deferred& deferred = args.deferred;
    Finding& finding = *(Finding*)block.own();
    const i64 n_walks = deferred.cells ? deferred.n_cells : change.n_trees * change.n_rows;
    for (i64 walk = blockIdx.x; walk < n_walks; walk += gridDim.x) {
        const i64 cell = deferred.cells ? deferred.cells[walk] : walk;
        const i64 tree = cell / change.n_rows;
        if (!change.draws[cell]) {
            if (threadIdx.x == 0) args.found[cell] = Finding{Subtree{-1}};
            continue;
        }
        int state = deferred.cells ? deferred.states[deferred.owners[walk]] : ADJUSTED;
        if (threadIdx.x == 0) {
            const Subtree root{args.roots[tree], 0, args.offsets[tree], args.offsets[tree + 1]};
            finding = deferred.cells ? args.found[cell] : Finding{root, args.seeds[tree], tree};
        }
        for (;; state = ADJUSTED) {
            __syncthreads();
            if (state == ADJUSTED) state = Check(args, block, finding, blockIdx.x).state();
            const bool goes_on = state == UNCHANGED && args.nodes[finding.node.slot].is_split();
            __syncthreads();
            if (!goes_on) break;
            if (threadIdx.x) continue;
            finding.node =
                finding.node.step(args.nodes, args.shift, args.left_sizes,
                                  change.X_encoded + cell % change.n_rows * args.rows.n_features);
            finding.seed = child_seed(finding.seed, finding.node.slot & 1);
            finding.link = child_link(args.pool, record_number(args.pool, finding.link),
                                      finding.node.slot & 1);
        }
        if (threadIdx.x) continue;
        finding.record = state == ADJUSTED ? DEFERRED
                         : state == STALE  ? NO_RECORD
                                           : record_number(args.pool, finding.link);
        args.found[cell] = finding;
    }
}

// One block a tile of a deferred node, for one step.
extern "C" __global__ void __launch_bounds__(512, 1)
    refill_tiles(const __grid_constant__ FindStaleNodes args) {
    const Block block{(int)args.n_classes};
    const i64 tile_size = RUN * blockDim.x;
    for (i64 tile = blockIdx.x; tile < args.first_tiles[args.n_refilled]; tile += gridDim.x) {
        const int item = owner_of(args.first_tiles, args.n_refilled, tile);
        const Finding& finding = args.found[args.refilled[item]];
        const i64 lo = finding.node.lo + (tile - args.first_tiles[item]) * tile_size;
        const Check check(args, block, finding, item);
        check.filling(lo, min(tile_size, finding.node.hi - lo))
            .fill_tile(args.step, lo == finding.node.lo, args.surveys, item, check.depth_left(),
                       args.rule);
    }
}

// One block a deferred node.
extern "C" __global__ void __launch_bounds__(512, 1)
    check_refilled(const __grid_constant__ FindStaleNodes args) {
    const Block block{(int)args.n_classes};
    for (i64 item = blockIdx.x; item < args.n_refilled; item += gridDim.x) {
        const Check check(args, block, args.found[args.refilled[item]], item);
        const int state = check.keep(check.state_from_columns());
        if (threadIdx.x == 0) args.refilled_states[item] = state;
    }
}

// The records under a stale node, which `sweep` blanks and lists on top of the pool's free ones.
struct OldRecords {
    const ReleaseRecords& args;
    int* list;
    i64 capacity;

    __device__ i64 reserve(int n) const {
        return args.pool.n_free + atomicAdd(args.pool.balance, n);
    }
    __device__ int child(int record, int side) const {
        return args.pool.links[child_link(args.pool, record, side)];
    }
    __device__ void take(i64 first, int n, bool) const {
        auto blank = [](auto* cells, i64 n_cells) {
            for (i64 cell = threadIdx.x; cell < n_cells; cell += blockDim.x) cells[cell] = 0;
        };
        for (i64 place = first; place < first + n; ++place) {
            const Record record(args.records, list[place], args.records.head_size - TOTALS - 1);
            blank(record.head, args.records.head_size);
            blank(record.features, record.n_columns);
            blank(record.edges, record.n_columns * EDGES);
            blank(record.bins, record.n_cells(record.n_columns));
        }
    }
};

// One block a link.
extern "C" __global__ void release_records(const __grid_constant__ ReleaseRecords args) {
    const OldRecords records{args, args.pool.free, args.pool.capacity};
    const Rounds& rounds = args.rounds;
    for (i64 item = blockIdx.x; item < rounds.n_tops; item += gridDim.x) {
        const int top =
            rounds.tops ? rounds.tops[item] : record_number(args.pool, args.links[item]);
        if (top != NO_RECORD) sweep(records, top, rounds);
    }
}

// One thread a leaf.
extern "C" __global__ void recount_leaves(const __grid_constant__ RecountLeaves args) {
    const i64 item = thread_index();
    if (item >= args.n_threads) return;
    if (item == 0) *args.is_done = 1;
    const Record record(args.records, args.places[item], args.n_classes);
    const int slot = args.slots[item];
    Count* counts = args.counts + slot * args.n_classes;
    for (int label = 0; label < args.n_classes; ++label) {
        args.old_counts[item * args.n_classes + label] = counts[label];
        counts[label] = record.range().leaf_count(record.totals(), label);
    }
    args.nodes[slot] = leaf_with(counts, counts, args.n_classes);
}
