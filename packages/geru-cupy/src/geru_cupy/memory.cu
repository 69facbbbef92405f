// Moving a thread's fragment between global memory and registers.

// Each operand is the address of an array, or a number.
struct Arguments {
    union { void* address; double number; } values[OPERANDS];
};

template <int NUMBER_> struct Number {
    static constexpr int NUMBER = NUMBER_;
    template <class Fragment> struct Fetched {
        Grid<Real> parts[1];
        __device__ Fetched(const Arguments& args, const Fragment&)
            : parts{uniform(cast<Real>(args.values[NUMBER].number))} {}
        __device__ void finish_loading() {}
    };
};

// An array of elements that each have PARTS values of type T. See geru.toolkit.TensorSpec for the rest.
template <int NUMBER_, class T, int PARTS_, int AXES_, bool PER_ELEMENT_, bool PER_ROW_, int ALIGNMENT_,
          bool IS_CONTIGUOUS_, bool HAS_UNIT_STRIDE_, int... SCALED_BY>
struct Array {
    static constexpr int NUMBER = NUMBER_, PARTS = PARTS_, AXES = AXES_, ALIGNMENT = ALIGNMENT_;
    static constexpr bool PER_ELEMENT = PER_ELEMENT_, PER_ROW = PER_ROW_, IS_CONTIGUOUS = IS_CONTIGUOUS_;
    static constexpr bool HAS_UNIT_STRIDE = HAS_UNIT_STRIDE_;
    using Part = T;
    using Element = Pack<T, PARTS>;

    // How many elements move together: a whole vector if it is aligned, which makes 16-byte instructions.
    template <class Fragment> static constexpr int WIDTH = ALIGNMENT ? Fragment::ELEMENTS : 1;

    static __device__ Element* data(const Arguments& args) {
        return static_cast<Element*>(args.values[NUMBER].address);
    }

    // If all the numbers that scale the array are zero, it is not loaded, and reads as zeros.
    static __device__ bool is_wanted(const Arguments& args) {
        return sizeof...(SCALED_BY) == 0 || (... || !op::eq(cast<Real>(args.values[SCALED_BY].number), Real(0)));
    }

    template <class Fragment> struct Fetched {
        static constexpr int ROWS = PER_ROW ? Fragment::ROWS : 1, ELEMENTS = PER_ELEMENT ? Fragment::ELEMENTS : 1;
        static constexpr int N = WIDTH<Fragment>;
        Grid<Real, ROWS, ELEMENTS> parts[PARTS];

        __device__ Fetched(const Arguments& args, const Fragment& fragment) {
            const bool wanted = is_wanted(args);
            Grid<Real, ROWS, ELEMENTS / N>::for_each([&](int row, int access) {
                const int element = access * N;
                const auto stored = load<Pack<T, N * PARTS, (N > 1 ? ALIGNMENT : sizeof(Element))>>(
                    fragment.template address<Array>(data(args), row, element),
                    wanted & fragment.template has<Array>(row, element));
#pragma unroll
                for (int k = 0; k < N * PARTS; ++k)
                    parts[k % PARTS](row, element + k / PARTS) = cast<Real>(stored.items[k]);
            });
        }
        __device__ void finish_loading() {}
    };

    template <class Fragment, class Values>
    static __device__ void write(const Arguments& args, const Fragment& fragment, const Values* parts) {
        constexpr int N = WIDTH<Fragment>;
        Grid<Real, Fragment::ROWS, Fragment::ELEMENTS / N>::for_each([&](int row, int access) {
            const int element = access * N;
            Real values[N * PARTS];
#pragma unroll
            for (int k = 0; k < N * PARTS; ++k) values[k] = parts[k % PARTS](row, element + k / PARTS);
            Element* to = fragment.template address<Array>(data(args), row, element);
            store<N * sizeof(Element)>(to, rounded<T>(values), fragment.template has<Array>(row, element));
        });
    }
};

template <class... Operands> struct List {
    // Constructing this loads the fragment of every operand. A transposed operand must wait for its loads, so it does
    // that in `finish_loading`, once those of all the operands are issued.
    template <class Fragment> struct Held : Operands::template Fetched<Fragment>... {
        __device__ Held(const Arguments& args, const Fragment& fragment)
            : Operands::template Fetched<Fragment>(args, fragment)... {
            (static_cast<typename Operands::template Fetched<Fragment>&>(*this).finish_loading(), ...);
        }

        template <class Operand> __device__ const auto& input(int part) const {
            return static_cast<const typename Operand::template Fetched<Fragment>&>(*this).parts[part];
        }
    };

    // Each operand takes as many of the results as it has parts.
    template <class Fragment, class Values>
    static __device__ void write(const Arguments& args, const Fragment& fragment, const Values* results) {
        ((Operands::write(args, fragment, results), results += Operands::PARTS), ...);
    }
};
