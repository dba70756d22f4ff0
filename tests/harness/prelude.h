// Enough of CUDA for the kernels to compile as C++. Threads take turns, so an atomic is a plain
// update that the runtime is told of. Functions such as exp and log2 are left out, since a GPU may
// round them differently.

struct Index {
    unsigned x;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;
void barrier(int line);
void fail(const char* problem);
void atomic_access(const void* place, unsigned long size);

#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define __threadfence()
#define __syncthreads() barrier(__LINE__)
#define UNWATCHED __attribute__((no_sanitize("thread"), noinline))

extern "C" {
double ceil(double), fabs(double), floor(double), rint(double), sqrt(double);
double fmax(double, double), fmin(double, double);
}

template <class T>
T min(T a, T b) {
    return a < b ? a : b;
}
template <class T>
T max(T a, T b) {
    return a < b ? b : a;
}

#define ATOMIC(name, result)              \
    template <class T>                    \
    UNWATCHED T name(T* place, T value) { \
        atomic_access(place, sizeof(T));  \
        const T old = *place;             \
        *place = result;                  \
        return old;                       \
    }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicMax, old < value ? value : old)
ATOMIC(atomicExch, value)

UNWATCHED inline double atomicAdd(double* place, double value) {
    const double old = atomicAdd<double>(place, value), sum = *place;
    if (sum - old != value || sum - value != old) fail("a rounded atomic sum depends on its order");
    return old;
}
template <class T>
UNWATCHED T atomicCAS(T* place, T expected, T value) {
    atomic_access(place, sizeof(T));
    const T old = *place;
    if (old == expected) *place = value;
    return old;
}
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }

template <class... Types>
const char* parameters_of(void (*)(Types...)) {
    return __PRETTY_FUNCTION__;
}

template <class... Types>
UNWATCHED void unpack(void (*kernel)(Types...), void** arguments) {
    struct InOrder {  // braces evaluate from left to right
        InOrder(void (*kernel)(Types...), Types... values) { kernel(values...); }
    };
    InOrder{kernel, *(Types*)*arguments++...};
}

#define EXPORT(kernel)                                                             \
    extern "C" const char* parameters_##kernel() { return parameters_of(kernel); } \
    extern "C" void run_##kernel(void** arguments) { unpack(kernel, arguments); }
