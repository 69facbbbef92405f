// The whole of an elementwise call, for whatever patch a walk gives a thread. Every load is issued before
// the first store: bytes in flight are what fill the memory bus.
template <class Patch> __device__ void update(const Arguments& args, const Patch& patch) {
    const Inputs::Held<Patch> held(args, patch);
    Grid<Real, Patch::TURNS, Patch::ELEMENTS> results[Main::RESULTS];
    Main::evaluate(held, nullptr, nullptr, results);
    Out::write(args, patch, results);
}
