// The part of the C ABI that serves training. native/training_abi.py mirrors it.
// Activations are float32 rows that follow each other.
#pragma once

#include "api.h"

// A dtype for activations that are kept for the backward pass, in the layout of quant/kept.h.
enum { BITLEAN_KEPT_INT8 = 3, BITLEAN_KEPT_BLOCK_BYTES = 160 };

// Whether an element is dropped depends only on the seed and on its place.
struct BitleanDropout {
  double probability;  // below 1
  int64_t seed;
};

// Rounds a matrix, or its transpose, into int8 panels with rows and columns to match.
struct BitleanPacking {
  const BitleanWeight* parts;  // whose rows follow each other; float rows, or of any stored format
  int64_t count, is_transposed;
  BitleanWeight target;  // its outlier columns are given, and all else is filled in
  float* absmaxes;       // optional, if transposed: of each of the source's columns
};

// output = input * weight^T + bias, or with `adds`, output += that.
struct BitleanGemm {
  BitleanLinear linear;
  BitleanRows input;
  int64_t adds;
  float* output;
};

// weight = grad^T * input, in int8, and bias = the sum of grad's rows.
struct BitleanWeightGradient {
  const float *grad, *input;
  int64_t rows, outputs, inputs, adds;
  float *weight, *bias;  // the bias is optional, and is never added to
};

// LoRA: some outputs gain scale * dropout(input) * down^T * up^T.
struct BitleanAdapter {
  int64_t rank, first_output, outputs;
  int64_t low_stride;  // the rank, up to a multiple of 16
  double scale;
  BitleanDropout dropout;
  const float *down, *up;
  // With a row for each of the input's, and the scale. Forward writes one, and backward the other.
  float *low, *of_low;
  float *of_down, *of_up;
};

// Forward it adds to `output`. Backward that holds a gradient, and `input` is added to. For the
// adapters' own gradients, `input` is the layer's again.
struct BitleanAdapterPass {
  const BitleanAdapter* adapters;
  int64_t count, rows, inputs, outputs, is_backward;
  float *input, *output;
};

// sum = residual + dropout(input), and output = norm(sum). All but the input are optional.
struct BitleanNormPass {
  int64_t width, is_rms;
  double epsilon;
  BitleanNorm norm;
  BitleanDropout dropout;
  BitleanRows input, kept;  // `kept` gets the sum
  const float* residual;
  float *sum, *output;
};

// From the output's `grad` and the kept sum. `other` is a further gradient of the sum.
struct BitleanNormGradient {
  BitleanNormPass pass;
  const float *grad, *other;
  float *sum, *input, *gain, *bias;  // all optional; `sum` may be `grad` or `other`
};

// output = dropout(activation(input)), where a gated row's second half multiplies its first.
// Backward, with a `grad`: the input is read from `kept`, and its gradient takes its place.
struct BitleanActivationPass {
  int64_t inner, is_gated, activation;
  BitleanDropout dropout;
  BitleanRows kept;       // its data is optional forward
  float *input, *output;  // the output is optional backward
  const float* grad;
};

// Forward: from `qkv`, which it keeps and uses up, to `context`.
// Backward: from `kept` and the gradient in `context`, to that in `qkv`.
struct BitleanAttentionPass {
  BitleanAttention attention;
  int64_t is_rounded;  // factors may be rounded to bfloat16
  double epsilon;      // of the RMS norms of queries and keys
  BitleanDropout dropout;
  const int64_t* starts;
  int64_t count;
  const int32_t* positions;
  const float* rope;
  BitleanRows kept;  // its data is optional forward
  float *qkv, *context;
  // Backward, if there are such terms. The last three must be zero, and are added to.
  float* norm_gains;                          // [query or key][head_size]
  float* by_distance;                         // [sequence][head][distance]
  float *queries_by_bucket, *keys_by_bucket;  // [token][head][bucket]
};

// Forward: from `input` to `output`. Backward: from `input` and the gradient in `output`.
struct BitleanConvolutionPass {
  BitleanConvolution convolution;
  const int64_t* starts;
  int64_t count;
  const float* input;
  float* output;
  float *of_input, *of_taps, *of_bias;  // backward
};

// The same. `gates` has for each value head its rate, and then for each the log of its decay.
struct BitleanDeltaPass {
  BitleanDeltaRule rule;
  const int64_t* starts;
  int64_t count;
  const float *input, *gates;
  float* output;
  float*
      errors;  // as `output`: each value, less what the state had for its key. Backward reads it.
  float *of_input, *of_gates;  // backward
};

// Replaces each row of logits by its softmax, but by zero at its label.
struct BitleanCrossEntropy {
  float* logits;
  const int64_t* labels;
  int64_t rows, width;
  float* losses;
};

struct BitleanChecksum {
  const void* data;
  int64_t bytes;
  uint64_t* result;
};

// Each returns a BitleanStatus.
#define BITLEAN_TRAINING_KERNELS(X)               \
  X(checksum, BitleanChecksum)                    \
  X(pack_panels, BitleanPacking)                  \
  X(packed_gemm, BitleanGemm)                     \
  X(gradient_of_weight, BitleanWeightGradient)    \
  X(through_adapters, BitleanAdapterPass)         \
  X(gradient_of_adapters, BitleanAdapterPass)     \
  X(norm_forward, BitleanNormPass)                \
  X(norm_backward, BitleanNormGradient)           \
  X(activation_pass, BitleanActivationPass)       \
  X(attention_forward, BitleanAttentionPass)      \
  X(attention_backward, BitleanAttentionPass)     \
  X(convolution_forward, BitleanConvolutionPass)  \
  X(convolution_backward, BitleanConvolutionPass) \
  X(delta_forward, BitleanDeltaPass)              \
  X(delta_backward, BitleanDeltaPass)             \
  X(cross_entropy, BitleanCrossEntropy)

#define BITLEAN_DECLARE(name, Job) \
  BITLEAN_API int32_t bitlean_##name(const BitleanRuntime* runtime, const Job* job);
BITLEAN_TRAINING_KERNELS(BITLEAN_DECLARE)
#undef BITLEAN_DECLARE
