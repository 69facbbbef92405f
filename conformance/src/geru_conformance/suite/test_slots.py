"""On the host, slots that clash and offsets that fall are errors, in a warm call as in a cold one."""

import numpy as np
from pytest import mark, param

import geru

pytestmark = mark.clause("store")

#: For a pool of four slots: the operation, its integers, and words of the error. Without words the call is valid.
CASES = {
    "two entries in one slot": ("step", {"index": [2, 0, 2]}, "write slot 2"),
    "two padding entries": ("step", {"index": [-1, 4, -1]}, ""),
    "two stores to one slot": ("step", {"index": [0, 1, 2], "store": [3, 1, 3]}, "write slot 3"),
    "a store to a slot that another reads": ("step", {"index": [0, 1, 2], "store": [1, -1, 2]}, "entry 1 reads"),
    "a swap": ("step", {"index": [0, 1, 2], "store": [1, 0, 2]}, "reads"),
    "a store of padding": ("step", {"index": [0, -1, 0], "store": [1, 1, 2]}, ""),
    "two scans in one slot": ("scan", {"index": [1, 1, 0]}, "write slot 1"),
    "snapshots in one slot": ("scan", {"index": [0, 1, -1], "store": [[3, -1, 0], [0, 3, 0]]}, "write slot 3"),
    "one entry's snapshots in one slot": ("scan", {"index": [0, 1, -1], "store": [[3, 1, 0], [3, 1, 0]]}, ""),
    "packed entries in one slot": ("scan", {"index": [1, 0, 1], "offsets": [0, 1, 1, 2]}, "write slot 1"),
    "an empty entry in another's slot": ("scan", {"index": [1, 1, 0], "offsets": [0, 1, 1, 2]}, ""),
    "packed stores": ("scan", {"index": [0, 1, 2], "offsets": [0, 1, 1, 2], "store": [2, -1]}, "entry 2 reads"),
    "a store of a token of no entry": ("scan", {"index": [0, 1, 2], "offsets": [1, 1, 1, 2], "store": [3, 3]}, ""),
    "falling offsets": ("scan", {"index": [0, 1, 2], "offsets": [0, 2, 1, 2]}, r"offsets\[2\] is 1, after 2"),
    "offsets past the tokens": ("scan", {"index": [0, 1, 2], "offsets": [0, 1, 2, 3]}, "within 0 to 2"),
}


@mark.parametrize(
    "case", [param(name, marks=mark.clause("scan" if op == "scan" else "store")) for name, (op, *_) in CASES.items()]
)
def test_slots_and_offsets_on_the_host(rig, case):
    op, integers, words = CASES[case]
    rig.only(rig.place.kind == "cpu" or not words, "arrays that the host can read")
    batch = (3,) if op == "step" else (2,) if "offsets" in integers else (2, 3)
    S, x, y, out = rig.random((4, 4, 8)), rig.random((*batch, 4)), rig.random(8), rig.output((*batch, 4))
    given = {name: rig.array(values, "int32") for name, values in integers.items()}
    if not words:
        return rig.step(S, x, y, query=y, out=out, op=op, **given)

    padding = {
        name: rig.array(np.full_like(values, -(name != "offsets")), "int32") for name, values in integers.items()
    }
    for _ in range(2):
        with rig.raises(ValueError, words, S, out):
            rig.call(getattr(geru, op), S, x, y, query=y, out=out, **given)
        rig.step(S, x, y, query=y, out=out, op=op, **padding)


def test_one_repeat_among_many_slots(rig):
    rig.only(rig.place.kind == "cpu", "arrays that the host can read")
    S, x, y = rig.operands((600, 2, 2))
    with rig.raises(ValueError, "write slot 17", S):
        rig.call(geru.step, S, x, y, index=rig.array([*range(599), 17], "int64"))
