// Edit a working copy of the leaves that a request reaches.
//
// `slots` is (n_trees, n_rows), so neighbouring threads, which take neighbouring rows, read it
// together.

#include "summary.cuh"

#define TREE_BITS 20
#define CLASS_BITS 12
#define PARTS 65536.0
#define NO_RANK 0x7FFFFFFFFFFFFFFFll

// `relabel_leaves` keeps these sums for each class.
enum { LOST, GAINED, LOST_TIMES_DRAWS, GAINED_TIMES_DRAWS, N_TALLIES };

// cpu/leaves.py describes how ranks and proposals are packed.
__device__ inline i64 pack_rank(double cost, u64 random_bits, i64 tree) {
    const i64 luck = random_bits >> (32 + TREE_BITS);
    return (i64)__float_as_uint((float)cost) << 32 | luck << TREE_BITS | tree;
}

__device__ inline i64 tree_of(i64 rank) { return rank & ((1 << TREE_BITS) - 1); }

struct Proposal {
    int old_label, new_label;
    bool is_whole;

    __device__ int pack(i64 rank) const {
        const int luck = rank >> (TREE_BITS + 1) & 0b111111;
        const int priority = luck << 1 | is_whole;
        return (priority << CLASS_BITS | old_label) << CLASS_BITS | new_label;
    }
    __device__ static Proposal unpack(int word) {
        const int mask = (1 << CLASS_BITS) - 1;
        return Proposal{word >> CLASS_BITS & mask, word & mask, (word >> 2 * CLASS_BITS & 1) != 0};
    }
};

// One thread a row in a tree. Each tree has `size` slots, used as a hash table; the thread that
// takes a slot copies the leaf.
extern "C" __global__ void copy_leaves(const __grid_constant__ CopyLeaves args) {
    i64 cell = thread_index();
    if (cell >= args.n_threads) return;
    int leaf = args.leaves[cell];
    int holder;
    i64 first = cell / args.n_rows * args.size;
    i64 probe = (scramble(0, leaf) >> 32) * args.size >> 32;
    while ((holder = atomicCAS(args.places + first + probe, -1, leaf)) >= 0 && holder != leaf)
        probe = probe + 1 < args.size ? probe + 1 : 0;
    i64 slot = args.slots[cell] = first + probe;
    i64 row = cell % args.n_rows;
    atomicAdd((u64*)args.requested + slot * args.n_classes + args.labels[row],
              (u64)(args.amounts[row] * PARTS + 0.5));
    if (holder >= 0) return;
    float most = 0;
    args.beside[slot] = -1;
    for (int label = 0; label < args.n_classes; ++label) {
        float count = args.copies[slot * args.n_classes + label] =
            args.counts[leaf * args.n_classes + label];
        float next = args.counts[(leaf ^ 1) * args.n_classes + label];
        if (args.n_classes > 2 && next > most && !count) {
            most = next;
            args.beside[slot] = label;
        }
    }
}

// One thread a row in a tree. Rows that share a leaf write the same values.
extern "C" __global__ void decrement_counts(const __grid_constant__ DecrementCounts args) {
    i64 cell = thread_index();
    if (cell >= args.n_threads) return;
    i64 first = args.slots[cell] * args.n_classes;
    double dither = uniform(args.seed, cell / args.n_rows);
    double spare = -args.least_draws;
    for (int label = 0; label < args.n_classes; ++label)
        spare += ceil(args.copies[first + label] / args.draw_weights[label] - 0.01);
    for (int label = 0; label < args.n_classes; ++label) {
        double count = args.copies[first + label];
        double draws = ceil(count / args.draw_weights[label] - 0.01);
        double wanted = floor(args.requested[first + label] / PARTS + dither);
        double taken = fmax(0.0, fmin(fmin(wanted, draws), spare));
        spare -= taken;
        if (taken > 0 && taken == draws) args.cleared[args.slots[cell]] = true;
        args.decremented[first + label] =
            (float)(count * (fmax(draws, 1.0) - taken) / fmax(draws, 1.0));
    }
}

// What relabelling a leaf would do for a row.
struct Relabel {
    bool whole;
    double vote, gain;

    __device__ Relabel(Summary leaf, bool soft, double reach, double margin) {
        vote = soft ? leaf.own / leaf.total : leaf.wins;
        whole = (soft ? leaf.own : leaf.own - leaf.rival) <= reach + margin;
        gain = whole ? vote : soft && leaf.rival > 0 ? reach / leaf.total : 0;
    }
};

