// The C ABI, but for training_api.h. native/abi.py mirrors it, and its callers check every
// argument.
#pragma once

#include <stdint.h>

#ifdef _WIN32
#define BITLEAN_API extern "C" __declspec(dllexport)
#else
#define BITLEAN_API extern "C" __attribute__((visibility("default")))
#endif

// Raise it, here and in abi.py, with any change to this file or to training_api.h.
enum { BITLEAN_ABI_VERSION = 14 };

enum BitleanIsa {
  BITLEAN_SCALAR,
  BITLEAN_AVX2,
  BITLEAN_AVXVNNI,
  BITLEAN_AVX512BW,
  BITLEAN_AVX512,
  BITLEAN_AVX512BF16,
  BITLEAN_AMX,
  BITLEAN_NEON_BASE,
  BITLEAN_NEON_DOT,
  BITLEAN_NEON
};
enum BitleanDtype { BITLEAN_FLOAT32, BITLEAN_BFLOAT16, BITLEAN_FLOAT16 };
enum BitleanStorage { BITLEAN_FLOAT, BITLEAN_BLOCKWISE, BITLEAN_TENSORWISE, BITLEAN_NIBBLE_PAIRS };
enum BitleanStatus {
  BITLEAN_OK,
  BITLEAN_OUT_OF_MEMORY,
  BITLEAN_THREADS_FAILED,
  BITLEAN_SUM_FAILED,
  BITLEAN_UNKNOWN_FORMAT
};

enum { BITLEAN_MAX_SLOTS = 3, BITLEAN_MAX_COEFFICIENTS = 8, BITLEAN_MAX_DIMS = 64 };

enum { BITLEAN_MAX_THREADS = 256 };  // of the pool, with the calling one

// The signature of torch_parallel_for, which lends torch's threads to its layers and optimizers.
typedef int32_t (*BitleanParallelFor)(int64_t begin, int64_t end, int64_t grain,
                                      void (*body)(int64_t begin, int64_t end, void* context),
                                      void* context);

struct BitleanRuntime {
  BitleanParallelFor parallel_for;
  int32_t threads;
  int32_t isa;
};

// The scalars of one optimizer step; `Update` in backends/step.py gives their meaning.
struct BitleanUpdate {
  int32_t rule;  // from bitlean_find_rule
  int32_t stochastic_rounding;
  uint32_t noise_phase;
  float grad_scale, l2, direction_decay, retention, rate;
  float coefficients[BITLEAN_MAX_COEFFICIENTS];
};

struct BitleanSlot {
  void* values;  // contiguous floats or codes
  void* grids;   // for codes: one per block, or one in all
};

// One parameter's step. Every field takes 64 bits, so that Python can fill in whole columns.
struct BitleanJob {
  const BitleanUpdate* update;
  const void* grad;
  const void* gate;  // optional, laid out as grad: an element is left alone where this is zero
  void* param;
  // Null if all is contiguous. Else ndim, then ndim sizes, param's strides and grad's strides.
  const int64_t* geometry;
  int64_t dtype;  // of grad, gate and param
  int64_t storage;
  int64_t seed;
  int64_t rows, row_length;  // no block crosses a row
  BitleanSlot slots[BITLEAN_MAX_SLOTS];
};
static_assert(sizeof(BitleanJob) == 16 * 8, "bitlean needs a 64-bit platform");

struct BitleanSquaredNorms {
  double param, direction;
};

enum BitleanCodes {
  BITLEAN_INT8,
  BITLEAN_NIBBLES,
  BITLEAN_E4M3,
  BITLEAN_E5M2,
  // In panels of bitlean_panel_width rows, the last filled up with zeros.
  BITLEAN_INT8_PANELS,                            // [panel][column / 4][row][4], each code plus 128
  BITLEAN_FLOAT_PANELS,                           // plus a BitleanDtype: [panel][column][row]
  BITLEAN_FLOAT_ROWS = BITLEAN_FLOAT_PANELS + 3,  // plus a BitleanDtype: plain floats
  BITLEAN_GROUPS = BITLEAN_FLOAT_ROWS + 3,
};

enum BitleanActivation {
  BITLEAN_IDENTITY,
  BITLEAN_GELU,
  BITLEAN_GELU_TANH,
  BITLEAN_RELU,
  BITLEAN_SILU
};

