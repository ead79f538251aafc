// Lets g++ build our CUDA source. Threads run one after another, which is enough for kernels
// with no shared memory and no barriers. It includes nothing, since headers take most of a build.

#define __global__
#define __device__
#define __noinline__ __attribute__((noinline))
#define UNCHECKED __attribute__((no_sanitize_address))

#define ONE(name) extern "C" double name(double); extern "C" float name##f(float);
#define TWO(name) extern "C" double name(double, double); extern "C" float name##f(float, float);
ONE(fabs) ONE(sqrt) ONE(floor) ONE(ceil) ONE(trunc) ONE(rint) ONE(cbrt) ONE(erf) ONE(erfc)
ONE(exp) ONE(exp2) ONE(expm1) ONE(log) ONE(log2) ONE(log10) ONE(log1p) ONE(tgamma) ONE(lgamma)
ONE(sin) ONE(cos) ONE(tan) ONE(asin) ONE(acos) ONE(atan)
ONE(sinh) ONE(cosh) ONE(tanh) ONE(asinh) ONE(acosh) ONE(atanh)
TWO(pow) TWO(atan2) TWO(hypot) TWO(fmod) TWO(copysign)
extern "C" double fma(double, double, double);
extern "C" float fmaf(float, float, float);

#define BITCAST(name, To, From) inline To name(From x) { return __builtin_bit_cast(To, x); }
BITCAST(__int_as_float, float, int) BITCAST(__longlong_as_double, double, long long)
BITCAST(__float_as_int, int, float) BITCAST(__double_as_longlong, long long, double)

inline void atomicAdd(unsigned long long* at, unsigned long long value) { *at += value; }
inline void atomicMax(long long* at, long long value) { if (value > *at) *at = value; }

struct Dim { unsigned x, y, z; };
static Dim threadIdx, blockIdx, blockDim, gridDim;

// g++ calls these at each load and store, which must be inside a span or on the stack.
struct Span { char *start, *stop; };
static const Span* spans;
static int span_count, last_span, stray_accesses;

UNCHECKED static inline void check(char* at, long bytes) {
    const long from_stack = at - (char*)__builtin_frame_address(0);
    if (from_stack >= 0 && from_stack < 1 << 16) return;
#define IS_IN(i) (spans[i].start <= at && at + bytes <= spans[i].stop)
    if (IS_IN(0) || IS_IN(last_span)) return;
    for (int i = 1; i < span_count; ++i)
        if (IS_IN(i)) { last_span = i > 1 ? i : last_span; return; }
    ++stray_accesses;
}
#define HOOKS(n) \
    extern "C" UNCHECKED void __asan_load##n##_noabort(char* at) { check(at, n); } \
    extern "C" UNCHECKED void __asan_store##n##_noabort(char* at) { check(at, n); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
extern "C" UNCHECKED void __asan_loadN_noabort(char* at, long bytes) { check(at, bytes); }
extern "C" UNCHECKED void __asan_storeN_noabort(char* at, long bytes) { check(at, bytes); }

template <class T> constexpr bool fits(int width, T*) { return width == sizeof(T); }
constexpr bool fits(int, void*) { return true; }

template <int... I> struct Indices {};

template <class... Pointers, int... I>
UNCHECKED void call(void (*kernel)(Pointers...), const Span* arrays, Indices<I...>) {
    kernel((Pointers)arrays[I].start...);
}

// The spans are the `count` arguments and then whatever else the kernel may read.
// Returns the number of stray accesses, or -1 if the arguments do not fit the parameters.
template <class... Pointers>
UNCHECKED int run_grid(void (*kernel)(Pointers...), const Dim* sizes, const Span* arrays,
                       const int* widths, int count, int all_spans) {
    int i = 0;
    if (count != sizeof...(Pointers) || (... || !fits(widths[i++], Pointers()))) return -1;
    gridDim = sizes[0], blockDim = sizes[1];
    spans = arrays, span_count = all_spans, last_span = 0, stray_accesses = 0;
#define EACH(index, size, axis) for (index.axis = 0; index.axis < size.axis; ++index.axis)
    EACH(blockIdx, gridDim, z) EACH(blockIdx, gridDim, y) EACH(blockIdx, gridDim, x)
        EACH(threadIdx, blockDim, z) EACH(threadIdx, blockDim, y) EACH(threadIdx, blockDim, x)
            call(kernel, arrays, Indices<__integer_pack(sizeof...(Pointers))...>{});
    return stray_accesses;
}
