// The device side of common.py, which describes keys and nodes. It is placed before every kernel
// file.
//
// The launcher defines WORD (half a node) and KEY as 32- or 64-bit unsigned types. A kernel takes
// the number of threads with work, then the arguments of its Numba twin, then the array sizes it
// needs. Every integer argument is an i64 and every real one a double.

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;

#define MISSING 0
#define CLASS_MASK 0xFFFF
#define MIXED_LEAF (1 << 16)
#define LEAF (-(1 << 17))

extern __shared__ u64 shared[];

struct alignas(2 * sizeof(WORD)) Node {
    WORD threshold, link;
};

__device__ inline i64 thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

__device__ inline u64 scramble(u64 seed, u64 counter) {
    u64 bits = seed + (counter + 1) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
    return bits ^ (bits >> 31);
}

__device__ inline double uniform(u64 seed, u64 counter) {
    return (double)(scramble(seed, counter) >> 11) * 0x1p-53;
}

// CuPy compiles with -ftz=true, under which a cast would turn a subnormal float into zero. These
// two conversions therefore carry floats as bits, and scale subnormals themselves.
__device__ inline double widen(u32 bits) {
    if (bits & 0x7F800000) return (double)__uint_as_float(bits);
    return (bits >> 31 ? -0x1p-149 : 0x1p-149) * (bits & 0x007FFFFF);
}

__device__ inline u32 narrow(double value) {
    if (!(fabs(value) < 0x1p-126)) return __float_as_uint((float)value);
    return (u32)rint(fabs(value) * 0x1p149) | (value < 0 ? 0x80000000 : 0);
}

__device__ inline u32 single_key(u32 bits) {
    u32 size = bits & 0x7FFFFFFF;
    return size > 0x7F800000 ? MISSING : bits >> 31 ? 0x80000000 - size : 0x80000000 + size;
}

__device__ inline u64 double_key(double value) {
    u64 bits = __double_as_longlong(value), zero = 1ull << 63, size = bits & (zero - 1);
    return size > 0x7FF0000000000000ull ? MISSING : bits >> 63 ? zero - size : zero + size;
}

__device__ inline u32 single_bits(u32 key) { return key >> 31 ? key - 0x80000000 : 0u - key; }

// A leaf as a row of class `label` sees it.
struct Summary {
    double own, total = 0, rival = 0;
    int rival_label = -1;
    bool wins;

    __device__ Summary(const float* counts, i64 leaf, int label, i64 n_classes) {
        counts += leaf * n_classes;
        own = counts[label];
        for (int other = 0; other < n_classes; ++other) {
            total += counts[other];
            if (other != label && counts[other] > rival) rival = counts[other], rival_label = other;
        }
        wins = own > rival || (own == rival && label < rival_label);
    }
};
