"""Where Python and the compiled driver find things. They share arrays of 64-bit words, and these are the positions."""

# A frame is one thread's memory. It begins with the coordinates of the work in hand.
# The first six number the blocks: a column, a row and four batch axes, of which ENTRY is the caller's first.
COLUMN, ROW, ENTRY, BLOCK_AXES = 0, 1, 5, 6
# DEPTH numbers the terms of a product, or the updates of a deferred matrix.
DEPTH, TOKEN, READ_SLOT, WRITE_SLOT, COORDINATES = range(BLOCK_AXES, BLOCK_AXES + 5)
# The address of the table, and how far the loops of a pass may run.
TABLE, ROW_COUNT, COLUMN_COUNT, PENDING, ONE = range(COORDINATES, COORDINATES + 5)
# Passes and the driver hand each other a deferred matrix's count, as an int32, and a sum that shows any NaN or Inf.
COUNT, NOT_FINITE = ONE + 1, ONE + 2
# What a launch writes. First come the frame's own address, and that of the next one in a ring of the call's frames.
# Then its share of the blocks: the first that is not yet taken, and their end. Then the length of a row, and the
# operands. An array is its address, and a number one or two float64.
SELF, NEXT, UNTAKEN, END, LENGTH, OPERANDS = range(NOT_FINITE + 1, NOT_FINITE + 7)
#: The addresses for the pass in hand.
ADDRESSES = 512
#: Where the buffers begin, in bytes.
BUFFERS = 8192

# A job holds the sizes of one call. For each of the axes of the blocks it has their count, and then their length.
COUNTS, LENGTHS = 0, BLOCK_AXES
BLOCKS, GRAIN, ROWS, COLUMNS, CHUNK, TOKENS, ENTRIES, SLOTS = range(2 * BLOCK_AXES, 2 * BLOCK_AXES + 8)
# The shortcut serves a deferred matrix that has fewer updates pending than SHORTCUT_BELOW.
FIRST_STAGE, LAST_STAGE, KIND, CAPACITY, SHORTCUT_BELOW, JOB_WORDS = range(SLOTS + 1, SLOTS + 7)
#: The kinds of call on a deferred matrix, which `geru.toolkit.Deferral` describes.
KINDS = {kind: k for k, kind in enumerate(("append", "write", "draft", "fold", "peek"))}
APPENDS, WRITES, DRAFTS, FOLDS, PEEKS = KINDS.values()

# The table follows the job. It has the code and the strides, and begins with the position in it of each stage's passes.
# UNSTORED takes the place of MAIN where the new state goes to no slot.
# START, and the stages from FINISH on, have no columns. `_deferred.py` and `_shortcut.py` have those that a scan lacks.
APPLY, APPEND, SHORTCUT_SUMS, SHORTCUT_FOLD, WRITE_COUNTS, SAVE_STATE, LOAD_STATE, START, NORMS, PROBE = range(10)
MAIN, FINISH, ZEROS, UNSTORED, READ_COUNT, SHORTCUT_START, SHORTCUT_END, STAGES = range(PROBE + 1, PROBE + 9)
# Then come the three arrays of integers. Each has the word of the frame with its address, or 0 if the call lacks it;
# the size of an element; and its strides along the entries and the tokens.
INDEX, STORE, OFFSETS = range(STAGES, STAGES + 12, 4)

# A pass has the address of its code, the words of the frame that bound its two loops, and its count of arrays.
# After the last pass of a stage comes a 0.
CODE, OUTER_BOUND, INNER_BOUND, ARRAY_COUNT, PASS_WORDS = range(5)
# The arrays follow it. Each has its stride along each coordinate, the word of the frame with the address that those
# start from, an offset from that, its strides in the two loops, and how far ahead to prefetch. All are in bytes.
ORIGIN, OFFSET, OUTER_STRIDE, INNER_STRIDE, AHEAD, ARRAY_WORDS = range(COORDINATES, COORDINATES + 6)

# The board of a team says whether a call has the team, and has the seats still free and the count of helpers that have
# finished, and says how long an idle one looks for work. Then come the addresses of the system's function that yields
# the processor, of the driver, of the job, and of the caller's frame.
TAKEN, SEATS, FINISHED, LOOKS, YIELD, DRIVER, JOB, FRAME, BOARD_WORDS = range(9)
