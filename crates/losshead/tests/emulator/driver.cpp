// Stands in for the CUDA driver, with two GPUs. Work runs at once, unless its stream is captured.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "library.h"
#include "machine.h"

namespace {
enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, CAPTURE_UNSUPPORTED = 900 };

// The second is a Turing card, which takes other paths through the kernels.
struct Context { int device, major, minor, shared_limit; } contexts[] = {{0, 9, 0, 227 << 10}, {1, 7, 5, 64 << 10}};
thread_local std::vector<Context*> stack{nullptr};
// What events see, in microseconds. It is made up, so that races have the same outcome every time.
thread_local double clock_time;

using Graph = std::vector<std::function<void()>>;
struct Stream { Context* context; Graph* capture; };
struct Launch { unsigned grid[3], block[3], shared_bytes; Stream* stream; };
struct Module { Context* context; void* library; unsigned shared_limit = 48 << 10; };

bool is_captured(Stream* stream) { return stream && stream->capture; }
Context* context_of(Stream* stream) { return stream ? stream->context : stack.back(); }

int enqueue(Stream* stream, std::function<void()> work) {
  if (!stack.back() || context_of(stream) != stack.back()) return INVALID_CONTEXT;
  if (is_captured(stream)) stream->capture->push_back(work);
  else work();
  return OK;
}

int allocate(void** address, size_t bytes, bool on_host) {
  if (!stack.back()) return INVALID_CONTEXT;
  *address = machine::allocate(bytes, on_host ? machine::HOST : stack.back()->device);
  return *address ? OK : OUT_OF_MEMORY;
}
}  // namespace

int enqueue_as_kernel(void* stream, double microseconds, std::function<void()> work) {
  auto entry = [](const void* work) { (*(const std::function<void()>*)work)(); };
  return enqueue((Stream*)stream, [=, context = stack.back()] {
    clock_time += microseconds;
    machine::run(entry, &work, context->device, 1, 1, 0);
  });
}

// Trailing parameters that make no difference here are left out.
extern "C" {
int cuInit() { return OK; }
int cuDriverGetVersion(int* version) { return *version = 13000, OK; }
int cuGetErrorString(int, const char** text) { return *text = "emulated driver error", OK; }
int cuGetErrorName(int, const char** text) { return *text = "EMULATED", OK; }
int cuDeviceGetCount(int* count) { return *count = 2, OK; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, ordinal < 2 ? OK : INVALID_VALUE; }
int cuDeviceGetName(char* name, int size, int device) { return snprintf(name, size, "Emulator %d", device), OK; }
int cuDeviceTotalMem_v2(size_t* bytes) { return *bytes = size_t(4) << 30, OK; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  auto [_, major, minor, shared_limit] = contexts[device];
  return *value = attribute == 75 ? major : attribute == 76 ? minor : attribute == 97 ? shared_limit : 1, OK;
}

int cuDevicePrimaryCtxRetain(Context** context, int device) { return *context = &contexts[device], OK; }
int cuDevicePrimaryCtxRelease_v2() { return OK; }
int cuCtxGetCurrent(Context** context) { return *context = stack.back(), OK; }
int cuCtxSetCurrent(Context* context) { return stack.back() = context, OK; }
int cuCtxPushCurrent_v2(Context* context) { return stack.push_back(context), OK; }
int cuCtxPopCurrent_v2(Context** context) { return *context = stack.back(), stack.pop_back(), OK; }
int cuCtxSynchronize() { return OK; }

int cuModuleLoadData(Module** module, const size_t* image) {
  // The descriptor stays open, so that no later module gets the same path.
  int file = memfd_create("kernel", MFD_CLOEXEC);
  if (write(file, image + 1, *image) < 0) return INVALID_IMAGE;
  *module = new Module{stack.back(), dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW)};
  return (*module)->library ? OK : (fprintf(stderr, "%s\n", dlerror()), INVALID_IMAGE);
}
int cuModuleGetFunction(Module** function, Module* module, const char* name) {
  return *function = module, dlsym(module->library, name) ? OK : INVALID_VALUE;
}
int cuFuncSetAttribute(Module* function, int, int bytes) {
  return function->shared_limit = bytes, bytes <= function->context->shared_limit ? OK : INVALID_VALUE;
}
int cuLaunchKernelEx(const Launch* launch, Module* function, char** parameters) {
  unsigned blocks = launch->grid[0], threads = launch->block[0], shared_bytes = launch->shared_bytes;
  auto constant = [&](const char* name) { return *(const unsigned*)dlsym(function->library, name); };
  if (function->context != stack.back()) return INVALID_CONTEXT;
  if (!blocks || !threads || threads > constant("max_threads") || shared_bytes > function->shared_limit)
    return INVALID_VALUE;
  std::vector<char> arguments(parameters[0], parameters[0] + constant("argument_bytes"));
  auto entry = (void (*)(const void*))dlsym(function->library, "entry");
  return enqueue(launch->stream, [=] {
    clock_time += 1 + blocks + shared_bytes / 1e3;
    machine::run(entry, arguments.data(), function->context->device, blocks, threads, shared_bytes);
  });
}

