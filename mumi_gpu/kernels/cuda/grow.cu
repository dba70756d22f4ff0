// Grow a batch of trees.
//
// A node's samples are a range of `order`. For each *column*, which is a feature with its missing
// values sorted last or first, they are sorted and every threshold is scored. With BINNED, which is
// for exact forests, a node above `most_sorted` takes its split from a record instead.
//
// Nodes above `block_limit` come first, and tiled.cuh cuts them up. The rest pass through a few
// *tiers*, each of which is one launch for nodes up to some size. There a block takes a node and
// splits it, depth first, until the pieces are small enough for the next tier. So the number of
// launches does not depend on the depth, and no block waits for another.

#ifndef BINNED
#define BINNED 0
#endif

#include "block.cuh"
#include "split.cuh"
#include "record.cuh"
#include "filling.cuh"
#include "grower.cuh"
#include "tiled.cuh"

// Make the node in hand a leaf or a split, with all the block's threads. A split's children go on
// the stack, or into the next tier's queue.
__device__ inline void grow_node(const Grower& grower, Stack& stack) {
    const GrowTrees& args = grower.args;
    const PendingNode& pending = stack.current;
    const double* totals = grower.block.totals();
    Range range;
    Split best;
    if (BINNED && pending.size() > args.rule.most_sorted) {
        if (threadIdx.x == 0) grower.take_record(pending);
        __syncthreads();
        const Record record = grower.record_of(pending, blockIdx.x);
        grower.filling(pending, record, 0, pending.size())
            .fill_whole(grower.depth_left(pending), args.rule);
        best = grower.best_binned_split(pending, record);
        range = record.range();
    } else {
        const auto reader = grower.reader(args.order + grower.start_of(pending));
        range = range_of(grower.block, reader, pending.size());
        if (threadIdx.x == 0) stack.range = range;
        add_up(grower.block, reader, pending.size(), range);
        best = grower.best_sorted_split(stack);
        range = stack.range;  // read again, so that it needs no registers during the search
    }
    const bool is_split = grower.finish(pending, totals, range, best, &stack);
    if (is_split) grower.partition_whole(pending, best);
}

// Start a tree's part of `order` with its samples as they are given.
__device__ inline void list_samples(const GrowTrees& args, int tree) {
    for (i64 i = args.offsets[tree] + threadIdx.x; i < args.offsets[tree + 1]; i += blockDim.x)
        args.order[i] = i;
}

// One tier, with one block a node. If there is no queue yet, it starts from the roots.
extern "C" __global__ void __launch_bounds__(512, 1)
    grow_trees(const __grid_constant__ GrowTrees args) {
    const Grower grower(args);
    Stack& stack = *(Stack*)grower.block.own();
    const Queue& queue = args.queue;
    const int n_nodes = queue.nodes ? *queue.n_nodes : args.n_trees;
    for (int item = blockIdx.x; item < n_nodes; item += gridDim.x) {
        if (!queue.nodes) list_samples(args, item);
        if (threadIdx.x == 0) {
            stack.n_waiting = 0;
            grower.hand_on(queue.nodes ? queue.nodes[item] : grower.open_root(item), &stack);
        }
        // The first barrier ends the last node's work, and the second shows all threads the next.
        for (;;) {
            __syncthreads();
            if (threadIdx.x == 0) stack.pop();
            __syncthreads();
            if (stack.is_done) break;
            grow_node(grower, stack);
        }
    }
}
