// Loads and stores of 1 to 16 bytes under a predicate. An `if` would do, but the compiler makes a branch of
// it, moves the address arithmetic inside, and at times splits a wide store into narrow ones.

#define WHEN(flag, instruction) "{ .reg .pred go; setp.ne.b32 go, " flag ", 0; @go " instruction "; }"

template <int BYTES> struct Word;
#define WORD(BYTES, Type, constraint, kind)                                                                  \
    template <> struct Word<BYTES> {                                                                         \
        Type bits;                                                                                           \
        __device__ void load(const void* from, int go) {                                                     \
            asm volatile(WHEN("%2", "ld.global." kind " %0, [%1]") : "+" constraint(bits) : "l"(from), "r"(go)); \
        }                                                                                                    \
        __device__ void store(void* to, int go) const {                                                      \
            asm volatile(WHEN("%2", "st.global." kind " [%1], %0") :: constraint(bits), "l"(to), "r"(go));   \
        }                                                                                                    \
    };
// A narrow word gets a whole register. Half of one would cost an instruction to merge it with the other half.
WORD(1, unsigned, "r", "u8")
WORD(2, unsigned, "r", "u16")
WORD(4, unsigned, "r", "b32")
WORD(8, unsigned long long, "l", "b64")

template <> struct Word<16> {
    unsigned a, b, c, d;
    __device__ void load(const void* from, int go) {
        asm volatile(WHEN("%5", "ld.global.v4.b32 {%0, %1, %2, %3}, [%4]")
                     : "+r"(a), "+r"(b), "+r"(c), "+r"(d) : "l"(from), "r"(go));
    }
    __device__ void store(void* to, int go) const {
        asm volatile(WHEN("%5", "st.global.v4.b32 [%4], {%0, %1, %2, %3}")
                     :: "r"(a), "r"(b), "r"(c), "r"(d), "l"(to), "r"(go));
    }
};

// Where `go` is false the result is zeros.
template <class P> __device__ P load(const void* from, bool go) {
    constexpr int SIZE = alignof(P);
    Word<SIZE> words[sizeof(P) / SIZE] = {};
#pragma unroll
    for (int k = 0; k < sizeof(P) / SIZE; ++k) words[k].load(static_cast<const char*>(from) + k * SIZE, go);
    static_assert(SIZE >= 4 || SIZE == sizeof(P), "narrow words do not lie side by side");
    return bit_cast<P>(words);
}

__device__ void prefetch(const void* from, int go) {
    asm volatile(WHEN("%1", "prefetch.global.L2 [%0]") :: "l"(from), "r"(go));
}

// A store is one word, of the first BYTES of the value.
template <int BYTES, class P> __device__ void store(void* to, const P& value, bool go) {
    Word<BYTES> word = {};
    memcpy(&word, &value, sizeof(P) < sizeof(word) ? sizeof(P) : sizeof(word));
    word.store(to, go);
}

// `from + steps * stride`. With a stride of 32 bits that is one instruction, where the compiler would take four.
template <class T, class Stride> __device__ T* stepped(T* from, int steps, Stride stride) {
    if constexpr (sizeof(Stride) > 4) return from + steps * stride;
    else asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(from) : "r"(stride), "r"(steps * int(sizeof(T))));
    return from;
}
