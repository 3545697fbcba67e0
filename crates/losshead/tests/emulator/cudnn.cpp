// Stands in for cuDNN's CTC. It refuses the samples that the real one gets wrong, and like it leaves padded frames unwritten.
#include <algorithm>
#include <cmath>
#include <vector>

#include "library.h"
#include "machine.h"

namespace {
enum { OK = 0, BAD_PARAM = 2000, NOT_SUPPORTED = 3000, FAILED = 5000 };
struct Tensor { int is_f64, sizes[3], strides[3]; };
struct Loss { int longest; };
struct Handle { void* stream; };

double load(const Tensor& it, size_t first, size_t index) {
  return it.is_f64 ? *(double*)machine::global(first + 8 * index, 8) : *(float*)machine::global(first + 4 * index, 4);
}
void store(const Tensor& it, size_t first, size_t index, double x) {
  if (it.is_f64) *(double*)machine::global(first + 8 * index, 8) = x;
  else *(float*)machine::global(first + 4 * index, 4) = x;
}
double add(double a, double b) { return a == -INFINITY ? b : b == -INFINITY ? a : std::max(a, b) + log1p(exp(-fabs(a - b))); }

using Table = std::vector<std::vector<double>>;

// Log-probabilities of reaching each state, with that frame's emission.
Table forward(const Table& emissions, const std::vector<int>& states) {
  Table alpha(emissions.size(), std::vector<double>(states.size()));
  for (size_t t = 0; t < emissions.size(); t++)
    for (size_t s = 0; s < states.size(); s++) {
      double sum = t ? alpha[t - 1][s] : s < 2 ? 0 : -INFINITY;
      if (t && s) sum = add(sum, alpha[t - 1][s - 1]);
      if (t && s > 1 && states[s] != states[s - 2]) sum = add(sum, alpha[t - 1][s - 2]);
      alpha[t][s] = sum + emissions[t][states[s]];
    }
  return alpha;
}

void solve(const Tensor& it, size_t input, size_t costs, size_t gradient, int sample, int frames, std::vector<int> states) {
  int classes = it.sizes[2], count = states.size();
  auto at = [&](int t, int c) { return size_t(t) * it.strides[0] + size_t(sample) * it.strides[1] + c; };
  Table emissions(frames, std::vector<double>(classes));
  for (int t = 0; t < frames; t++) {
    double total = -INFINITY;
    for (int c = 0; c < classes; c++) total = add(total, emissions[t][c] = load(it, input, at(t, c)));
    for (double& x : emissions[t]) x -= total;
  }
  Table alpha = forward(emissions, states), beta = forward({emissions.rbegin(), emissions.rend()}, {states.rbegin(), states.rend()});
  double total = add(alpha.back()[count - 1], alpha.back()[count - 2]);
  store(it, costs, sample, -total);
  for (int t = 0; gradient && t < frames; t++) {
    std::vector<double> posteriors(classes);
    for (int s = 0; s < count; s++)
      if (alpha[t][s] > -INFINITY) posteriors[states[s]] += exp(alpha[t][s] + beta[frames - 1 - t][count - 1 - s] - emissions[t][states[s]] - total);
    for (int c = 0; c < classes; c++) store(it, gradient, at(t, c), exp(emissions[t][c]) - posteriors[c]);
  }
}
}  // namespace

extern "C" {
size_t cudnnGetVersion() { return 99900; }
const char* cudnnGetErrorString() { return "emulated cuDNN error"; }
int cudnnCreate(Handle** handle) { return *handle = new Handle{}, OK; }
int cudnnSetStream(Handle* handle, void* stream) { return handle->stream = stream, OK; }
int cudnnCreateTensorDescriptor(Tensor** it) { return *it = new Tensor{}, OK; }
int cudnnDestroyTensorDescriptor(Tensor* it) { return delete it, OK; }
int cudnnSetTensorNdDescriptor(Tensor* it, int type, int, const int* sizes, const int* strides) {
  *it = {type, {sizes[0], sizes[1], sizes[2]}, {strides[0], strides[1], strides[2]}};
  return *std::min_element(sizes, sizes + 3) > 0 && *std::min_element(strides, strides + 3) > 0 ? OK : BAD_PARAM;
}
int cudnnCreateCTCLossDescriptor(Loss** it) { return *it = new Loss{}, OK; }
int cudnnDestroyCTCLossDescriptor(Loss* it) { return delete it, OK; }
int cudnnSetCTCLossDescriptor_v9(Loss* it, int, int softmax, int, int longest) { return it->longest = longest, softmax ? OK : FAILED; }

int cudnnGetCTCLossWorkspaceSize(Handle*, const Tensor* it, const Tensor* gradient, const int*, const int* lengths, const int* frames,
                                 int nondeterministic, const Loss* loss, size_t* bytes) {
  *bytes = 0;
  for (int sample = 0; sample < it->sizes[1]; sample++) *bytes += (gradient ? 8 : 4) * lengths[sample] * frames[sample];
  return loss->longest > (!nondeterministic ? 255 : it->is_f64 ? 1024 : 2047) ? NOT_SUPPORTED : OK;
}

int cudnnCTCLoss(Handle* handle, const Tensor* it, size_t input, const int* labels, const int* lengths, const int* frames, size_t costs,
                 const Tensor* of_gradient, size_t gradient, int algorithm, const Loss* loss, size_t workspace, size_t bytes) {
  size_t needed;
  if (int status = cudnnGetCTCLossWorkspaceSize(handle, it, of_gradient, labels, lengths, frames, algorithm, loss, &needed)) return status;
  if (bytes < needed || !gradient != !of_gradient) return BAD_PARAM;
  for (int sample = 0; sample < it->sizes[1]; labels += lengths[sample++]) {
    std::vector<int> states{0};
    int least = lengths[sample];
    for (int at = 0; at < lengths[sample]; at++) {
      if (labels[at] < 1 || labels[at] >= it->sizes[2]) return FAILED;
      least += at && labels[at] == labels[at - 1];
      states.insert(states.end(), {labels[at], 0});
    }
    if (!least || least > frames[sample] || frames[sample] > it->sizes[0] || lengths[sample] > loss->longest) return FAILED;
    // It is by far the fastest on this clock, so that it wins wherever it may.
    int status = enqueue_as_kernel(handle->stream, 0, [=, it = *it, frames = frames[sample]] {
      *(char*)machine::global(workspace + bytes - 1, 1) = -1;
      solve(it, input, costs, gradient, sample, frames, states);
    });
    if (status) return status;
  }
  return OK;
}
}
