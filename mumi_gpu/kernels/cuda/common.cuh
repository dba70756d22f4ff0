// What all CUDA kernels share; it mirrors core/keys.py and core/hashing.py. It is placed before
// every kernel file.
//
// A kernel takes one struct, which is generated from its description in kernels/FAMILY.py and
// placed after this file. No library function whose rounding could differ from the CPU's is called,
// and no floating-point sum depends on the order of threads. Atomics on shared memory are of 32-bit
// integers, since any other kind is a spin loop.

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;

#if KEY_BYTES == 8
typedef u64 Key;
#else
typedef u32 Key;
#endif

// What a leaf holds: class counts, or for regression its weight and its mean. `Task.count_type`
// picks the type, and so each task has its own variant of a kernel.
#if COUNT_BYTES == 8
typedef double Count;
#else
typedef float Count;
#endif
#define REGRESSION (sizeof(Count) == 8)

#if VALUE_BYTES == 8
typedef double Value;
#else
typedef float Value;
#endif

// The generated structs point to these.
struct Choice;
struct CloseSplit;
struct Extent;
struct Finding;
struct Node;
struct Split;
struct PendingNode;

#define MISSING 0

extern __shared__ u64 shared[];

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
    u64 bits = __double_as_longlong(value);
    u64 zero = 1ull << 63;
    u64 size = bits & (zero - 1);
    return size > 0x7FF0000000000000ull ? MISSING : bits >> 63 ? zero - size : zero + size;
}

__device__ inline u32 single_bits(u32 key) { return key >> 31 ? key - 0x80000000 : 0u - key; }

__device__ inline double portable_log2(double value) {
    i64 bits = __double_as_longlong(value);
    i64 exponent = (bits - 0x3FE6A09E667F3BCDll) >> 52;
    double mantissa = __longlong_as_double(bits - exponent * (1ll << 52));
    double ratio = (mantissa - 1) / (mantissa + 1);
    double series = 0;
#pragma unroll
    for (int power = 19; power > 0; power -= 2) series = series * (ratio * ratio) + 1.0 / power;
    return exponent + ratio * series * 2.8853900817779268;
}

// Return how many of `n` sorted values are below `value`.
template <class T, class V>
__device__ inline i64 count_below(const T* sorted, i64 n, V value) {
    i64 low = 0;
    while (low < n) {
        i64 middle = (low + n) / 2;
        if (sorted[middle] < value)
            low = middle + 1;
        else
            n = middle;
    }
    return low;
}

// Return the range [offsets[i], offsets[i + 1]) that holds `item`.
template <class T>
__device__ inline i64 owner_of(const T* offsets, i64 n_ranges, i64 item) {
    return count_below(offsets, n_ranges, item + 1) - 1;
}