enum { BITLEAN_MAX_OUTLIERS = 8 };

// The Layout of formats/layouts.py. Such a weight's scales are float16.
struct BitleanGroups {
  int64_t bits, least, is_nonlinear, has_minimum, scale_codes, is_float4;
};

// Some rows of a quantized matrix, as formats/ describes it. Every field takes 64 bits.
struct BitleanWeight {
  int64_t kind;  // a BitleanCodes
  int64_t first_row, rows, stored_rows, columns;
  int64_t rotation;   // 1 if there is none
  int64_t has_signs;  // which precede the rotation
  int64_t run_norm;   // of int8 codes that multiply int8 inputs; 0 for float inputs
  int64_t block_shift;
  int64_t outlier_count;
  const void* codes;
  const float*
      scales;  // per row; for nibbles per block, or per 256 blocks if there are scale_codes
  const int32_t* outlier_columns;
  const float* outlier_values;  // [outlier_count][stored_rows]
  const float* table;
  const uint8_t* scale_codes;
  const float* scale_table;
  const float* scale_offset;
  BitleanGroups groups;
};

// A matrix whose rows are contiguous and follow each other.
struct BitleanRows {
  void* data;
  int64_t dtype, count;
};

struct BitleanLinear {
  BitleanWeight weight;
  const float* bias;  // optional
  int64_t slot;       // its place in each adapter of a batch, or 0 if it has none
};

enum { BITLEAN_MAX_PARTS = 3, BITLEAN_MAX_RANK = 512 };

// LoRA: some of a layer's outputs gain input * down * up. Rows of both are padded with zeros to a
// multiple of 32.
struct BitleanLowRank {
  int64_t rank, first_output, outputs;
  const float *down, *up;  // [input][rank] and [rank][output]
};

// What an adapter has for one layer: its parts, as far as they have a rank.
struct BitleanAdapted {
  BitleanLowRank parts[BITLEAN_MAX_PARTS];
};

// There is none without a gain. The bias is optional.
struct BitleanNorm {
  const float *gain, *bias;
};

// Of x + sublayer(x): on the sublayer's input, on its output, and on the sum.
struct BitleanNorms {
  BitleanNorm input, output, sum;
};

// The terms of a score that depend on the distance from query to key, -reach to reach.
struct BitleanRelative {
  int64_t reach, bucket_count;  // the buckets are a multiple of 32
  const float* bias;            // optional: [head][distance]
  const int32_t* buckets;       // optional: of each distance, never rising with it
  const float *keys, *queries;  // with buckets: [head][head_size][bucket]
};

// What only some language models' attention has. models/sublayers.py says what each is.
// All of it needs a cache.
struct BitleanAttentionExtras {
  int64_t has_gate, values_are_keys, shares_keys;
  BitleanNorm value_norm;
  const float* sinks;  // optional
  double growth;
  int64_t growth_length;
};

struct BitleanAttention {
  int64_t heads, kv_heads, head_size;
  int64_t before, after;  // how many keys a query sees on each side of its own
  int64_t rope;           // which of the batch's tables, or -1
  double divisor;         // of the scores
  BitleanNorm query_norm, key_norm;
  BitleanRelative relative;
  int64_t unturned;  // the elements at a head's end that RoPE leaves alone
  BitleanAttentionExtras extras;
};

enum { BITLEAN_MAX_TAPS = 8 };

// Causal, and of each channel alone. A gated one's input rows have three times the channels, a, b
// and c, and its output is b * convolution(a * c).
struct BitleanConvolution {
  int64_t channels, tap_count, is_gated, activation;
  const float *taps, *bias;  // [tap][channel]; the bias is optional
};

// The gated delta rule. A row of its input has the queries, the keys and the values.
struct BitleanDeltaRule {
  int64_t key_heads, value_heads, key_size, value_size;
};

// The sublayer's first layers give the convolution's input, the output's gate, and then for each
// value head the logit of its rate, and for each its step.
struct BitleanDeltaNet {
  BitleanDeltaRule rule;
  const float *decay_rates, *step_bias;  // the log of a decay is rate * softplus(step + bias)
  BitleanNorm norm;                      // of each head's output
};

