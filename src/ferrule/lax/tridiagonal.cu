// Gaussian elimination with row exchanges, which tridiagonal.py explains. Arrays are (batch, n, m):
// n rows of m systems. Each thread solves one system.
#include <math.h>
#include <stdint.h>

// The coefficients of three neighbouring unknowns, and the right-hand side.
template <typename T> struct Row {
    T first, second, third, side;
};

template <typename T> __device__ T fraction(T noise, T of) {
    return noise >= fabs(of) ? 1 : noise / fabs(of);
}

template <typename T>
__device__ void solve(int64_t batch, const T *dl, const T *d, const T *du, const T *b, T *x,
                      T *singular, T *work, int64_t n, int64_t m, T eps) {
    const int64_t system = blockIdx.x * (int64_t)blockDim.x + threadIdx.x;
    if (system >= batch * m) return;
    const int64_t start = system / m * n * m + system % m;
    dl += start, d += start, du += start, b += start, x += start;
    T *pivots = work + system / m * 3 * n * m + system % m;
    T *near = pivots + n * m, *far = near + n * m;

    Row<T> left = {d[0], n > 1 ? du[0] : 0, 0, b[0]};
    const T doubtful = 1.0 / 16;
    T error = left.first == 0, drift = error;
    bool is_singular = false;
    for (int64_t i = 0; i < n; i++) {
        const int64_t at = i * m, below = at + m;
        Row<T> next = {0, 1, 0, 0};
        if (i + 1 < n) next = {dl[below], d[below], i + 2 < n ? du[below] : 0, b[below]};
        is_singular |= error >= 1 && (next.first == 0 || left.second == 0);
        const bool was_doubtful = error >= doubtful;
        const bool swap = fabs(next.first) > fabs(left.first);
        const Row<T> done = swap ? next : left, rest = swap ? left : next;
        const T factor = rest.first / done.first, taken = factor * done.second;
        left = {rest.second - taken, rest.third - factor * done.third, 0,
                rest.side - factor * done.side};
        error = fraction(fmin(fabs(rest.second), fabs(taken)) * (drift + 2 * eps), left.first);
        drift = fraction(fabs(swap ? rest.second : taken) * (drift + 2 * eps), left.first);
        is_singular |= was_doubtful && error >= doubtful;
        pivots[at] = done.first, near[at] = done.second, far[at] = done.third, x[at] = done.side;
    }
    singular[system] = is_singular;

    T first = 0, second = 0;
    for (int64_t at = (n - 1) * m; at >= 0; at -= m) {
        const T found = (x[at] - near[at] * first - far[at] * second) / pivots[at];
        second = first;
        x[at] = first = found;
    }
}

#define KERNEL(name, T, eps)                                                                      \
    extern "C" __global__ void name(int64_t batch, const T *dl, const T *d, const T *du,          \
                                    const T *b, T *x, T *singular, T *work, int64_t n,            \
                                    int64_t m) {                                                  \
        solve<T>(batch, dl, d, du, b, x, singular, work, n, m, eps);                              \
    }

KERNEL(tridiagonal_f32, float, 0x1p-23)
KERNEL(tridiagonal_f64, double, 0x1p-52)
