## The `rank_k` family. A block multiplies its parts of the two factors, and updates a tile with the result. Each thread
## makes its own fragment of the product with FMAs, as an outer product for each k. The last axis is that of k.
# extends "kernel.wgsl"
# block body
#   from "passes.wgsl" import evaluation, writing with context
#   include "tile.wgsl"

const TILE_K = {{ spec.tile_k }}u;

// A thread's fragment of the product, by part, row and element.
alias Sums = array<array<array<Real, VECTOR>, ROWS_PER_THREAD>, {{ spec.tensors[0].parts }}>;

{{ evaluation(main) }}
{{ writing(main, [arrays[spec.out]]) }}

// A factor has a *line* of k elements for each column of the tile, or for each row. It goes from global memory, through
// registers, into *cells* of workgroup memory. A cell has one k of several lines that the same thread multiplies, so
// that it is written and read as one vector. The spare cell for each k spreads the writes over the banks.
#   for name, factor in (("n", spec.factor_n), ("m", spec.factor_m))
#     set a, axis = arrays[factor.position], loop.index0
#     set threads = tile.threads_m if axis else tile.threads_n
#     set width = widths[axis]
#     set cells = (tile.m if axis else tile.n) // width
#     set copies = ((cells * spec.tile_k) / spec.threads) | round(method="ceil") | int
#     set loads = range(0, width, a.together)
alias Cell_{{ name }} = {{ "vec%d<Real>" % width if width > 1 else "Real" }};
var<workgroup> cells_{{ name }}: array<array<array<Cell_{{ name }}, {{ cells + 1 }}>, TILE_K>, {{ a.parts }}>;
alias Words_{{ name }} = array<array<array<u32, {{ a.words }}>, {{ loads | length }}>, {{ copies }}>;

// The k and the cell that a thread copies. Neighbouring threads read neighbours in memory.
fn place_{{ name }}(thread: u32, copy: u32) -> vec2u {
    let number = (thread + copy * {{ spec.threads }}) % {{ cells * spec.tile_k }};
#     if factor.k_major
    return vec2u(number % TILE_K, number / TILE_K);
#     else
    return vec2u(number / {{ cells }}, number % {{ cells }});
#     endif
}

// Where one of that cell's values comes from, for the tile with that corner.
fn source_{{ name }}(corner: Coordinates, place: vec2u, value: u32) -> Coordinates {
    let owner = place.y % {{ threads }};
    let line = place.y / {{ threads }} * {{ width }} + value;  // among its owner's
    var at = corner;
    at[{{ axis }}] += {{ "owner + line * THREADS_M" if axis else "owner * RUN + start_of_run(line) + line % RUN" }};
    at[{{ spec.rank }}] += place.x;
    return at;
}
fn exists_{{ name }}(at: Coordinates) -> bool {
    return (at[{{ axis }}] < given.size{{ axis }}) & (at[{{ spec.rank }}] < given.size{{ spec.rank }});
}

