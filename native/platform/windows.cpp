#ifdef _WIN32

#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <io.h>
#include <stdlib.h>
#include <windows.h>

#include <algorithm>
#include <cerrno>
#include <new>
#include <string_view>
#include <system_error>

#include "platform/platform.h"

#ifdef __MINGW32__  // Its headers lack this function of the C library.
extern "C" _invalid_parameter_handler _set_thread_local_invalid_parameter_handler(
    _invalid_parameter_handler);
#endif

namespace hptio {
namespace {

// Network drives refuse larger requests.
constexpr size_t kMostBytes = 16 << 20;

[[noreturn]] void fail(DWORD code) {
  const std::error_condition known = std::system_category().default_error_condition(code);
  const bool is_errno = known.category() == std::generic_category();
  throw std::system_error(is_errno ? known.value() : EIO, std::generic_category());
}

// By default, the C library ends the process when it is given a closed descriptor.
HANDLE handle_of(int file) {
  const auto before = _set_thread_local_invalid_parameter_handler(
      [](const wchar_t*, const wchar_t*, const wchar_t*, unsigned, uintptr_t) {});
  const auto handle = reinterpret_cast<HANDLE>(_get_osfhandle(file));
  _set_thread_local_invalid_parameter_handler(before);
  if (handle == INVALID_HANDLE_VALUE) throw std::system_error(EBADF, std::generic_category());
  return handle;
}

struct Event {
  const HANDLE handle = CreateEventW(nullptr, TRUE, FALSE, nullptr);
  ~Event() { CloseHandle(handle); }
};

// Several threads can read one file at once only if it is open for overlapped requests, and then
// each must wait for its own. On a file that is not, this moves the file's position.
size_t transfer(auto call, int file, uint64_t offset, auto bytes) {
  thread_local const Event event;
  if (!event.handle) fail(ERROR_NOT_ENOUGH_MEMORY);
  const HANDLE handle = handle_of(file);
  OVERLAPPED request{};
  request.Offset = static_cast<DWORD>(offset);
  request.OffsetHigh = static_cast<DWORD>(offset >> 32);
  // The low bit says that no completion port wants word of this, which spares Wine a server call.
  request.hEvent = reinterpret_cast<HANDLE>(reinterpret_cast<uintptr_t>(event.handle) | 1);
  DWORD count = 0;
  const auto size = static_cast<DWORD>(std::min(bytes.size(), kMostBytes));
  if (call(handle, bytes.data(), size, nullptr, &request) || GetLastError() == ERROR_IO_PENDING) {
    if (GetOverlappedResult(handle, &request, &count, TRUE)) return count;
  }
  if (const DWORD code = GetLastError(); code != ERROR_HANDLE_EOF) fail(code);
  return 0;
}

}  // namespace

size_t page_bytes() { return 4096; }

size_t read_some(int file, uint64_t offset, MutableBytes out) {
  // Wine reads each page before it writes there, so a new page would fault twice.
  for (size_t at = 0; at < std::min(out.size(), kMostBytes); at += page_bytes()) {
    out[at] = 0;
  }
  return transfer(ReadFile, file, offset, out);
}

size_t write_some(int file, uint64_t offset, Bytes bytes) {
  return transfer(WriteFile, file, offset, bytes);
}

int duplicate_file(int file) {
  const HANDLE process = GetCurrentProcess();
  HANDLE copy;
  if (!DuplicateHandle(process, handle_of(file), process, &copy, 0, FALSE, DUPLICATE_SAME_ACCESS))
    fail(GetLastError());
  if (const int own = _open_osfhandle(reinterpret_cast<intptr_t>(copy), 0); own >= 0) return own;
  CloseHandle(copy);
  fail(ERROR_TOO_MANY_OPEN_FILES);
}

void close_file(int file) { _close(file); }

void truncate_file(int file, uint64_t size) {
  FILE_END_OF_FILE_INFO end;
  end.EndOfFile.QuadPart = static_cast<LONGLONG>(size);
  if (!SetFileInformationByHandle(handle_of(file), FileEndOfFileInfo, &end, sizeof end))
    fail(GetLastError());
}

// Everything goes through the system's cache.
void preallocate(int, uint64_t, uint64_t) {}
int open_direct(int, Access) { return -1; }
void sync_direct(int) {}
bool is_in_memory(int) { return false; }
bool is_cached(int, uint64_t, size_t) { return true; }

void* map_pages(size_t size) {
  if (void* start = VirtualAlloc(nullptr, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE))
    return start;
  throw std::bad_alloc();
}

void unmap_pages(void* start, size_t) { VirtualFree(start, 0, MEM_RELEASE); }

// Large pages take a privilege that users lack.
void prefer_huge_pages(void*, size_t) {}

void release_pages(void* start, size_t size) { VirtualFree(start, size, MEM_DECOMMIT); }

bool contains(Bytes bytes, Bytes part) {
  const auto text = [](Bytes each) {
    return std::string_view(reinterpret_cast<const char*>(each.data()), each.size());
  };
  return text(bytes).find(text(part)) != std::string_view::npos;
}

bool has_arm_crc32() { return IsProcessorFeaturePresent(PF_ARM_V8_CRC32_INSTRUCTIONS_AVAILABLE); }

}  // namespace hptio

#endif
