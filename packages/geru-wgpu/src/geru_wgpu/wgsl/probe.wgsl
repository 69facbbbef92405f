// What WGSL leaves to a driver, tried on values that the compiler cannot see. `_quirks.py` judges the results.

struct Trial {
    factor: f32,
    addend: f32,
    subnormal: f32,
    iterations: u32,
    singles: array<vec2f, {{ pairs }}>,
    halves: array<u32, {{ pairs }}>,
}
@group(0) @binding(0) var<storage, read_write> trial: Trial;

@compute @workgroup_size(1)
fn main() {
    let factor = trial.factor;
    trial.addend = fma(factor, factor, trial.addend);
    trial.subnormal *= factor;

    // Neither conversion feeds the other, or a compiler could drop both.
# for k in range(pairs)
    let singles{{ k }} = trial.singles[{{ k }}];
    trial.singles[{{ k }}] = unpack2x16float(trial.halves[{{ k }}]);
    trial.halves[{{ k }}] = pack2x16float(singles{{ k }});
# endfor

    // The sum keeps a compiler from working out the count with no loop.
    let wanted = trial.iterations;
    var iterations = 0u;
    for (var sum = 0f; sum < f32(wanted); sum += floor(factor)) {
        iterations++;
    }
    trial.iterations = iterations;
}