fn request_{{ name }}(corner: Coordinates, thread: u32) -> Words_{{ name }} {
    var words: Words_{{ name }};
#     for copy, value in product(range(copies), loads)
    {
        let at = source_{{ name }}(corner, place_{{ name }}(thread, {{ copy }}), {{ value }});
        words[{{ copy }}][{{ value // a.together }}] = load{{ a.number }}(at, exists_{{ name }}(at));
    }
#     endfor
    return words;
}

// Convert those words to the arithmetic type, and put them in their cells. What does not exist counts as zeros.
fn put_{{ name }}(corner: Coordinates, thread: u32, words: Words_{{ name }}) {
#     for copy in range(copies)
    if ({{ "thread < %d" % (cells * spec.tile_k) if cells * spec.tile_k < spec.threads else "true" }}) {
        let place = place_{{ name }}(thread, {{ copy }});
#       for value in loads
        let words{{ value }} = masked{{ a.number }}(
            words[{{ copy }}][{{ loop.index0 }}], exists_{{ name }}(source_{{ name }}(corner, place, {{ value }})));
#       endfor
#       for part in range(a.parts)
        cells_{{ name }}[{{ part }}][place.x][place.y] = Cell_{{ name }}(
#         for value in loads
#           for own in a.decoded("words%d" % value)[part::a.parts]
            {{ "op_neg(%s)" % own if part and factor.conjugated else own }},
#           endfor
#         endfor
        );
#       endfor
    }
#     endfor
}

// The values that a thread multiplies for one k, by part and line.
#     set lines = cells // threads * width
fn lines_{{ name }}(k: u32, thread: u32) -> array<array<Real, {{ lines }}>, {{ a.parts }}> {
    let owner = thread {{ "/" if axis else "%" }} THREADS_N;
    var values: array<array<Real, {{ lines }}>, {{ a.parts }}>;
#     for part, cell in product(range(a.parts), range(cells // threads))
    let cell{{ part }}_{{ cell }} = cells_{{ name }}[{{ part }}][k][owner + {{ cell * threads }}];
#       for value in range(width)
    values[{{ part }}][{{ cell * width + value }}] = cell{{ part }}_{{ cell }}{{ "[%d]" % value if width > 1 else "" }};
#       endfor
#     endfor
    return values;
}
#   endfor

// Add the outer product for one k. Two imaginary parts give a real one, negated.
fn add_outer(sums: ptr<function, Sums>, k: u32, thread: u32) {
    let x = lines_m(k, thread);
    let y = lines_n(k, thread);
#   for p, q in product(range(arrays[spec.factor_m.position].parts), range(arrays[spec.factor_n.position].parts))
#     for row, element in product(range(tile.rows_per_thread), range(tile.vector))
#       set sum = "(*sums)[%d][%d][%d]" % ((p + q) % 2, row, element)
    {{ sum }} = op_fma({{ "-" if p and q else "" }}x[{{ p }}][{{ row }}], y[{{ q }}][{{ element }}], {{ sum }});
#     endfor
#   endfor
}

fn run_block(block: u32, thread: u32) {
    let digits = unravel(block);  // the column tile, the run of row tiles, and the batch
    let tiles = {{ "given.tiles" if spec.streamed else "1u" }};
    var corner: Coordinates;
    corner[0] = digits[0] * {{ tile.n }};
    corner[1] = digits[1] * tiles * {{ tile.m }};
#   for d in range(2, spec.rank)
    corner[{{ d }}] = digits[{{ d }}];
#   endfor
    var words_n = request_n(corner, thread);
    var words_m = request_m(corner, thread);
#   if spec.streamed
    put_n(corner, thread, words_n);
#   endif

    {{ "for (var done = 0u; done < tiles; done++) " if spec.streamed else "" }}{
        var own = Fragment(corner, THREADS_M, given.size0, given.size1);
        own.first[0] += column_in(0, thread);
        own.first[1] += row_in(0, thread);
        let requested = request(own);  // the loads of the matrix are in flight all through the product
        var sums = Sums();  // with no value given, naga would zero it only before the first tile
        {{ "while (corner[%d] < given.size%d) " % (spec.rank, spec.rank) if spec.looped else "" }}{
#   if not spec.streamed
            put_n(corner, thread, words_n);
#   endif
            put_m(corner, thread, words_m);
            workgroupBarrier();
#   if spec.looped
            // The factors for the next iteration are loaded while these are multiplied.
            corner[{{ spec.rank }}] += TILE_K;
            words_n = request_n(corner, thread);
            words_m = request_m(corner, thread);
#   elif spec.streamed
            // The factor of the next tile's rows is loaded while these are multiplied.
            corner[1] += {{ tile.m }};
            words_m = request_m(corner, thread);
#   endif
#   for k in range(spec.tile_k)
            add_outer(&sums, {{ k }}, thread);
#   endfor
#   if spec.looped or spec.streamed
            workgroupBarrier();
#   endif
        }
        write_main(own, main_pass(own, receive(requested), Sums(), sums, Sums()));
    }
}
# endblock
