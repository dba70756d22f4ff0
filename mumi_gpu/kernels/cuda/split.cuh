// What every way to choose a split shares.

#define LOWEST 0x00800000u
#define HIGHEST 0xFF800000u
#define NO_SCORE (-1e300)

#define RULE_PARAMETERS                                                          \
    i64 max_features, i64 min_split, i64 min_leaf, double min_gain, i64 entropy, \
        i64 random_splits, i64 most_sorted

struct Split {
    double score;
    int feature, n_left;
    u32 key;
    int missing_right;
};

__device__ inline int shuffled(u64 seed, i64 place, i64 n_features) {
    int bits = 1;
    while (1ll << bits < n_features) ++bits;
    i64 mask = (1ll << bits) - 1, value = place;
    do {
        for (int round = 0; round < 3; ++round) {
            i64 noise = scramble(seed, round) >> 1;
            value = (value * ((noise & mask) | 1) + (noise >> 32)) & mask;
            value ^= value >> ((bits + 1) / 2);
        }
    } while (value >= n_features);
    value += (i64)(uniform(seed, 3) * n_features);
    return value < n_features ? value : value - n_features;
}

__device__ inline u64 child_seed(u64 seed, int side) { return scramble(~seed, side); }

__device__ inline double term(double weight, bool entropy) {
    return entropy ? (weight > 0 ? weight * portable_log2(weight) : 0) : weight * weight;
}

__device__ inline double purity(double left, double right, double n_left, double n_right,
                                bool entropy) {
    if (entropy) return (left - term(n_left, true)) + (right - term(n_right, true));
    return (left * n_right + right * n_left) / (n_left * n_right);
}

__device__ inline bool may_split(const double* totals, int n_classes, i64 n_rows, i64 depth_left,
                                 i64 min_split, i64 min_leaf) {
    int n_present = 0;
    for (int label = 0; label < n_classes; ++label) n_present += totals[label] > 0;
    return n_present > 1 && n_rows >= min_split && n_rows / 2 >= min_leaf && depth_left > 0;
}
