// Operands as kernel arguments, and how to read and write them.

// N elements that move together. With ALIGNMENT = 16 the compiler makes that one 16-byte instruction.
template <class T, int N, int ALIGNMENT = N * sizeof(T)> struct alignas(ALIGNMENT) Pack { T items[N]; };

// An array in device memory. CONJ and NEG are applied after every load and before every store.
template <class T, bool CONJ, bool NEG> struct Array {
    using Stored = T;
    T* data;  // not __restrict__: a and out are usually the same

    template <class V> static __device__ V lazy_bits(V v) {
        if constexpr (CONJ) v = conjugated(v);
        if constexpr (NEG) v = negated(v);
        return v;
    }
    template <class V> static __device__ V decode(T stored) { return lazy_bits(Cast<V>::of(stored)); }
    template <class V> static __device__ T encode(V value) { return Cast<T>::of(lazy_bits(value)); }

    template <class V> __device__ V at(int offset) const { return decode<V>(data[offset]); }
    template <int N, int ALIGNMENT = N * sizeof(T)> __device__ Pack<T, N, ALIGNMENT>& pack(int offset) const {
        return *reinterpret_cast<Pack<T, N, ALIGNMENT>*>(data + offset);
    }
    // Waiting for a beta from memory before loading a would delay every call, so a is always read.
    template <class V> __device__ bool known_zero() const { return false; }
};

// alpha or beta, passed by value.
struct Number {
    Complex<double> value;

    template <class V> __device__ V at(int) const { return Cast<V>::of(value); }
    template <class V> __device__ bool known_zero() const { return is_zero(at<V>(0)); }
};
