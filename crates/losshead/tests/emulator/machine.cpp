// Runs a grid: one block at a time, with a fiber for each thread, over checked memory.
// It tests arithmetic, indexing and barriers, but not the GPU's memory model.
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace machine {
Index threadIdx, blockIdx;

namespace {
constexpr size_t MEMORY = size_t(4) << 30, STACK = 256 << 10;
// Polls after which a block is taken to wait for something that will never come.
constexpr unsigned PATIENCE = 20'000'000;

struct Allocation { unsigned long long start, end; int device; };
struct Barrier { unsigned arrived, phase; };

std::mutex alone;
// By end address.
std::map<unsigned long long, Allocation> allocations;
Allocation last_used;

struct { void (*kernel)(const void*); const void* arguments; int device; unsigned threads, shared_bytes; } grid;
alignas(16) char shared_memory[227 << 10];
jmp_buf scheduler, fibers[MAX_THREADS];
bool finished[MAX_THREADS], progressed;
unsigned polls;
Barrier block, some, warps[MAX_THREADS / WARP];
unsigned exchanged[2][MAX_THREADS];

[[noreturn]] void fault(const char* what, unsigned long long address = 0) {
  fprintf(stderr, "emulator: %s (block %u, thread %u, address %#llx)\n", what, blockIdx.x, threadIdx.x, address);
  abort();
}

void yield() {
  if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

void wait(Barrier& barrier, unsigned threads) {
  unsigned phase = barrier.phase;
  progressed = true;
  if (++barrier.arrived == threads) barrier = {0, phase + 1};
  while (barrier.phase == phase) yield();
}

void fiber() {
  for (;;) {
    yield();
    grid.kernel(grid.arguments);
    progressed = finished[threadIdx.x] = true;
  }
}

// Only the first switch uses ucontext, which costs a system call.
bool start_fibers() {
  for (threadIdx.x = 0; threadIdx.x < MAX_THREADS; threadIdx.x++) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK), 0, STACK};
    makecontext(&context, fiber, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  return true;
}

void resume() {
  if (!_setjmp(scheduler)) _longjmp(fibers[threadIdx.x], 1);
}

void run_block() {
  memset(shared_memory, 0xff, grid.shared_bytes);
  memset(finished, 0, sizeof finished);
  polls = 0;
  for (bool live = true; live;) {
    live = progressed = false;
    for (threadIdx.x = 0; threadIdx.x < grid.threads; threadIdx.x++)
      if (!finished[threadIdx.x]) live = true, resume();
    if (live && !progressed) fault("a barrier or shuffle that some threads never reach");
  }
}
}  // namespace

void* global(unsigned long long address, size_t bytes) {
  if (address % bytes) fault("misaligned access", address);
  if (address < last_used.start || address + bytes > last_used.end) {
    auto found = allocations.lower_bound(address + bytes);
    if (found == allocations.end() || address < found->second.start) fault("access out of bounds", address);
    last_used = found->second;
    if (last_used.device != grid.device && last_used.device != HOST) fault("access to another GPU", address);
  }
  return reinterpret_cast<void*>(address);
}

void* shared(unsigned long long address, size_t bytes) {
  if (address % bytes || address < SHARED_BASE || address + bytes > SHARED_BASE + grid.shared_bytes)
    fault("bad access to shared memory", address);
  return shared_memory + (address - SHARED_BASE);
}

void sync_block() { wait(block, grid.threads); }
void sync_some(unsigned threads) { wait(some, threads); }

const unsigned* exchange(unsigned word) {
  Barrier& warp = warps[threadIdx.x / WARP];
  // A lane can be at most one exchange ahead, so two buffers do.
  unsigned* words = exchanged[warp.phase % 2];
  words[threadIdx.x] = word;
  wait(warp, WARP);
  return words + threadIdx.x / WARP * WARP;
}

void poll() {
  if (++polls > PATIENCE) fault("waiting for a value that no running block writes");
  progressed = true;
  yield();
}

// Fresh memory reads as NaN.
void* allocate(size_t bytes, int device) {
  if (bytes > MEMORY) return nullptr;
  void* memory = memset(aligned_alloc(256, (bytes / 256 + 1) * 256), 0xff, bytes);
  auto start = reinterpret_cast<unsigned long long>(memory);
  std::lock_guard lock(alone);
  allocations[start + bytes] = {start, start + bytes, device};
  return memory;
}

void release(void* address) {
  std::lock_guard lock(alone);
  allocations.erase(allocations.lower_bound(reinterpret_cast<unsigned long long>(address)));
  free(address);
}

void run(void (*kernel)(const void*), const void* arguments, int device, unsigned blocks, unsigned threads, unsigned shared_bytes) {
  std::lock_guard lock(alone);
  [[maybe_unused]] static bool started = start_fibers();
  grid = {kernel, arguments, device, threads, shared_bytes};
  last_used = {};
  // Backwards, since CUDA promises no order and a GPU mostly goes forwards.
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) run_block();
}
}  // namespace machine
