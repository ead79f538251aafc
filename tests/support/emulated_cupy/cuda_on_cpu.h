// Lets g++ build our CUDA source, which grid.cpp then runs. It includes no library's header, since
// those take most of a build.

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

// As vectors they are moved whole, so that a wide access is checked and counted as one.
// An unaligned one is to be reported, and not to crash the process.
typedef unsigned uint2 __attribute__((vector_size(8), aligned(4)));
typedef unsigned uint4 __attribute__((vector_size(16), aligned(4)));

struct Dim { unsigned x, y, z; };
struct Span { char *start, *stop; };
struct Launch {
    Dim grid, block;
    int shared_bytes, has_barriers, is_backwards;
    // The spans are the arguments, and then whatever else the kernel may read.
    int argument_count, span_count;
    const Span* spans;
    const int* widths;
    long strays, unaligned, races, skipped_barriers;
    long loads, loaded_bytes, stores, atomics, shared_loads;
};

extern Dim threadIdx, blockIdx, blockDim, gridDim;
extern char* shared_memory;
void __syncthreads();
void check_atomic(void* at, int bytes);
void run_grid(Launch* launch, void (*thread)(const Span*));

template <class T> UNCHECKED T atomicAdd(T* at, T value) {
    check_atomic(at, sizeof(T));
    return (*at += value) - value;
}
template <class T> UNCHECKED void atomicMax(T* at, T value) {
    check_atomic(at, sizeof(T));
    if (value > *at) *at = value;
}

// An array on the host is passed by value, and has a negative width.
template <class T> struct Parameter {
    static constexpr bool fits(int width) { return -width == sizeof(T); }
    UNCHECKED static const T& from(const Span& span) { return *(const T*)span.start; }
};
template <class T> struct Parameter<T*> {
    static constexpr bool fits(int width) {
        if constexpr (requires { sizeof(T[1]); }) return width == sizeof(T);
        else return width > 0;
    }
    UNCHECKED static T* from(const Span& span) { return (T*)span.start; }
};

template <int... I> struct Indices {};

template <auto kernel, class... Parameters, int... I>
UNCHECKED void call(const Span* spans, Indices<I...>) {
    kernel(Parameter<Parameters>::from(spans[I])...);
}

template <auto kernel, class... Parameters> UNCHECKED void run_thread(const Span* spans) {
    call<kernel, Parameters...>(spans, Indices<__integer_pack(sizeof...(Parameters))...>{});
}

// False if the arguments do not fit the parameters.
template <auto kernel, class... Parameters>
UNCHECKED bool run_kernel(Launch* launch, void (*)(Parameters...)) {
    int i = 0;
    if (launch->argument_count != sizeof...(Parameters)) return false;
    if ((... || !Parameter<Parameters>::fits(launch->widths[i++]))) return false;
    run_grid(launch, run_thread<kernel, Parameters...>);
    return true;
}