// The sublayer's own layers, if it has any, are those of an MLP that all tokens take.
struct BitleanExperts {
  int64_t count, chosen, is_sigmoid, normalizes;
  double scale, limit, sharpness;     // with a limit, the activation is gpt-oss's
  BitleanLinear routers[2];           // the second is optional, and gates that MLP
  const float *choice_bias, *scales;  // optional: of each expert
  const BitleanLinear *gates, *ups, *downs;
  // Optional. The first two stand in for the norm of the sublayer's input.
  BitleanNorm router_input, input, output, shared_output;
};

enum BitleanSublayerKind {
  BITLEAN_ATTENTION,
  BITLEAN_CONVOLUTION,
  BITLEAN_DELTA_NET,
  BITLEAN_MLP,
  BITLEAN_EXPERTS,
  BITLEAN_LAYER_INPUT
};

enum { BITLEAN_MAX_FIRST_LINEARS = 4 };

// Under tensor parallelism a rank has some of the heads: the first layers have a share of the rows,
// and the last of the columns. Only attention and MLPs run so, or without a cache.
struct BitleanSublayer {
  int64_t kind;  // a BitleanSublayerKind, which says which of the last four fields hold
  BitleanNorms norms;
  double output_scale;
  // They take the input, as far as they have rows. An MLP has up, or the gate and then up.
  BitleanLinear first[BITLEAN_MAX_FIRST_LINEARS];
  BitleanLinear last;
  int64_t activation;
  BitleanAttention attention;
  BitleanConvolution convolution;  // of DeltaNet too
  BitleanDeltaNet delta_net;
  BitleanExperts experts;
};

// Its first sublayer mixes tokens, and the others do not.
struct BitleanBlock {
  const BitleanSublayer* sublayers;
  int64_t count;
  double scale;  // of its whole output
};

// Each block's own input for a token: (words + norm(projection(embedding))) * sqrt(1 / 2), with
// the words times the root of `size`, and the projection over that of the model's width.
struct BitleanLayerInputs {
  int64_t size;  // 0 if there are none
  BitleanWeight words;
  BitleanLinear projection;
  BitleanNorm norm;
};

struct BitleanModel {
  int64_t hidden;
  int64_t is_rms;  // of all norms
  double epsilon, embedding_scale;
  BitleanRows words, positions, types;  // the last two may have no rows
  BitleanWeight quantized_words;        // in place of `words`, if it has rows
  BitleanNorm embedding_norm, final_norm;
  const BitleanBlock* blocks;
  int64_t block_count;
  int64_t rank;
  // Optional: replaces the values by their sum over all ranks. Returns 0 if it has.
  int32_t (*sum_over_ranks)(float* values, int64_t count);
  BitleanLayerInputs layer_inputs;
};

enum BitleanPooling {
  BITLEAN_FIRST,
  BITLEAN_MAX,
  BITLEAN_MEAN,
  BITLEAN_MEAN_SQRT,
  BITLEAN_WEIGHTED_MEAN,
  BITLEAN_LAST
};

enum { BITLEAN_PAGE_TOKENS = 64 };

// Where a block keeps what it has seen: in each page of a pool, or in the state.
struct BitleanCachePlace {
  int64_t pool, offset;  // in bytes
  int64_t key_bytes;     // of a rounded key's element: 1 or 2
};

// What a batch's sequences have left so far: keys and values, in the layout of ops/cache.h, and
// recurrent state. Attention is causal, and a token's position is its place there.
struct BitleanCache {
  // Enough for each sequence's new tokens too. Those that lie before a window may be null.
  void* const* pages;
  const int64_t* first_pages;  // [sequence][pool]
  int64_t pools;
  void* const* states;              // of each sequence
  const BitleanCachePlace* places;  // of each block
  int64_t is_rounded;
};

// Sequences end to end, none of them empty.
struct BitleanBatch {
  const int32_t *words, *positions, *types;
  const int64_t* starts;  // count + 1 of them
  int64_t count;
  const float* const* ropes;  // each is [row][the cosines, then the sines]
  const int32_t* rope_rows;   // of each token
  // Without poolings the output has a row per token; with them, a row per sequence and pooling.
  const int32_t* poolings;
  int64_t pooling_count;
  int64_t unpooled;  // the tokens at the start of each sequence that pooling leaves out
  float* output;
  const BitleanCache* cache;  // optional
  // Optional, in place of poolings: the output is its logits for some last tokens of each sequence.
  const BitleanWeight* head;
  const int64_t* logit_starts;  // with a head: the first row of each sequence there, and the end
  // Optional: each token's adapter, which is an array by slot, or null.
  const BitleanAdapted* const* adapters;
};