// One thread a row. `order` (n_trees, n_rows) is scratch for the ranks of its leaves.
extern "C" __global__ void propose_relabels(const __grid_constant__ ProposeRelabels args) {
    i64 row = thread_index();
    if (row >= args.n_threads) return;
    int label = args.labels[row];
    double excess = -args.targets[row] * args.n_trees;
    for (i64 tree = 0; tree < args.n_trees; ++tree) {
        i64 slot = args.slots[tree * args.n_threads + row];
        Summary leaf(args.decremented, slot, label, args.n_classes);
        Relabel relabel(leaf, args.soft, args.reaches[label], args.margins[row]);
        excess += relabel.vote;
        i64 n_opposed = -args.requested[slot * args.n_classes + label];
        for (int other = 0; other < args.n_classes; ++other)
            n_opposed += args.requested[slot * args.n_classes + other];
        const double cost = leaf.total + leaf.rival + args.penalties[label] * (n_opposed / PARTS);
        const i64 rank = pack_rank(cost, scramble(args.seed, row * args.n_trees + tree), tree);
        args.order[tree * args.n_threads + row] = relabel.gain > 0 ? rank : NO_RANK;
    }
    while (excess > 0) {
        i64 rank = NO_RANK;
        for (i64 tree = 0; tree < args.n_trees; ++tree)
            rank = min(rank, args.order[tree * args.n_threads + row]);
        if (rank == NO_RANK) return;
        i64 chosen = tree_of(rank);
        i64 slot = args.slots[chosen * args.n_threads + row];
        Relabel relabel(Summary(args.decremented, slot, label, args.n_classes), args.soft,
                        args.reaches[label], args.margins[row]);
        if (2 * excess <= relabel.gain) return;
        args.order[chosen * args.n_threads + row] = NO_RANK;
        excess -= relabel.gain;
        int new_label = args.n_classes == 2 ? 1 - label : -1;
        for (i64 step = 0; step < args.n_trees && new_label < 0; ++step) {
            i64 other = args.slots[(chosen + step) % args.n_trees * args.n_threads + row];
            new_label = Summary(args.decremented, other, label, args.n_classes).rival_label;
            if (new_label < 0 && args.beside[other] != label) new_label = args.beside[other];
        }
        if (new_label < 0) return;
        atomicMax(args.proposals + slot, Proposal{label, new_label, relabel.whole}.pack(rank));
    }
}

// One thread a slot.
extern "C" __global__ void relabel_leaves(const __grid_constant__ RelabelLeaves args) {
    i64 slot = thread_index();
    if (slot >= args.n_threads || args.proposals[slot] < 0) return;
    const Proposal proposal = Proposal::unpack(args.proposals[slot]);
    const int from = proposal.old_label;
    const int to = proposal.new_label;
    Summary leaf(args.counts, slot, from, args.n_classes);
    float* own = args.counts + slot * args.n_classes;
    double rival = own[to];
    double step = rint(args.reaches[from] / args.draw_weights[from]);
    double kept = proposal.is_whole ? 0 : fmax(leaf.own - step * args.draw_weights[from], 0.0);
    double given = fmax(rint((leaf.own - kept) / args.draw_weights[to]), 1.0);
    double parts = args.soft ? (leaf.own - kept) / leaf.total * PARTS : PARTS;
    if (args.soft) {
        own[to] = (float)(rival + given * args.draw_weights[to]);
    } else {
        kept = rint(rival / args.draw_weights[from]) * args.draw_weights[from];
        own[to] = (float)(fmax(given, floor(kept / args.draw_weights[to] + 1.001)) *
                          args.draw_weights[to]);
    }
    own[from] = (float)kept;
    u64* sums = (u64*)args.tallies;
    atomicAdd(sums + N_TALLIES * from + LOST, (u64)parts);
    atomicAdd(sums + N_TALLIES * to + GAINED, (u64)parts);
    atomicAdd(sums + N_TALLIES * from + LOST_TIMES_DRAWS,
              (u64)(parts * fmax(leaf.own / args.draw_weights[from] - 1, 0.0)));
    atomicAdd(sums + N_TALLIES * to + GAINED_TIMES_DRAWS,
              (u64)(parts * (rival / args.draw_weights[to])));
}
