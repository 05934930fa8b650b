"""Call SciPy's LAPACK routines without the GIL.

The wrappers in scipy.linalg hold it throughout, so no signal handler could run during a factorization, even with
taut.interrupts. These functions call the same routines in the same way, and give the same bits.
"""

import ctypes
import functools
import threading
from collections.abc import Callable

import numpy as np
from scipy.linalg import cython_lapack

_PREFIXES = {np.dtype(np.float32): "s", np.dtype(np.float64): "d"}
_FACTORING = threading.Lock()  # A factorization takes all of the library's threads, so those of experts take turns.


@functools.cache
def _routine(name: str, arguments: int) -> Callable[..., None]:
    """Find a routine as a Cython module would. A CFUNCTYPE releases the GIL, and a PYFUNCTYPE keeps it."""
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsule = cython_lapack.__pyx_capi__[name]
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address_of(capsule, name_of(capsule)))


def _call(name: str, matrix: np.ndarray, *arguments: bytes | int | np.ndarray) -> bool:
    """Run the routine for the type of `matrix`, with every argument by reference. Return whether it succeeded."""
    if matrix.shape != (len(matrix), len(matrix)) or not matrix.size or not matrix.flags.f_contiguous:
        raise ValueError(f"{name} needs a square matrix in Fortran order, and got the shape {matrix.shape}")
    # On a little-endian CPU, a 64-bit integer also serves a LAPACK that reads 32 bits.
    status = np.zeros(1, np.int64)
    arrays = [*(np.asarray(np.int64(each) if isinstance(each, int) else each) for each in arguments), status]
    _routine(_PREFIXES[matrix.dtype] + name, len(arrays))(*(array.ctypes.data for array in arrays))
    return not status[0]


def _copy(values: np.ndarray, dtype: np.dtype[np.generic]) -> np.ndarray:
    return np.array(np.asarray_chkfinite(values), dtype, order="F")


def _right_sides(matrix: np.ndarray, targets: np.ndarray) -> np.ndarray:
    if targets.ndim != 2 or len(targets) != len(matrix):
        raise ValueError(f"a system of {len(matrix)} equations got right sides of the shape {targets.shape}")
    return _copy(targets, np.result_type(matrix, targets))


def factor_in_place(matrix: np.ndarray) -> bool:
    """Replace a matrix in Fortran order by its lower Cholesky factor. Return False if it is not positive definite."""
    with _FACTORING:
        succeeded = _call("potrf", matrix, b"L", len(matrix), matrix, len(matrix))
    for column in range(1, len(matrix)):
        matrix[:column, column] = 0
    return succeeded


def invert_unit_upper(matrix: np.ndarray) -> np.ndarray:
    """Return the inverse of an upper triangular matrix with ones on its diagonal."""
    inverse = np.array(matrix, order="F")
    _call("trtri", inverse, b"U", b"U", len(inverse), inverse, len(inverse))
    return inverse


def solve_upper(matrix: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Solve `matrix` X = `targets` for an upper triangular matrix."""
    solution, size = _right_sides(matrix, targets), len(matrix)
    upper = _copy(matrix, solution.dtype)
    if not _call("trtrs", upper, b"U", b"N", b"N", size, solution.shape[1], upper, size, solution, size):
        raise np.linalg.LinAlgError("the triangular matrix is singular")
    return solution


def solve_positive(matrix: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Solve `matrix` X = `targets` for a positive definite matrix."""
    solution, size = _right_sides(matrix, targets), len(matrix)
    factor = _copy(matrix, solution.dtype)
    if not _call("potrf", factor, b"U", size, factor, size):
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    _call("potrs", factor, b"U", size, solution.shape[1], factor, size, solution, size)
    return solution


def eigh(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a symmetric matrix's eigenvalues, ascending, and its eigenvectors as columns, by divide and conquer."""
    vectors, values, size = _copy(matrix, matrix.dtype), np.empty(len(matrix), matrix.dtype), len(matrix)
    problem = (b"V", b"L", size, vectors, size, values)
    floats, integers = np.zeros(1, matrix.dtype), np.zeros(1, np.int64)
    _call("syevd", vectors, *problem, floats, -1, integers, -1)  # Asks for the sizes of the two workspaces.
    float_count = max(int(floats[0]), 1 + 6 * size + 2 * size**2)  # A float32 may have rounded it down.
    if float_count >= 1 << 31:
        raise MemoryError(f"LAPACK cannot index the workspace of a matrix of {size} rows.")
    floats, integers = np.empty(float_count, matrix.dtype), np.empty(integers[0], np.int64)
    if not _call("syevd", vectors, *problem, floats, len(floats), integers, len(integers)):
        raise np.linalg.LinAlgError("the eigenvalues did not converge")
    return values, vectors
