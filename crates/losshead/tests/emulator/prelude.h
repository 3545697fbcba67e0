// CUDA's built-ins and our PTX opcodes, for a kernel that is compiled as plain C++.
#include <cmath>
#include <cstring>

#include "floats.h"
#include "machine.h"

#define __device__
#define __global__
#define __grid_constant__
#define __shared__
#define __align__(bytes)
#define __launch_bounds__(...)

namespace kernel {
using machine::blockIdx, machine::threadIdx, machine::WARP;
using std::exp, std::fabs, std::fma, std::log, std::rint, std::tanh;

// As on the GPU, a NaN loses.
template <class T> T max(T a, T b) { return a > b || b != b ? a : b; }
template <class T> T min(T a, T b) { return a < b || b != b ? a : b; }

inline unsigned lane() { return threadIdx.x % WARP; }
inline void __syncthreads() { machine::sync_block(); }
inline void __syncwarp() { machine::exchange(0); }
inline unsigned __activemask() { return ~0u; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }

inline bool __any_sync(unsigned, bool mine) {
  const unsigned* votes = machine::exchange(mine);
  for (unsigned other = 0; other < WARP; other++) mine |= votes[other];
  return mine;
}

// Opcodes take their inputs, then their outputs. Names leave out the width of an access.
template <class... T> void read(const void* from, T&... to) {
  ((memcpy(&to, from, sizeof to), from = (const char*)from + sizeof to), ...);
}
template <class... T> void write(void* to, T... from) {
  ((memcpy(to, &from, sizeof from), to = (char*)to + sizeof from), ...);
}
using Address = unsigned long long;
template <class... T> void ld_global(Address at, T&... to) { read(machine::global(at, (sizeof to + ...)), to...); }
template <class... T> void ld_shared(Address at, T&... to) { read(machine::shared(at, (sizeof to + ...)), to...); }
template <class... T> void ld_volatile_global(Address at, T&... to) { machine::poll(), ld_global(at, to...); }
template <class... T> void st_global(Address at, T... x) { write(machine::global(at, (sizeof x + ...)), x...); }
template <class... T> void st_shared(Address at, T... x) { write(machine::shared(at, (sizeof x + ...)), x...); }
template <class... T> void st_volatile_global(Address at, T... x) { st_global(at, x...); }
template <class T> void red_global_add(Address at, T x) { *(T*)machine::global(at, sizeof x) += x; }
template <class T> void red_shared_add(Address at, T x) { *(T*)machine::shared(at, sizeof x) += x; }
inline void atom_global_add(Address at, unsigned x, unsigned& old) { ld_global(at, old), red_global_add(at, x); }
inline void atom_global_max(Address at, unsigned x, unsigned& old) { ld_global(at, old), st_global(at, max(old, x)); }
inline void ld_global_s8(Address at, unsigned& y) { y = *(signed char*)machine::global(at, 1); }
inline void st_global_s8(Address at, unsigned x) { st_global(at, char(x)); }
char losshead_shared[1];
inline void mov(unsigned& shared_memory) { shared_memory = machine::SHARED_BASE; }
inline void atom_global_or(Address at, unsigned x, unsigned& old) { ld_global(at, old), st_global(at, old | x); }
inline void atom_shared_or(Address at, unsigned x, unsigned& old) { ld_shared(at, old), st_shared(at, old | x); }
inline void setp_lt_f32(float a, float b, unsigned sum, unsigned addend, unsigned& y) { y = sum + (a < b) * addend; }
inline void setp_lt_f64(double a, double b, unsigned sum, unsigned addend, unsigned& y) { y = sum + (a < b) * addend; }
template <class T> void setp_ne(unsigned condition, T a, T b, T& y) { y = condition ? max(a, b) : a; }
inline void fma_rn_sat_f32(float x, float a, float b, float& y) { y = min(max(fma(x, a, b), 0.0f), 1.0f); }
inline void prefetch_global_L2(Address at) { machine::global(at, 1); }
inline void barrier_sync(unsigned threads) { machine::sync_some(threads); }
inline void fence_acq_rel_gpu() {}
inline void fence_acq_rel_sys() {}
inline void griddepcontrol_launch_dependents() {}
inline void griddepcontrol_wait() {}

inline void ex2_approx_ftz_f32(float x, float& y) { y = x < -126 ? 0 : exp2f(x); }
inline void cvt_f32_f16(unsigned short x, float& y) { y = HALF.widen(x); }
inline void cvt_rn_f16_f32(float x, unsigned short& y) { y = HALF.narrow(x); }
inline void cvt_rn_f16x2_f32(float high, float low, unsigned& y) { y = HALF.narrow(high) << 16 | HALF.narrow(low); }
inline void cvt_rn_bf16x2_f32(float high, float low, unsigned& y) { y = BRAIN.narrow(high) << 16 | BRAIN.narrow(low); }
inline void cvt_rn_satfinite_e4m3x2_f32(float high, float low, unsigned short& y) { y = E4M3.narrow(high) << 8 | E4M3.narrow(low); }
inline void cvt_rn_satfinite_e5m2x2_f32(float high, float low, unsigned short& y) { y = E5M2.narrow(high) << 8 | E5M2.narrow(low); }

inline void shfl_sync_idx(unsigned x, unsigned from, unsigned& y) { y = machine::exchange(x)[from < WARP ? from : lane()]; }
inline void shfl_sync_up(unsigned x, unsigned by, unsigned& y) { shfl_sync_idx(x, lane() - by, y); }
inline void shfl_sync_down(unsigned x, unsigned by, unsigned& y) { shfl_sync_idx(x, lane() + by, y); }
inline void shfl_sync_bfly(unsigned x, unsigned bits, unsigned& y) { shfl_sync_idx(x, lane() ^ bits, y); }
}  // namespace kernel
