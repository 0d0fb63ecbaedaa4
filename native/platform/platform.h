// All that the core asks of the operating system, in posix.cpp or windows.cpp. A file is a
// descriptor of the C library, and a failure is a std::system_error with an errno.
#pragma once

#include "kernels/bytes.h"

namespace hptio {

size_t page_bytes();

// These read or write as many bytes as one system call does. A read gives none only at the end.
size_t read_some(int file, uint64_t offset, MutableBytes out);
size_t write_some(int file, uint64_t offset, Bytes bytes);

int duplicate_file(int file);
void close_file(int file);
void truncate_file(int file, uint64_t size);
// Makes the file as long as `end`, if it can.
void preallocate(int file, uint64_t begin, uint64_t end);

enum class Access { kRead, kWrite };

// Opens the same file again for direct I/O, which bypasses the page cache. Returns -1 if refused.
int open_direct(int file, Access access);
// Syncs the data of a file from open_direct.
void sync_direct(int file);

// Whether the file system has no disk.
bool is_in_memory(int file);
// Whether the page cache holds most of a range. True where the system does not tell.
bool is_cached(int file, uint64_t offset, size_t size);

// Maps fresh pages. Throws std::bad_alloc.
void* map_pages(size_t size);
void unmap_pages(void* start, size_t size);
void prefer_huge_pages(void* start, size_t size);
// Gives back a part of a mapping, which must not be touched again.
void release_pages(void* start, size_t size);

// Whether `part` occurs in `bytes`.
bool contains(Bytes bytes, Bytes part);

// Whether an Arm processor has the CRC32 instructions.
bool has_arm_crc32();

}  // namespace hptio
