// Lets g++ build our CUDA source. Threads run one after another, which is enough for kernels
// with no shared memory and no barriers.
#include <cmath>
#include <utility>
using std::fabs;
using std::fma;

#define __global__
struct Dim { unsigned x, y; };
static thread_local Dim threadIdx, blockIdx, blockDim, gridDim;

template <class... Parameters>
void run(void (*kernel)(Parameters...), const unsigned* sizes, void** values, const int* widths,
         int count, int* is_mismatch) {
    int i = 0;
    *is_mismatch = count != sizeof...(Parameters) || (... || (widths[i++] != sizeof(Parameters)));
    if (*is_mismatch) return;
    gridDim = {sizes[0], sizes[1]};
    blockDim = {sizes[2], sizes[3]};
    [&]<int... I>(std::integer_sequence<int, I...>) {
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
                for (threadIdx.y = 0; threadIdx.y < blockDim.y; ++threadIdx.y)
                    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x)
                        kernel(*static_cast<Parameters*>(values[I])...);
    }(std::make_integer_sequence<int, sizeof...(Parameters)>{});
}
