// Stands in for cuBLASLt: plain loops over checked memory, behind the rules of its manual.
#include <cstdint>
#include <cstring>
#include <map>
#include <tuple>
#include <vector>

#include "floats.h"
#include "library.h"
#include "machine.h"

namespace {
enum { OK = 0, INVALID_VALUE = 7, FAILED = 13, NOT_SUPPORTED = 15 };
enum { F32 = 0, F64 = 1, F16 = 2, BF16 = 14, FP8_E4M3 = 28, FP8_E5M2 = 29 };
enum { TRANS_A = 3, TRANS_B, EPILOGUE = 7, BIAS, BIAS_STRIDE = 10, A_SCALE = 17, B_SCALE, D_SCALE = 20, AMAX, BIAS_TYPE = 26, A_MODE = 31, B_MODE };
enum { BATCH = 5, STRIDE };
enum { MOST_WORKSPACE = 1, REDUCTIONS = 3, ALIGNMENT = 5 };
enum { SCALAR = 0, OUTER = 3, VECTOR_128, BLOCK_128 };
// With this many terms, two more algorithms are on offer, for the tuner to drop.
enum { FAULTY_TERMS = 1232, WRONG = 1, FAILING };
enum { RELU = 2, WITH_BIAS = 4, GELU = 32 };

struct Descriptor {
  int type;
  size_t rows, columns, leading;
  std::map<int, size_t> attributes;
  size_t operator[](int key) const { return attributes.count(key) ? attributes.at(key) : 0; }
};
using D = const Descriptor*;
struct Algorithm { size_t id, alignment[4], unused[3], workspace; int status, more[5]; };

size_t size_of(int type) { return type >= FP8_E4M3 ? 1 : type == F64 ? 8 : type == F32 ? 4 : 2; }
Format format_of(int type) { return type == F16 ? HALF : type == BF16 ? BRAIN : type == FP8_E4M3 ? E4M3 : E5M2; }
void* element(size_t first, int type, size_t index) { return machine::global(first + index * size_of(type), size_of(type)); }

double load(size_t first, int type, size_t index) {
  void* at = element(first, type, index);
  if (size_of(type) > 2) return type == F64 ? *(double*)at : *(float*)at;
  return format_of(type).widen(size_of(type) == 2 ? *(uint16_t*)at : *(uint8_t*)at);
}

void store(size_t first, int type, size_t index, double x) {
  void* at = element(first, type, index);
  if (type == F64) *(double*)at = x;
  else if (type == F32) *(float*)at = x;
  else if (size_of(type) == 2) *(uint16_t*)at = format_of(type).narrow(x);
  else *(uint8_t*)at = format_of(type).narrow(x);
}

double scale(size_t first, size_t mode, size_t rows, size_t k, size_t row, size_t term) {
  size_t blocks = ((k + 127) / 128 + 3) / 4 * 4, block = term / 128;
  if (!first) return 1;
  return load(first, F32, mode == SCALAR ? 0 : mode == OUTER ? row : mode == VECTOR_128 ? block * rows + row : row / 128 * blocks + block);
}

int bias_type(const Descriptor& op, D d) { return op.attributes.count(BIAS_TYPE) ? op[BIAS_TYPE] : d->type; }

int check(const Descriptor& op, D a, D b, D c, D d) {
  size_t m = d->rows, n = d->columns, k = op[TRANS_A] ? a->rows : a->columns;
  if ((op[TRANS_A] ? a->columns : a->rows) != m || (op[TRANS_B] ? b->rows : b->columns) != n ||
      (op[TRANS_B] ? b->columns : b->rows) != k || c->rows != m || c->columns != n || !m || !n || !k)
    return FAILED;
  bool fp8 = size_of(a->type) == 1, fp8_out = size_of(d->type) == 1;
  for (D it : {a, b, c, d}) {
    if (it->leading < it->rows || (*it)[BATCH] != (*d)[BATCH]) return FAILED;
    if (fp8 && (it->rows | it->leading | (*it)[STRIDE]) * size_of(it->type) % 16) return FAILED;
  }
  for (int pointer : {BIAS, A_SCALE, B_SCALE, D_SCALE, AMAX})
    if (op[pointer] % 16) return FAILED;
  if (!fp8_out && (op[D_SCALE] || op[AMAX] || c->type != d->type)) return FAILED;
  // A refusal that the manual does not foretell, so that plans must take another route.
  if (size_of(a->type) == 2 && d->type == F32 && op[EPILOGUE] != 1) return NOT_SUPPORTED;
  if (!fp8) return op[A_SCALE] || op[B_SCALE] || (d->type != a->type && d->type != F32) ? FAILED : OK;

  bool blocks = op[A_MODE] >= VECTOR_128;
  if (!op[TRANS_A] || op[TRANS_B] || (op[BIAS] && bias_type(op, d) != (c->type == F16 ? F16 : BF16))) return FAILED;
  if (blocks ? op[B_MODE] < VECTOR_128 || m % 4 || n % 4 : op[A_MODE] != op[B_MODE]) return FAILED;
  return (op[A_MODE] && (fp8_out || (*d)[BATCH] > 1)) || (fp8_out && size_of(c->type) != 2) ? FAILED : OK;
}

int create(Descriptor** made, Descriptor it) { return *made = new Descriptor(it), OK; }
int set(Descriptor* it, int key, const void* value, size_t bytes) { return memcpy(&(it->attributes[key] = 0), value, bytes), OK; }
}  // namespace

