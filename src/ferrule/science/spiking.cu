// The loops over time of spiking.py. Arrays are (batch, steps, n) or (batch, n), and each thread
// follows one neuron, with its state in registers.
#include <math.h>
#include <stdint.h>

__device__ int64_t own_neuron() { return blockIdx.x * (int64_t)blockDim.x + threadIdx.x; }

__device__ int64_t first_step(int64_t neuron, int64_t steps, int64_t n) {
    return neuron / n * steps * n + neuron % n;
}

// clip(v // threshold, 0, most). The remainder is exact, whereas v / threshold may round up to a
// whole number. A v that is not finite gives NaN.
template <typename T> __device__ T spike_count(T v, T threshold, T most) {
    if (v < threshold) return v - v;
    const T count = rint((v - fmod(v, threshold)) / threshold);
    return count > most ? most : count;
}

template <typename T>
__device__ void forward(int64_t batch, const T *current, const T *v0, const T *decays,
                        const T *thresholds, const T *subtracts, const T *floors,
                        const T *max_spikes, T *spikes, T *membrane, int64_t steps, int64_t n) {
    const int64_t neuron = own_neuron();
    if (neuron >= batch * n) return;
    const T decay = decays[neuron], threshold = thresholds[neuron], subtract = subtracts[neuron];
    const T lowest = floors[neuron], most = max_spikes[neuron];
    T after_reset = v0[neuron];
    for (int64_t t = 0, at = first_step(neuron, steps, n); t < steps; t++, at += n) {
        T v = decay * after_reset + current[at];
        if (v < lowest || lowest != lowest) v = lowest;
        const T s = spike_count(v, threshold, most);
        spikes[at] = s;
        membrane[at] = v;
        after_reset = v - subtract * s;
    }
}

// Forward mode: x[t] = gain[t] * x[t - 1] + push[t].
template <typename T>
__device__ void tangent(int64_t batch, const T *gain, const T *push, T *x, int64_t steps,
                        int64_t n) {
    const int64_t neuron = own_neuron();
    if (neuron >= batch * n) return;
    T carried = 0;
    for (int64_t t = 0, at = first_step(neuron, steps, n); t < steps; t++, at += n)
        x[at] = carried = gain[at] * carried + push[at];
}

// Back through time: x[t] = gain[t + 1] * x[t + 1] + push[t].
template <typename T>
__device__ void backward(int64_t batch, const T *gain, const T *push, T *x, int64_t steps,
                         int64_t n) {
    const int64_t neuron = own_neuron();
    if (neuron >= batch * n) return;
    T carried = 0;
    for (int64_t t = steps - 1; t >= 0; t--) {
        const int64_t at = first_step(neuron, steps, n) + t * n;
        const T total = carried + push[at];
        x[at] = total;
        carried = gain[at] * total;
    }
}

#define KERNELS(suffix, T)                                                                        \
    extern "C" __global__ void lif_forward_##suffix(                                              \
        int64_t batch, const T *current, const T *v0, const T *decays, const T *thresholds,       \
        const T *subtracts, const T *floors, const T *max_spikes, T *spikes, T *membrane,         \
        int64_t steps, int64_t n) {                                                               \
        forward(batch, current, v0, decays, thresholds, subtracts, floors, max_spikes, spikes,    \
                membrane, steps, n);                                                              \
    }                                                                                             \
    extern "C" __global__ void lif_tangent_##suffix(int64_t batch, const T *gain, const T *push,  \
                                                    T *x, int64_t steps, int64_t n) {             \
        tangent(batch, gain, push, x, steps, n);                                                  \
    }                                                                                             \
    extern "C" __global__ void lif_backward_##suffix(int64_t batch, const T *gain, const T *push, \
                                                     T *x, int64_t steps, int64_t n) {            \
        backward(batch, gain, push, x, steps, n);                                                 \
    }

KERNELS(f32, float)
KERNELS(f64, double)
