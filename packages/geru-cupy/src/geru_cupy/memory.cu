// Moving a patch between memory and registers.

// Each operand is the address of an array, or a number.
struct Arguments {
    union { void* address; double number; } values[OPERANDS];
};

template <int NUMBER_> struct Number {
    static constexpr int NUMBER = NUMBER_;
    template <class Patch> struct Fetched {
        Grid<Real> parts[1];
        __device__ Fetched(const Arguments& args, const Patch&)
            : parts{uniform(cast<Real>(args.values[NUMBER].number))} {}
        __device__ void settle() {}
    };
};

// An array of elements that each have PARTS values of type T. See geru.toolkit.Slot for the rest.
template <int NUMBER_, class T, int PARTS_, int AXES_, bool BY_ELEMENT_, bool BY_TURN_, int ALIGNMENT_, bool IS_RUN_,
          bool HAS_UNIT_STRIDE_, int... SCALED_BY>
struct Array {
    static constexpr int NUMBER = NUMBER_, PARTS = PARTS_, AXES = AXES_, ALIGNMENT = ALIGNMENT_;
    static constexpr bool BY_ELEMENT = BY_ELEMENT_, BY_TURN = BY_TURN_, IS_RUN = IS_RUN_;
    static constexpr bool HAS_UNIT_STRIDE = HAS_UNIT_STRIDE_;
    using Part = T;
    using Element = Pack<T, PARTS>;

    // How many elements move together: a whole vector if it is aligned, which makes 16-byte instructions.
    template <class Patch> static constexpr int WIDTH = ALIGNMENT ? Patch::ELEMENTS : 1;

    static __device__ Element* data(const Arguments& args) {
        return static_cast<Element*>(args.values[NUMBER].address);
    }

    // If not, it reads as zeros.
    static __device__ bool is_wanted(const Arguments& args) {
        return sizeof...(SCALED_BY) == 0 || (... || !op::eq(cast<Real>(args.values[SCALED_BY].number), Real(0)));
    }

    template <class Patch> struct Fetched {
        static constexpr int TURNS = BY_TURN ? Patch::TURNS : 1, ELEMENTS = BY_ELEMENT ? Patch::ELEMENTS : 1;
        static constexpr int N = WIDTH<Patch>;
        Grid<Real, TURNS, ELEMENTS> parts[PARTS];

        __device__ Fetched(const Arguments& args, const Patch& patch) {
            const bool wanted = is_wanted(args);
            Grid<Real, TURNS, ELEMENTS / N>::for_each([&](int turn, int access) {
                const int element = access * N;
                const auto stored = load<Pack<T, N * PARTS, (N > 1 ? ALIGNMENT : sizeof(Element))>>(
                    patch.template address<Array>(data(args), turn, element),
                    wanted & patch.template has<Array>(turn, element));
#pragma unroll
                for (int k = 0; k < N * PARTS; ++k)
                    parts[k % PARTS](turn, element + k / PARTS) = cast<Real>(stored.items[k]);
            });
        }
        __device__ void settle() {}
    };

    template <class Patch, class Values>
    static __device__ void write(const Arguments& args, const Patch& patch, const Values* parts) {
        constexpr int N = WIDTH<Patch>;
        Grid<Real, Patch::TURNS, Patch::ELEMENTS / N>::for_each([&](int turn, int access) {
            const int element = access * N;
            Real values[N * PARTS];
#pragma unroll
            for (int k = 0; k < N * PARTS; ++k) values[k] = parts[k % PARTS](turn, element + k / PARTS);
            Element* to = patch.template address<Array>(data(args), turn, element);
            store<N * sizeof(Element)>(to, rounded<T>(values), patch.template has<Array>(turn, element));
        });
    }
};

template <class... Operands> struct List {
    // Constructing this loads the patch of every operand. What has to wait for a load comes after all are issued.
    template <class Patch> struct Held : Operands::template Fetched<Patch>... {
        __device__ Held(const Arguments& args, const Patch& patch)
            : Operands::template Fetched<Patch>(args, patch)... {
            (static_cast<typename Operands::template Fetched<Patch>&>(*this).settle(), ...);
        }

        template <class Operand> __device__ const auto& input(int part) const {
            return static_cast<const typename Operand::template Fetched<Patch>&>(*this).parts[part];
        }
    };

    // Each operand takes as many of the results as it has parts.
    template <class Patch, class Values>
    static __device__ void write(const Arguments& args, const Patch& patch, const Values* results) {
        ((Operands::write(args, patch, results), results += Operands::PARTS), ...);
    }
};
