// The GPU kernels. cpu.py does the same arithmetic in the same order.
// The types `Voxel` and `Real` are defined ahead of this text. One launch takes a whole batch.

typedef long long Count;

#ifdef KERNEL_smooth
// Neighbouring threads take neighbouring voxels whichever axis is filtered, so every load is
// coalesced and repeated taps come from the cache. No thread divides to find its place.
extern "C" __global__ void smooth(const Voxel* __restrict__ source, Real* __restrict__ target,
                                  const Real* __restrict__ weights, int radius, Count step,
                                  Count rows, Count length) {
    const Count margin = radius * step;
    const Count row_stride = (Count)gridDim.y * blockDim.y;
    const Count x_stride = (Count)gridDim.x * blockDim.x;
    for (Count row = (Count)blockIdx.y * blockDim.y + threadIdx.y; row < rows; row += row_stride) {
        for (Count x = (Count)blockIdx.x * blockDim.x + threadIdx.x; x < length; x += x_stride) {
            const Voxel* at = source + row * (length + 2 * margin) + margin + x;
            const Real middle = (Real)at[0];
            const bool is_moderate = fabs(middle) < (Real)1e37;
            const Real both = is_moderate ? middle + middle : (Real)0;
            Real total = 0;
            Count distance = margin;
#pragma unroll 4
            for (int tap = radius; tap >= 1; --tap, distance -= step) {
                total = fma(weights[tap], (Real)at[-distance] + (Real)at[distance] - both, total);
            }
            target[row * length + x] = total + (is_moderate ? middle : weights[0] * middle);
        }
    }
}
#endif

#ifdef KERNEL_in_range
extern "C" __global__ void in_range(const Voxel* __restrict__ source,
                                    unsigned char* __restrict__ target, Voxel low, Voxel high,
                                    Count length) {
    const Count x_stride = (Count)gridDim.x * blockDim.x;
    for (Count x = (Count)blockIdx.x * blockDim.x + threadIdx.x; x < length; x += x_stride) {
        const Voxel value = source[x];
        target[x] = value >= low && value <= high;
    }
}
#endif
