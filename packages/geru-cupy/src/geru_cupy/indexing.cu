// From a thread's number to offsets. They are all int32: core cuts larger updates into pieces.

struct Divisor { int size, multiplier, shift; };

template <int N> struct Index {
    int at[N];

    __device__ int dot(const Index& strides) const {
        int total = 0;
#pragma unroll
        for (int k = 0; k < N; ++k) total += at[k] * strides.at[k];
        return total;
    }
};

// The run-time sizes, laid out as geru.layout.Geometry lists them.
template <int BOUNDS, int DIVISORS> struct GeometryOf {
    int bounds[BOUNDS];
    Divisor divisors[DIVISORS];
    Index<RANK> a, x, y, alpha, beta, out;  // strides

    // Coordinates, finest first. A multiply and a shift stand for each division, which would take twenty.
    __device__ Index<DIVISORS> unravel(int index) const {
        Index<DIVISORS> coordinates;
#pragma unroll
        for (int k = 0; k < DIVISORS - 1; ++k) {
            const int quotient = (long long)index * divisors[k].multiplier >> divisors[k].shift;
            coordinates.at[k] = index - quotient * divisors[k].size;
            index = quotient;
        }
        coordinates.at[DIVISORS - 1] = index;
        return coordinates;
    }
};

// A run of elements, cut into a head before the first 16-byte boundary, a body of whole vectors, and a tail.
struct Run {
    int head, body, length;

    __device__ Run(const A::Stored* first, int length) : length(length) {
        head = RAGGED ? min(int(-(unsigned long long)first & 15) / int(sizeof(*first)), length) : 0;
        body = (length - head) & -VECTOR;
    }
    // Head and tail together are the rim, of fewer than 2 * VECTOR elements. This is the place of one.
    __device__ int rim(int lane) const { return lane < head ? lane : lane + body; }
};

struct Operands {
    A a; X x; Y y; Alpha alpha; Beta beta; Out out;

    // The values of y for one vector.
    __device__ void load_y(Value (&values)[VECTOR], int offset, int stride) const {
        if constexpr (Y_ALIGNMENT > 0) {
            const auto stored = y.pack<VECTOR, Y_ALIGNMENT ? Y_ALIGNMENT : 16>(offset);
#pragma unroll
            for (int k = 0; k < VECTOR; ++k) values[k] = Y::decode<Value>(stored.items[k]);
        } else {
#pragma unroll
            for (int k = 0; k < VECTOR; ++k) values[k] = y.at<Value>(offset + k * stride);
        }
    }

    // The whole update for one element: the simplest kernel there is, and what the rims use.
    template <class Geometry> __device__ void update_one(const Geometry& g, Index<RANK> at) const {
        out.data[at.dot(g.out)] = Out::encode(combine(
            a.at<Value>(at.dot(g.a)), x.at<Value>(at.dot(g.x)), y.at<Value>(at.dot(g.y)),
            alpha.at<Value>(at.dot(g.alpha)), beta.at<Value>(at.dot(g.beta))));
    }
};

using Vector = Pack<A::Stored, VECTOR>;
