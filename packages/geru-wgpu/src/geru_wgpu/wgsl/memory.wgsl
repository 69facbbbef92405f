// Moving a thread's fragment of each operand between memory and registers. A kernel defines `Fragment`, and for it
// `coordinates`, `has_row` and `has_element`.

# for b in bindings
@group(0) @binding({{ loop.index }}) var<storage, {{ "read_write" if b.is_writable else "read" }}>
    binding{{ loop.index0 }}: array<{{ {16: "vec4u", 8: "vec2u", 4: "u32"}.get(b.unit, "atomic<u32>") }}>;
# endfor

# for a in arrays.values()
#   set memory = "binding%d" % a.binding
#   set unit = [bindings[a.binding].unit, 4] | max
#   set is_atomic = bindings[a.binding].unit < 4
#   set first = "offset * %d" % (a.itemsize // unit) if a.itemsize >= unit else "offset / %d" % (unit // a.itemsize)
#   set shift = "(offset * %d %% 32)" % (8 * a.itemsize)
// The words of {{ a.together }} × {{ a.dtype }}. With no branch, all of a thread's loads can be in flight.
// A load that is not wanted reads the start of the binding, and its words must then be masked.
fn load{{ a.number }}(at: Coordinates, is_wanted: bool) -> array<u32, {{ a.words }}> {
    let offset = select(0, offset{{ a.number }}(at), is_wanted);
#   for k in range(a.words * 4 // unit)
    let unit{{ k }} = {{ "atomicLoad(&" if is_atomic else "(" }}{{ memory }}[{{ first }} + {{ k }}]);
#   endfor
    return array(
#   for w in range(a.words)
        unit{{ w * 4 // unit }}{{ "[%d]" % (w % (unit // 4)) if unit > 4 else "" }}
            {{- " >> " + shift if a.bytes < 4 else "" }},
#   endfor
    );
}

fn masked{{ a.number }}(words: array<u32, {{ a.words }}>, is_wanted: bool) -> array<u32, {{ a.words }}> {
    return array({% for w in range(a.words) %}select(0, words[{{ w }}], is_wanted), {% endfor %});
}

#   if a.is_written
fn store{{ a.number }}(at: Coordinates, values: array<Real, {{ a.together * a.parts }}>) {
    let offset = offset{{ a.number }}(at);
    let words = array({{ a.encoded("values") | join(", ") }});
#     if a.bytes < 4
    // The rest of this word belongs to other threads.
    atomicAnd(&{{ memory }}[{{ first }}], ~({{ 256 ** a.bytes - 1 }}u << {{ shift }}));
    atomicOr(&{{ memory }}[{{ first }}], words[0] << {{ shift }});
#     else
#       for words in range(a.words) | batch(unit // 4)
#         if is_atomic
    atomicStore(&{{ memory }}[{{ first }} + {{ loop.index0 }}], words[{{ words[0] }}]);
#         else
    {{ memory }}[{{ first }} + {{ loop.index0 }}] = {{ "vec%du" % (unit // 4) if unit > 4 else "u32" }}(
        {%- for w in words %}words[{{ w }}], {% endfor %});
#         endif
#       endfor
#     endif
}
#   endif
# endfor

// The values of a thread's inputs, by row, element and part. One that is the same along an axis is held once.
struct Held {
# for a in inputs + state
    operand{{ a.number }}: array<array<array<Real, {{ a.parts }}>, {{ a.elements }}>, {{ a.rows }}>,
# endfor
    has_subnormal: bool,
}

// The same inputs as words, whose loads may still be in flight.
struct Requested {
    own: Fragment,
# for a in inputs + state
#   for row, element in a.accesses
    words{{ a.number }}_{{ row }}_{{ element }}: array<u32, {{ a.words }}>,
#   endfor
# endfor
}

# macro is_wanted(a, row, element)
{{ "has_row(own, %d)" % row if a.tensor.per_row else "true" }} & {{
    "has_element(own, %d)" % element if a.tensor.per_element else "true" }}
{%- if a.tensor.scaled_by %} & (false
    {%- for k in a.tensor.scaled_by %} | (order_of(given.number{{ k }}) != 0){% endfor %})
{%- endif %}
# endmacro

## A scan fetches its state once, and its other inputs for each token.
# for suffix, operands in [("", inputs), ("_state", state)] if operands or not suffix
fn request{{ suffix }}(own: Fragment) -> Requested {
    var requested: Requested;
    requested.own = own;
#   for a in operands
#     for row, element in a.accesses
    requested.words{{ a.number }}_{{ row }}_{{ element }} =
        load{{ a.number }}(coordinates(own, {{ row }}, {{ element }}), {{ is_wanted(a, row, element) | trim }});
#     endfor
#   endfor
    return requested;
}

fn receive{{ suffix }}(requested: Requested) -> Held {
    let own = requested.own;
    var held: Held;
#   for a in operands
#     for row, element in a.accesses
#       set words = "words%d_%d_%d" % (a.number, row, element)
    let {{ words }} = masked{{ a.number }}(requested.{{ words }}, {{ is_wanted(a, row, element) | trim }});
#       for value in a.decoded(words)
#         set next, part = loop.index0 // a.parts, loop.index0 % a.parts
    held.operand{{ a.number }}[{{ row }}][{{ element + next }}][{{ part }}] = {{ value }};
#       endfor
#     endfor
#   endfor
#   if watches_subnormals
    var least = SUBNORMAL_KEYS;
#     for k in numbers
    least = min(least, subnormal_key(given.number{{ k }}));
#     endfor
#     for a in operands if a.dtype != "float16"
#       for row, element, k in product(range(a.rows), range(a.elements), range(a.parts))
    least = min(least, subnormal_key(held.operand{{ a.number }}[{{ row }}][{{ element }}][{{ k }}]));
#       endfor
#     endfor
    held.has_subnormal = least < SUBNORMAL_KEYS;
#   endif
    return held;
}

fn fetch{{ suffix }}(own: Fragment) -> Held { return receive{{ suffix }}(request{{ suffix }}(own)); }
# endfor
