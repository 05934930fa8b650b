"""Hold the level tables of the trellis codes. benchmarks/trellis_tables.py found them, and a file stores its own."""

from taut.formats.grouped import MAX_GROUP
from taut.formats.trellis import TrellisGrid

# Each width has the levels in a standard deviation, the squared error on N(0, 1), and its table, a part to a line.
_FOUND = {
    2: (22.90, 0.0777, (
        -14, -35, 1, 16, -8, 1, 20, -24, -2, 34, -19, 10, 23, 10, 1, -15,
        24, -7, -17, 21, -24, 14, -3, 9, -5, -4, 7, -3, 8, -28, 27, -19,
    )),
    3: (20.33, 0.0205, (
        -21, 7, -11, 23, 2, -1, 12, -8, 11, -21, 19, -12, -4, 32, -32, 3,
        -13, 31, 23, -1, -30, 17, -2, -21, -17, 10, 15, -7, 6, -11, -2, 4,
    )),
    4: (18.76, 0.00591, (
        19, 7, 15, -8, -36, -11, 0, -25, -19, 10, 35, -4, 0, 24, -15, 4,
        -17, 28, 5, -13, 6, 16, 21, -20, 1, -9, 0, 9, -26, 13, -6, -3,
    )),
    5: (17.00, 0.00153, (
        11, -15, -6, 1, -1, 4, 9, 7, -2, 2, -12, -8, 15, -4, 6, -10,
        13, -21, 10, 3, -13, 1, 6, -17, 22, -35, -8, -1, -4, -6, 15, 33,
        -13, 12,
    )),
    6: (31.52, 0.000413, (
        -1, -26, -17, 5, 3, -31, 11, 79, 32, 45, -10, -5, 19, -76, -41, 16,
        6, 10, 15, 4, 8, -7, -5, -6, -22, 2, -2, -16, -9, 17, 2, 0,
        -28, -9, 10, 29,
    )),
    8: (32.3, 0.000085, ()),
}  # fmt: skip
SPREADS = {bits: spread for bits, (spread, _, _) in _FOUND.items()}
ERRORS = {bits: error for bits, (_, error, _) in _FOUND.items()}
GRIDS = {bits: TrellisGrid(bits, MAX_GROUP, table) for bits, (_, _, table) in _FOUND.items()}
