// Take a subtree out level by level, with one block.
//
// Each level reserves a range of one list, which all blocks share. A block stops after the
// `rounds`' number of levels, and leaves what is below to the blocks of another launch.
//
// A `Tree` has `list` and `capacity`; `reserve(n)`, which returns where n more items go;
// `child(item, side)`, which is -1 for none; and `take(first, n, is_top)`, which the whole block
// calls for a level.

template <class Tree>
__device__ inline void sweep(const Tree& tree, int top, const Rounds& rounds) {
    int* n_children = (int*)shared;
    int* level_start = n_children + 1;
    __syncthreads();
    if (threadIdx.x == 0) {
        *level_start = min(tree.reserve(1), tree.capacity);
        if (*level_start < tree.capacity) tree.list[*level_start] = top;
    }
    __syncthreads();
    i64 first = *level_start;
    for (int level = 1, n = first < tree.capacity; n; ++level) {
        if (threadIdx.x == 0) *n_children = 0;
        __syncthreads();
        int n_own = 0;
        for (int i = threadIdx.x; i < 2 * n; i += blockDim.x)
            n_own += tree.child(tree.list[first + i / 2], i % 2) >= 0;
        const int n_before = atomicAdd(n_children, n_own);
        __syncthreads();
        const bool hands_on = level == rounds.n_levels;
        const i64 capacity = hands_on ? rounds.capacity : tree.capacity;
        int* list = hands_on ? rounds.next_tops : tree.list;
        const int n_next = *n_children;
        if (threadIdx.x == 0)
            *level_start =
                min(hands_on ? (i64)atomicAdd(rounds.n_next, (u64)n_next) : tree.reserve(n_next),
                    capacity);
        __syncthreads();
        const i64 next = *level_start;
        // A list that overflows has -1 in the places that it could not use.
        const bool fits = next + n_next <= capacity;
        i64 place = next + n_before;
        for (int i = threadIdx.x; i < 2 * n; i += blockDim.x) {
            const int child = tree.child(tree.list[first + i / 2], i % 2);
            if (child >= 0 && place < capacity) list[place++] = fits || hands_on ? child : -1;
        }
        __syncthreads();
        tree.take(first, n, level == 1);
        first = next;
        n = fits && !hands_on ? n_next : 0;
    }
}
