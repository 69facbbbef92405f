// The rungs in CUDA C++. Arrays are row-major, with fewer than 2^31 elements. T is float or __half.
#include <cuda_fp16.h>

// rung: vectors
template <class T> constexpr int VECTOR = 16 / sizeof(T);
template <class T> struct alignas(16) Vec { T items[VECTOR<T>]; };  // moves with one 16-byte instruction

template <class T> __global__ void vectors(Vec<T>* a, const T* x, const Vec<T>* y, float alpha, int m, int n_vectors) {
    constexpr int ROWS = 2;
    const int j = blockIdx.x * 256 + threadIdx.x, i = blockIdx.y * ROWS;
    if (j >= n_vectors) return;
    const Vec<T> ys = y[j];
    Vec<T> held[ROWS];
    for (int r = 0; r < ROWS; ++r)  // every load before any store
        if (i + r < m) held[r] = a[(i + r) * n_vectors + j];
    for (int r = 0; r < ROWS; ++r) {
        if (i + r >= m) break;
        const float scale = alpha * float(x[i + r]);
        for (int k = 0; k < VECTOR<T>; ++k) held[r].items[k] = float(held[r].items[k]) + scale * float(ys.items[k]);
        a[(i + r) * n_vectors + j] = held[r];
    }
}

// rung: peeled
template <class T> __global__ void peeled(T* a, const T* x, const T* y, float alpha, int n) {
    T* row = a + blockIdx.y * n;
    const float scale = alpha * float(x[blockIdx.y]);
    const int head = min(int(-size_t(row) % 16 / sizeof(T)), n);  // elements before a 16-byte boundary
    const int body = (n - head) / VECTOR<T> * VECTOR<T>;

    const int j = head + (blockIdx.x * 256 + threadIdx.x) * VECTOR<T>;
    if (j < head + body) {
        Vec<T> held = *reinterpret_cast<Vec<T>*>(row + j);
        for (int k = 0; k < VECTOR<T>; ++k) held.items[k] = float(held.items[k]) + scale * float(y[j + k]);
        *reinterpret_cast<Vec<T>*>(row + j) = held;
    }

    const int edge = threadIdx.x < head ? threadIdx.x : threadIdx.x + body;  // before and after the body
    if (blockIdx.x == 0 && edge < n) row[edge] = float(row[edge]) + scale * float(y[edge]);
}

// part: warp_sum
// Adds up the values of a warp's 32 threads. Every thread gets the total.
__device__ float warp_sum(float value) {
    for (int distance = 16; distance > 0; distance /= 2)
        value += __shfl_xor_sync(0xffffffff, value, distance);  // that of thread `lane ^ distance`
    return value;
}

// rung: row_sum
template <class T>
__global__ void row_sum(Vec<T>* a, const T* x, const Vec<T>* y, float* totals, float alpha, int n_vectors) {
    const int i = blockIdx.x;  // one block owns a whole row
    const float scale = alpha * float(x[i]);
    float partial = 0;
    for (int j = threadIdx.x; j < n_vectors; j += 256) {
        Vec<T> held = a[i * n_vectors + j];
        const Vec<T> ys = y[j];
        for (int k = 0; k < VECTOR<T>; ++k) {
            const float updated = float(held.items[k]) + scale * float(ys.items[k]);
            held.items[k] = updated;
            partial += updated;  // each thread adds up its own elements
        }
        a[i * n_vectors + j] = held;
    }

    __shared__ float sums[8];  // one for each warp
    partial = warp_sum(partial);
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = partial;
    __syncthreads();
    if (threadIdx.x == 0) {
        float total = 0;
        for (float sum : sums) total += sum;
        totals[i] = total;
    }
}

// rung: step
__device__ float dot(const Vec<float>& u, const Vec<float>& v) {
    float partial = 0;
    for (int k = 0; k < 4; ++k) partial += u.items[k] * v.items[k];
    return warp_sum(partial);
}

__global__ void step(Vec<float>* s, const float* x, const Vec<float>* y, const Vec<float>* query,
                     const float* alpha, const float* decay, float* out, int m) {
    constexpr int ROWS = 4;  // for each warp, which holds a row of 128 as 32 vectors
    const int b = blockIdx.y, lane = threadIdx.x % 32;  // b says which state
    const int first = b * m + (blockIdx.x * 4 + threadIdx.x / 32) * ROWS;
    const Vec<float> key = y[b * 32 + lane], reader = query[b * 32 + lane];
    const float strength = alpha[b], keep = decay[b];
    Vec<float> state[ROWS];
    float value[ROWS];
    for (int r = 0; r < ROWS; ++r) {  // every load before any store
        state[r] = s[(first + r) * 32 + lane];
        value[r] = x[first + r];
    }

    for (int r = 0; r < ROWS; ++r) {
        for (float& element : state[r].items) element *= keep;
        const float error = value[r] - dot(state[r], key);
        for (int k = 0; k < 4; ++k) state[r].items[k] += strength * error * key.items[k];
        s[(first + r) * 32 + lane] = state[r];
        const float result = dot(state[r], reader);
        if (lane == 0) out[first + r] = result;
    }
}
