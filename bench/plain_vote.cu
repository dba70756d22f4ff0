// The baseline for the vote kernel: one thread a row, one tree at a time, all from global memory.
// Hard votes of two classes, on the package's nodes and keys.

extern "C" __global__ void plain_vote(long long n_rows, const unsigned* nodes, long long shift,
                                      const int* roots, long long n_trees, const unsigned* keys,
                                      long long n_features, int* winners) {
    long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= n_rows) return;
    int ones = 0;
    for (int tree = 0; tree < n_trees; ++tree) {
        long long node = roots[tree];
        while (int link = nodes[2 * node + 1])
            node += (link >> shift) +
                    (keys[row * n_features + (link & ((1 << (shift - 1)) - 1))] > nodes[2 * node]);
        ones += nodes[2 * node] & 1;
    }
    winners[row] = 2 * ones > n_trees;
}