int cuStreamCreate(Stream** stream) { return *stream = new Stream{stack.back(), nullptr}, OK; }
int cuStreamDestroy_v2(Stream* stream) { return delete stream, OK; }
int cuStreamGetCtx(Stream* stream, Context** context) { return *context = context_of(stream), OK; }
int cuStreamSynchronize(Stream* stream) { return is_captured(stream) ? CAPTURE_UNSUPPORTED : OK; }
int cuStreamWaitEvent() { return OK; }
int cuEventCreate(double** event) { return *event = new double, OK; }
int cuEventDestroy_v2(double* event) { return delete event, OK; }
int cuEventRecord(double* event) { return *event = clock_time, OK; }
int cuEventElapsedTime(float* milliseconds, double* start, double* end) { return *milliseconds = (*end - *start) / 1e3, OK; }
int cuEventQuery() { return OK; }
int cuEventSynchronize() { return OK; }

int cuThreadExchangeStreamCaptureMode() { return OK; }
int cuStreamIsCapturing(Stream* stream, int* status) { return *status = is_captured(stream), OK; }
int cuStreamBeginCapture_v2(Stream* stream) { return stream->capture = new Graph, OK; }
int cuStreamEndCapture(Stream* stream, Graph** graph) { return *graph = stream->capture, stream->capture = nullptr, OK; }
int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph) { return *executable = new Graph(*graph), OK; }
int cuGraphDestroy(Graph* graph) { return delete graph, OK; }
int cuGraphExecDestroy(Graph* graph) { return delete graph, OK; }
int cuGraphLaunch(Graph* graph, Stream* stream) {
  return enqueue(stream, [=] { for (auto& work : *graph) work(); });
}

int cuMemHostAlloc(void** address, size_t bytes) { return allocate(address, bytes, true); }
int cuMemAllocAsync(void** address, size_t bytes) { return allocate(address, bytes, false); }
int cuMemPoolCreate(void** pool) { return *pool = contexts, OK; }
int cuMemPoolSetAttribute() { return OK; }
int cuMemAllocFromPoolAsync(void** address, size_t bytes) { return allocate(address, bytes, false); }
// Memory that a graph allocates is kept for all its launches.
int cuMemFreeAsync(void* address, Stream* stream) {
  if (address && !is_captured(stream)) machine::release(address);
  return OK;
}
int cuMemsetD8Async(void* to, unsigned char byte, size_t bytes, Stream* stream) {
  return enqueue(stream, [=] { memset(to, byte, bytes); });
}
int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return enqueue(stream, [=] { memcpy(to, from, bytes); });
}
int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return cuMemcpyHtoDAsync_v2(to, from, bytes, stream);
}
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return cuMemcpyHtoDAsync_v2(to, from, bytes, stream);
}
}
