"""Declare the Windows functions that this package calls. Each takes and returns its C types."""

import ctypes
import sys
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, LPWSTR
from typing import Any

assert sys.platform == "win32"

_LIBRARY = ctypes.WinDLL("kernel32", use_last_error=True)
INVALID_HANDLE = HANDLE(-1).value


def _declare(name: str, result: type, *arguments: type) -> Any:
    function = _LIBRARY[name]
    function.restype, function.argtypes = result, arguments
    return function


def last_error(path: object = None) -> OSError:
    """Return the OSError for this thread's last failed call."""
    number = ctypes.get_last_error()
    return OSError(None, ctypes.FormatError(number).rstrip("."), path and str(path), number)


CloseHandle = _declare("CloseHandle", BOOL, HANDLE)
CreateEventW = _declare("CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
CreateFileW = _declare("CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
FlushFileBuffers = _declare("FlushFileBuffers", BOOL, HANDLE)
GetConsoleMode = _declare("GetConsoleMode", BOOL, HANDLE, LPVOID)
GetFileInformationByHandleEx = _declare("GetFileInformationByHandleEx", BOOL, HANDLE, DWORD, LPVOID, DWORD)
GetFinalPathNameByHandleW = _declare("GetFinalPathNameByHandleW", DWORD, HANDLE, LPWSTR, DWORD, DWORD)
LockFile = _declare("LockFile", BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD)
PeekNamedPipe = _declare("PeekNamedPipe", BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID, LPVOID)
ReOpenFile = _declare("ReOpenFile", HANDLE, HANDLE, DWORD, DWORD, DWORD)
SetConsoleMode = _declare("SetConsoleMode", BOOL, HANDLE, DWORD)
VirtualAlloc = _declare("VirtualAlloc", LPVOID, LPVOID, ctypes.c_size_t, DWORD, DWORD)
VirtualUnlock = _declare("VirtualUnlock", BOOL, LPVOID, ctypes.c_size_t)
