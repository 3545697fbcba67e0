// What an emulated kernel needs from the machine that runs it.
#pragma once
#include <cstddef>

namespace machine {
constexpr unsigned WARP = 32, MAX_THREADS = 1024, SHARED_BASE = 1024;

struct Index { unsigned x; };
extern Index threadIdx, blockIdx;

// Each returns the host's pointer, or aborts if the access is out of bounds or misaligned.
void* global(unsigned long long address, size_t bytes);
void* shared(unsigned long long address, size_t bytes);

void sync_block();
void sync_some(unsigned threads);
// Waits for the warp, and returns the word that each of its lanes brought.
const unsigned* exchange(unsigned word);
// Lets other warps run, since this one may be waiting for them.
void poll();

// The host's side.
enum { HOST = -1 };
void* allocate(size_t bytes, int device);
void release(void* address);
void run(void (*kernel)(const void*), const void* arguments, int device, unsigned blocks, unsigned threads, unsigned shared_bytes);
}  // namespace machine