extern "C" {
size_t cublasLtGetVersion() { return 130000; }
const char* cublasLtGetStatusString() { return "emulated cuBLASLt error"; }
int cublasLtCreate(const void** handle) { return *handle = "", OK; }
int cublasLtMatmulDescCreate(Descriptor** it, int, int scale_type) { return create(it, {scale_type}); }
int cublasLtMatrixLayoutCreate(Descriptor** it, int type, size_t rows, size_t columns, size_t leading) { return create(it, {type, rows, columns, leading}); }
int cublasLtMatmulPreferenceCreate(Descriptor** it) { return create(it, {}); }
#define ATTRIBUTES(kind) \
  int kind##SetAttribute(Descriptor* it, int key, const void* value, size_t bytes) { return set(it, key, value, bytes); } \
  int kind##Destroy(Descriptor* it) { return delete it, OK; }
ATTRIBUTES(cublasLtMatmulDesc)
ATTRIBUTES(cublasLtMatrixLayout)
ATTRIBUTES(cublasLtMatmulPreference)

// The favourite claims a split sum and needs a workspace, and the other is faster.
int cublasLtMatmulAlgoGetHeuristic(void*, D op, D a, D b, D c, D d, D preference, int most, Algorithm* found, int* count) {
  const Descriptor& wish = *preference;
  if (wish[REDUCTIONS] != 2) return FAILED;
  *count = 0;
  for (size_t bytes : {1000, 0})
    if (bytes <= wish[MOST_WORKSPACE] && *count < most)
      found[(*count)++] = {bytes, {wish[ALIGNMENT], wish[ALIGNMENT + 1], wish[ALIGNMENT + 2], wish[ALIGNMENT + 3]}, {}, bytes};
  for (size_t id : {WRONG, FAILING})
    if (a->rows == FAULTY_TERMS && *count < most) found[(*count)++] = {id, {1, 1, 1, 1}};
  return check(*op, a, b, c, d);
}
int cublasLtMatmulAlgoConfigGetAttribute(const Algorithm* it, int key, int* value) { return *value = key == 0 ? it->id : key == 2 && it->workspace ? 2 : 0, OK; }

int cublasLtMatmul(void*, D operation, const void* alpha_at, size_t A, D a_at, size_t B, D b_at, const void* beta_at, size_t C, D c_at,
                   size_t out, D d_at, const Algorithm* algorithm, size_t workspace, size_t bytes, void* stream) {
  if (int status = check(*operation, a_at, b_at, c_at, d_at)) return status;
  auto [op, a, b, c, d] = std::tuple(*operation, *a_at, *b_at, *c_at, *d_at);
  auto factor = [&](const void* at) { return operation->type == F64 ? *(const double*)at : *(const float*)at; };
  double alpha = algorithm->id == WRONG ? 0 : factor(alpha_at), beta = factor(beta_at);
  const size_t* least = algorithm->alignment;
  if (algorithm->id == FAILING) return FAILED;
  if (A % least[0] || B % least[1] || C % least[2] || out % least[3] || workspace % 256 || (C == out && c_at != d_at)) return FAILED;

  return enqueue_as_kernel(stream, algorithm->id == WRONG ? 1 : bytes ? 300 : 200, [=, op = op, a = a, b = b, c = c, d = d] {
    for (size_t at = 0; at < bytes; at++) *(char*)machine::global(workspace + at, 1) = -1;
    size_t m = d.rows, n = d.columns, k = op[TRANS_A] ? a.rows : a.columns, epilogue = op[EPILOGUE];
    size_t a_row = op[TRANS_A] ? a.leading : 1, a_term = op[TRANS_A] ? 1 : a.leading, a_scale = op[A_SCALE], a_mode = op[A_MODE];
    size_t b_row = op[TRANS_B] ? 1 : b.leading, b_term = op[TRANS_B] ? b.leading : 1, b_scale = op[B_SCALE], b_mode = op[B_MODE];
    double amax = 0;
    for (size_t matrix = 0; matrix < (d[BATCH] ? d[BATCH] : 1); matrix++) {
      // Each factor is read once, since a checked access is slow.
      std::vector<double> left(m * k), right(n * k);
      for (size_t at = 0, first = matrix * a[STRIDE]; at < m * k; at++)
        left[at] = load(A, a.type, first + at / k * a_row + at % k * a_term) * scale(a_scale, a_mode, m, k, at / k, at % k);
      for (size_t at = 0, first = matrix * b[STRIDE]; at < n * k; at++)
        right[at] = load(B, b.type, first + at / k * b_row + at % k * b_term) * scale(b_scale, b_mode, n, k, at / k, at % k);
      for (size_t column = 0; column < n; column++)
        for (size_t row = 0; row < m; row++) {
          double x = 0;
          for (size_t term = 0; term < k; term++) x += left[row * k + term] * right[column * k + term];
          x *= alpha;
          // As seen on Hopper, two kinds of kernel round twice.
          auto rounded = [&] { return size_of(d.type) == 2 ? format_of(d.type).widen(format_of(d.type).narrow(x)) : x; };
          if (beta == 1 && C == out) x = rounded();
          if (beta) x += beta * load(C, c.type, matrix * c[STRIDE] + column * c.leading + row);
          if (size_of(a.type) == 2 && (A | B | out | (a.leading | b.leading | d.leading) * 2) % 16) x = rounded();
          if (epilogue & WITH_BIAS) x += load(op[BIAS], bias_type(op, &d), matrix * op[BIAS_STRIDE] + row);
          if (epilogue & RELU) x = x < 0 ? 0 : x;
          if (epilogue & GELU) x *= (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
          if (amax == amax && !(fabs(x) <= amax)) amax = fabs(x);
          store(out, d.type, matrix * d[STRIDE] + column * d.leading + row, x * scale(op[D_SCALE], SCALAR, 1, 1, 0, 0));
        }
    }
    if (op[AMAX]) store(op[AMAX], F32, 0, amax);
  });
}
}
