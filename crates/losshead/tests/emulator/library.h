// What the stand-ins for NVIDIA's libraries need from the driver's.
#pragma once
#include <functional>

// Queues work as a kernel of one thread, so that its accesses are checked. Events see it take this long.
int enqueue_as_kernel(void* stream, double microseconds, std::function<void()> work);
