// Runs a kernel's threads one after another, and checks and counts what they load and store.
// In a kernel with barriers each thread is a fibre, and they take turns from barrier to barrier.

#include <string.h>
#include <ucontext.h>

#include "cuda_on_cpu.h"

enum { MAX_THREADS = 1024, MAX_SHARED_BYTES = 48 << 10, STACK_BYTES = (64 << 10) + 320 };
enum { SEVERAL = MAX_THREADS, ATOMIC };

Dim threadIdx, blockIdx, blockDim, gridDim;
alignas(16) static char shared_bytes[MAX_SHARED_BYTES];
char* shared_memory = shared_bytes;

static Launch* launch;
static void (*run_one)(const Span*);
static int thread, last_span;

// Two threads race if they touch one place between two barriers, and either writes to it.
struct Use { unsigned long interval; int thread; };
static struct { Use read, written; } uses[MAX_SHARED_BYTES];
static unsigned long interval;

static inline void use_shared(long place, bool writes, int user) {
    auto& [read, written] = uses[place];
    launch->races += written.interval == interval && written.thread != user;
    const bool others_read = read.interval == interval && read.thread != user;
    launch->races += writes && others_read;
    if (writes) written = {interval, user};
    else read = {interval, others_read ? SEVERAL : user}, ++launch->shared_loads;
}

static inline bool is_in(const Span& span, char* at, long bytes) {
    return span.start <= at && at + bytes <= span.stop;
}

// Every access must be in the launch's shared memory, on the stack, or inside a span.
static inline void check(char* at, long bytes, long alignment, bool writes, int user) {
    if (is_in({shared_bytes, shared_bytes + MAX_SHARED_BYTES}, at, 1)) {
        launch->strays += at + bytes > shared_bytes + launch->shared_bytes;
        launch->unaligned += (long)at & (alignment - 1);
        return use_shared(at - shared_bytes, writes, user);
    }
    if ((unsigned long)(at - (char*)__builtin_frame_address(0)) < 1 << 16) return;
    launch->unaligned += (long)at & (alignment - 1);
    if (user == ATOMIC) ++launch->atomics;
    else if (writes) ++launch->stores;
    else ++launch->loads, launch->loaded_bytes += bytes;
    if (is_in(launch->spans[0], at, bytes) || is_in(launch->spans[last_span], at, bytes)) return;
    for (int i = 1; i < launch->span_count; ++i)
        if (is_in(launch->spans[i], at, bytes)) {
            last_span = i > 1 ? i : last_span;
            return;
        }
    ++launch->strays;
}

// g++ calls these at each load and store. Vectors come to the last two.
#define HOOKS(n) \
    extern "C" void __asan_load##n##_noabort(char* at) { check(at, n, n, false, thread); } \
    extern "C" void __asan_store##n##_noabort(char* at) { check(at, n, n, true, thread); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
static inline long alignment_of(long bytes) { return bytes == 8 || bytes == 16 ? bytes : 1; }
extern "C" void __asan_loadN_noabort(char* at, long n) {
    check(at, n, alignment_of(n), false, thread);
}
extern "C" void __asan_storeN_noabort(char* at, long n) {
    check(at, n, alignment_of(n), true, thread);
}
void check_atomic(void* at, int bytes) { check((char*)at, bytes, bytes, true, ATOMIC); }

// ucontext only starts a fibre, since each of its switches is a system call.
typedef void* Place[5];
static Place scheduler, fibres[MAX_THREADS];
alignas(16) static char stacks[MAX_THREADS][STACK_BYTES];
static int started, ended;

__attribute__((noipa)) static void jump(Place to) { __builtin_longjmp(to, 1); }
__attribute__((noipa)) static void swap(Place from, Place to) {
    if (!__builtin_setjmp(from)) jump(to);
}

void __syncthreads() { swap(fibres[thread], scheduler); }

static void fibre() {
    for (;; ++ended) {
        __syncthreads();
        run_one(launch->spans);
    }
}

__attribute__((noipa)) static void start_fibre() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[thread = started++];
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fibre, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

static void run_block(int threads, const Dim* indices, bool is_backwards) {
    // No kernel may count on what shared memory holds.
    memset(shared_bytes, 0xA5, launch->shared_bytes);
    for (ended = 0; !ended;) {
        ++interval;
        for (int turn = 0; turn < threads; ++turn) {
            threadIdx = indices[thread = is_backwards ? threads - 1 - turn : turn];
            if (launch->has_barriers) swap(scheduler, fibres[thread]);
            else run_one(launch->spans), ++ended;
        }
    }
    // Those that still wait are dropped.
    if (ended < threads) ++launch->skipped_barriers, started = 0;
}

#define EACH(index, size, axis) for (index.axis = 0; index.axis < size.axis; ++index.axis)
#define ALL(index, size) EACH(index, size, z) EACH(index, size, y) EACH(index, size, x)

// Thread blocks take their threads forwards and backwards in turn.
void run_grid(Launch* given, void (*one)(const Span*)) {
    launch = given, run_one = one, last_span = 0;
    gridDim = launch->grid, blockDim = launch->block;
    static Dim indices[MAX_THREADS];
    int threads = 0;
    ALL(threadIdx, blockDim) indices[threads++] = threadIdx;
    bool is_backwards = launch->is_backwards;
    ALL(blockIdx, gridDim) {
        while (launch->has_barriers && started < threads) start_fibre();
        run_block(threads, indices, is_backwards);
        is_backwards = !is_backwards;
    }
}