BITLEAN_API int32_t bitlean_abi_version();
BITLEAN_API int32_t bitlean_supports_isa(int32_t isa);
// Whether the operating system lets this process use it. Ask before AMX's first use.
BITLEAN_API int32_t bitlean_request_isa(int32_t isa);
// Whether a few small GEMMs on it give the scalar kernels' results.
BITLEAN_API int32_t bitlean_check_isa(int32_t isa);
// Does about that many multiply-adds of int8, as fast as the processor can.
BITLEAN_API int32_t bitlean_run_at_peak(const BitleanRuntime* runtime, int64_t products);

// A BitleanParallelFor on the library's own threads, with one call of `body` for each index.
BITLEAN_API int32_t bitlean_pool_parallel_for(int64_t begin, int64_t end, int64_t grain,
                                              void (*body)(int64_t begin, int64_t end,
                                                           void* context),
                                              void* context);

// Whether `count` strings, each after its length in 8 bytes, lie within *bytes. If so, it sets
// *bytes to what they take, and unless `joined` is null copies them there, each followed by a zero.
BITLEAN_API int32_t bitlean_join_strings(const char* data, int64_t* bytes, int64_t count,
                                         char* joined);

// Returns -1 if the update rule has no kernel.
BITLEAN_API int32_t bitlean_find_rule(const char* name);

// Both return a BitleanStatus. Measuring changes nothing, and writes one result per job.
BITLEAN_API int32_t bitlean_optimizer_step(const BitleanRuntime* runtime, const BitleanJob* jobs,
                                           int64_t count);
BITLEAN_API int32_t bitlean_optimizer_measure(const BitleanRuntime* runtime, const BitleanJob* jobs,
                                              int64_t count, BitleanSquaredNorms* results);

// output = activation(input * weight^T + bias), where a bias, if any, has the input's dtype, as the
// output has.
BITLEAN_API int32_t bitlean_linear(const BitleanRuntime* runtime, const BitleanWeight* weight,
                                   const BitleanRows* input, const void* bias, int64_t activation,
                                   void* output);
// output = input * weight: the gradient of the above.
BITLEAN_API int32_t bitlean_linear_backward(const BitleanRuntime* runtime,
                                            const BitleanWeight* weight, const BitleanRows* input,
                                            void* output);
// The same two without an activation, and with both factors rounded to int8.
BITLEAN_API int32_t bitlean_rounded_linear(const BitleanRuntime* runtime,
                                           const BitleanWeight* weight, const BitleanRows* input,
                                           const void* bias, void* output);
BITLEAN_API int32_t bitlean_rounded_backward(const BitleanRuntime* runtime,
                                             const BitleanWeight* weight, const BitleanRows* input,
                                             void* output);
// output = grad^T * input, in int8. The input is a whole int8 matrix without outlier columns.
BITLEAN_API int32_t bitlean_weight_gradient(const BitleanRuntime* runtime,
                                            const BitleanWeight* input, const BitleanRows* grad,
                                            const BitleanRows* output);
// Fills in the codes, scales and outlier columns of a whole weight, in int8 or in the groups of
// int4, q4_0, q8_0 or q6_k. `importance` is optional, and for int4: what an error in each of the
// padded columns costs.
BITLEAN_API int32_t bitlean_quantize(const BitleanRuntime* runtime, const BitleanRows* source,
                                     const BitleanWeight* weight, const float* importance);
// Writes the floats that a weight stands for, row after row.
BITLEAN_API int32_t bitlean_dequantize(const BitleanRuntime* runtime, const BitleanWeight* weight,
                                       float* output);

BITLEAN_API int32_t bitlean_panel_width(const BitleanRuntime* runtime);
// Runs the model if *bytes of workspace are enough. If not, it sets *bytes to what is, and
// returns BITLEAN_OUT_OF_MEMORY.
BITLEAN_API int32_t bitlean_forward(const BitleanRuntime* runtime, const BitleanModel* model,
                                    const BitleanBatch* batch, void* workspace, int64_t* bytes);
