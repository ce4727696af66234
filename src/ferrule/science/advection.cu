// The superbee flux, as advection.py defines it. Arrays are (batch, n, m), the flux runs along n,
// and each thread computes one face.
#include <math.h>
#include <stdint.h>

// Unlike fmin and fmax, these keep a NaN.
template <typename T> __device__ T lesser(T a, T b) { return a < b || a != a ? a : b; }
template <typename T> __device__ T greater(T a, T b) { return a > b || a != a ? a : b; }

template <typename T> __device__ T limited(T upwind, T here) {
    const T sign = here < 0 ? -1 : 1, a = sign * upwind, b = sign * here;
    return a <= 0 ? 0 : sign * greater(lesser(2 * a, b), lesser(a, 2 * b));
}

template <typename T>
__device__ void superbee(int64_t batch, const T *q, const T *velocity, const T *dx, const T *dt,
                         const T *mask, T *flux, int64_t n, int64_t m) {
    const int64_t at = blockIdx.x * (int64_t)blockDim.x + threadIdx.x;
    if (at >= batch * n * m) return;
    const int64_t cell = at / m % n;
    if (cell < 1 || cell >= n - 2) {
        flux[at] = 0;
        return;
    }
    const T u = velocity[at];
    const int64_t upwind = u > 0 ? at - m : at + m;
    const T here = (q[at + m] - q[at]) * mask[at];
    const T slope = limited((q[upwind + m] - q[upwind]) * mask[upwind], here);
    const T smoothing = here - (1 - fabs(u * dt[at] / dx[at])) * slope;
    flux[at] = (u * (q[at] + q[at + m]) - fabs(u) * smoothing) / 2;
}

#define KERNEL(name, T)                                                                           \
    extern "C" __global__ void name(int64_t batch, const T *q, const T *velocity, const T *dx,    \
                                    const T *dt, const T *mask, T *flux, int64_t n, int64_t m) {  \
        superbee(batch, q, velocity, dx, dt, mask, flux, n, m);                                   \
    }

KERNEL(superbee_f32, float)
KERNEL(superbee_f64, double)
