// Send rows down trees.
//
// TILED: a block first copies its rows to shared memory, feature after feature. A thread then reads
//     only its own bank, whichever features its neighbours ask for. Wide rows stay in global
//     memory.
// REGISTER_CLASSES: how many vote sums a thread keeps in registers; with 0 they stay in `shares`.

#include "nodes.cuh"

#ifndef TILED
#define TILED 0
#endif

// A walk is a chain of dependent loads, so each thread follows several trees at once.
#define WALKS 4

struct Row {
    const Key* first;
    __device__ Key operator[](int feature) const {
        return first[TILED ? feature * blockDim.x : feature];
    }
};

// Every thread of the block calls this. The block's rows are listed from rows[0], or, without that
// list, numbered from `first`.
__device__ inline Row load_rows(const Key* X_encoded, i64 n_features, const int* rows, i64 first,
                                int n) {
    int own = threadIdx.x < n ? threadIdx.x : 0;
    if (!TILED) return Row{X_encoded + (rows ? rows[own] : first + own) * n_features};
    Key* tile = (Key*)shared;
    // Eight neighbouring threads fetch one 32-byte sector of a row.
    for (int place = threadIdx.x / 8; place < n; place += blockDim.x / 8) {
        const Key* source = X_encoded + (rows ? rows[place] : first + place) * n_features;
        for (int feature = threadIdx.x % 8; feature < n_features; feature += 8)
            tile[feature * blockDim.x + place] = source[feature];
    }
    __syncthreads();
    return Row{tile + own};
}

// Walk trees [tree, tree + WALKS), as far as they come before `stop`, to their leaves.
__device__ inline void descend(const Node* __restrict__ nodes, int shift, const int* roots,
                               int tree, int stop, Row row, int (&leaves)[WALKS],
                               Node (&ends)[WALKS]) {
#pragma unroll
    for (int walk = 0; walk < WALKS; ++walk) {
        leaves[walk] = tree + walk < stop ? roots[tree + walk] : 0;
        ends[walk] = tree + walk < stop ? nodes[leaves[walk]] : Node{0, 0};
    }
    for (bool moving = true; moving;) {
        moving = false;
#pragma unroll
        for (int walk = 0; walk < WALKS; ++walk) {
            if (!ends[walk].is_split()) continue;
            leaves[walk] += ends[walk].step(shift, row);
            ends[walk] = nodes[leaves[walk]];
            moving = true;
        }
    }
}

// One thread a cell of leaves (n_trees, n_rows): requests are small, and this gives them most
// threads.
extern "C" __global__ void find_leaves(const __grid_constant__ FindLeaves args) {
    i64 cell = thread_index();
    if (cell >= args.n_threads) return;
    const Key* row = args.X_encoded + cell % args.n_rows * args.n_features;
    int index = args.roots[cell / args.n_rows];
    for (Node node = args.nodes[index]; node.is_split(); node = args.nodes[index])
        index += node.step(args.shift, row);
    args.leaves[cell] = index;
}

// Registers can be indexed only by constants, so loops over them are unrolled to their full length.
#if REGISTER_CLASSES
#define EACH_CLASS(label)                                           \
    _Pragma("unroll") for (int label = 0; label < REGISTER_CLASSES; \
                           ++label) if (label < args.n_classes)
#else
#define EACH_CLASS(label) for (int label = 0; label < args.n_classes; ++label)
#endif

// One thread a row, for trees [first_tree, last_tree): few enough to stay in L2 while all rows
// pass. The rows still undecided go to next_rows for the next launch, which so keeps its warps
// full. Their number stays on the device, in n_open[1], and the host never waits for it.
extern "C" __global__ void __launch_bounds__(256, 3)
    tally_votes(const __grid_constant__ TallyVotes args) {
    i64 first = (i64)blockIdx.x * blockDim.x;
    i64 n = args.open_rows ? args.n_open[0] : args.n_threads;
    if (first >= n) return;
    Row row = load_rows(args.X_encoded, args.n_features,
                        args.open_rows ? args.open_rows + first : nullptr, first,
                        min(n - first, (i64)blockDim.x));
    if (thread_index() >= n) return;
    i64 index = args.open_rows ? args.open_rows[thread_index()] : thread_index();
    double* stored = args.shares + index * args.n_classes;
#if REGISTER_CLASSES
    double sums[REGISTER_CLASSES];
    EACH_CLASS (label) sums[label] = stored[label];
#else
    double* sums = stored;
#endif
    const double total = args.cast_before[args.n_trees];

    bool decided = false;
    for (int tree = args.first_tree; tree < args.last_tree && !decided; tree += WALKS) {
        int leaves[WALKS];
        Node ends[WALKS];
        descend(args.nodes, args.shift, args.roots, tree, args.last_tree, row, leaves, ends);
#pragma unroll
        for (int walk = 0; walk < WALKS; ++walk) {
            if (tree + walk >= args.last_tree) continue;
            double weight = args.weights[tree + walk];
            int vote = ends[walk].vote();
            if (REGRESSION) {
                sums[0] += weight * args.counts[2ll * leaves[walk] + 1];
            } else if (args.soft && ends[walk].is_mixed()) {
                const Count* leaf = args.counts + leaves[walk] * args.n_classes;
                double size = 0;
                EACH_CLASS (label) size += leaf[label];
                EACH_CLASS (label) sums[label] += weight * (leaf[label] / size);
            } else {
#if REGISTER_CLASSES
                EACH_CLASS (label) sums[label] += label == vote ? weight : 0;
#else
                sums[vote] += weight;
#endif
            }
        }
        double cast = args.cast_before[min(tree + WALKS, (int)args.last_tree)];
        if (args.early_exit && 2 * cast > total) {
            double best = 0;
            double second = 0;
            EACH_CLASS (label) {
                second = fmax(second, fmin(best, sums[label]));
                best = fmax(best, sums[label]);
            }
            decided = best - second > total - cast + 1e-9 * total;
        }
    }

    if (decided || args.last_tree == args.n_trees) {
        double best = -1;
        int winner = 0;
        EACH_CLASS (label) {
            double share = stored[label] = sums[label] / total;
            if (share > best) {
                best = share;
                winner = label;
            }
        }
        args.winners[index] = winner;
    } else {
        EACH_CLASS (label) stored[label] = sums[label];
        if (args.next_rows) args.next_rows[atomicAdd(args.n_open + 1, 1)] = index;
    }
}
