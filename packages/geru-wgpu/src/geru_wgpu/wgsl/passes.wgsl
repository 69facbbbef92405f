## Evaluating one of the program's formulas on all that a thread holds, and writing what comes of it.

## The usual way is written out, so that all indices are constants and the arrays stay in registers. The careful way
## is long and rare, and so is a loop.
# macro one_way(f, way)
fn {{ f.name }}_{{ way }}(own: Fragment, held: Held, norms: Sums, totals: Sums, so_far: Sums) -> {{ f.name }}_Outcome {
    var outcome: {{ f.name }}_Outcome;
    outcome.sums = so_far;
#   if way == "careful"
    for (var k = 0u; k < {{ f.rows * f.elements }}; k++) {
        let row = k / {{ f.elements }};
        let element = k % {{ f.elements }};
#   else
    {
#   endif
#   for statement in f.statements(way)
        {{ statement }}
#   endfor
#   for row, element in f.coords(way)
#     for k in range(f.values)
        outcome.values[{{ row }}][{{ element }}][{{ k }}] = {{ f.value(f.results[k], row, element) }};
#     endfor
#     for how in f.reductions
#       set sum = "outcome.sums[%d][%s]" % (loop.index0, element if f.reduced_axis else row)
#       set p = f.value(f.results[f.values + 2 * loop.index0], row, element)
#       set q = f.value(f.results[f.values + 2 * loop.index0 + 1], row, element)
#       set more = "%s_fma(%s, %s, %s)" % (way, p, q, sum) if how == "sum" else "op_%s(%s, %s)" % (how, sum, p)
#       set exists = "has_row(own, %s)" % row if f.reduced_axis else "has_element(own, %s)" % element
        {{ sum }} = op_where({{ exists }}, {{ more }}, {{ sum }});
#     endfor
#   endfor
    }
    return outcome;
}
# endmacro

# macro evaluation(f)
// The values to be written, and the sums with this fragment's terms in them.
struct {{ f.name }}_Outcome {
    values: array<array<array<Real, {{ f.values or 1 }}>, {{ f.elements }}>, {{ f.rows }}>,
    sums: Sums,
}

{{ one_way(f, "op") }}
{{ one_way(f, "careful") if watches_subnormals else "" }}
fn {{ f.name }}_pass(own: Fragment, held: Held, norms: Sums, totals: Sums, so_far: Sums) -> {{ f.name }}_Outcome {
#   if watches_subnormals
    if (held.has_subnormal) {
        return {{ f.name }}_careful(own, held, norms, totals, so_far);
    }
#   endif
    return {{ f.name }}_op(own, held, norms, totals, so_far);
}
# endmacro

## Each of the outputs takes as many of the values as it has parts.
# macro writing(f, outputs, name=none)
fn write_{{ name or f.name }}(own: Fragment, outcome: {{ f.name }}_Outcome) {
#   for a in outputs
#     set first = outputs[:loop.index0] | sum(attribute="parts")
#     for row, element in product(range(f.rows), range(0, f.elements, a.together))
    if (has_row(own, {{ row }}) & has_element(own, {{ element }})) {
        store{{ a.number }}(coordinates(own, {{ row }}, {{ element }}), array(
#       for next, k in product(range(a.together), range(a.parts))
            outcome.values[{{ row }}][{{ element + next }}][{{ first + k }}],
#       endfor
        ));
    }
#     endfor
#   endfor
}
# endmacro
