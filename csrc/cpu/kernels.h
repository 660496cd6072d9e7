// What the CPU kernels take, and the table through which one instruction set's copies are called.
//
// Arrays are contiguous and float32 unless typed otherwise. No output may overlap another array.
#pragma once

#include <cstdint>
#include <vector>

namespace vtgfast::cpu {

struct WordGate {
  int64_t batch, frame_count, word_count, width, word_width;  // B, T, N, D, Dq
  const float* frames;                                        // [B, T, D]
  const float* words;                                         // [B, N, Dq]
  const float* w_v;                                           // [D, D]
  const float* w_q;                                           // [D, Dq]
  const float* b;                                             // [D]
  const float* p;                                             // [D]
  const float* w_g;                                           // [D, Dq]
  const float* b_g;                                           // [D], or null
  const uint8_t* frame_mask;                                  // [B, T], or null
  const uint8_t* word_mask;                                   // [B, N], or null

  // Written by the forward pass for the backward one, real positions first. All null at inference.
  float* frame_terms;  // [B T, D]: w_v frame
  float* word_terms;   // [B N, 2 D]: w_q word + b, then w_g word
  float* attention;    // [B T, N]
};

// Each has the shape of its input, or is null if not wanted.
struct WordGateGradients {
  float *frames, *words, *w_v, *w_q, *b, *p, *w_g, *b_g;
};

// One layer. Arrays of two hold the forward direction, then the reverse one.
struct BiLstm {
  int64_t batch, frame_count, width, hidden;  // B, T, D, H
  const float* x;                             // [B, T, D]
  const int64_t* lengths;                     // [B], each in [0, T]; or null
  const float* w_ih[2];                       // [4 H, D], gates in the order i, f, g, o
  const float* w_hh[2];                       // [4 H, H]
  const float* b_ih[2];                       // [4 H]
  const float* b_hh[2];                       // [4 H]

  // With a `source`, x is [x_rows, D], and each frame is the row that it names. Otherwise x_rows is B T.
  const int64_t* source;  // [B, T], each in [0, x_rows); or null
  int64_t x_rows;

  // Written by the forward pass for the backward one, real frames first. All null at inference.
  float* gates[2];  // [B T, 4 H], after their sigmoid or tanh
  float* cells[2];  // [B T, H]
};

// The results; or their gradients, of which any may be null.
template <typename Float>
struct BiLstmResults {
  Float* output;  // [B, T, 2 H]
  Float* h_n;     // [2, B, H]
  Float* c_n;     // [2, B, H]
};

// Null if not wanted. Both biases have the same gradient.
struct BiLstmGradients {
  float *x, *w_ih[2], *w_hh[2], *bias[2];
};

struct SpanSearch {
  int64_t batch, frame_count;  // B, T
  const float* start;          // [B, T]
  const float* end;            // [B, T]
  const uint8_t* mask;         // [B, T], or null
  int64_t shortest, longest;   // bounds on e - s: 0 or 1, and at most T
};

// Each [B, k], where k is 1 for span_argmax.
struct Spans {
  int64_t* start;
  int64_t* end;
  float* score;
};

struct Suppression {
  int64_t batch, count;  // B, and M, which is under 2^30
  const float* windows;  // [B, M, 2]
  const float* scores;   // [B, M]
  const uint8_t* mask;   // [B, M], or null
  float iou;
  bool linear;
};

// The inputs of codebook_assign and soft_assign.
struct Codebook {
  int64_t batch, frame_count, width, code_count, code_width;  // B, T, D, K (under 2^30), C
  const float* z;                                             // [B, T, D]
  const float* codebook;                                      // [K, C]
  const float* weight;                                        // [D, C], or null if C is D
  const float* bias;                                          // [D], or null
  const uint8_t* mask;                                        // [B, T], or null

  // Written by the forward pass for the backward one. Null at inference.
  float* codes;  // [K, D]
};

// Each has the shape of its input, or is null if not wanted.
struct CodebookGradients {
  float *z, *codebook, *weight, *bias;
};

struct Assignment {
  int64_t* indices;  // [B, T]
  float* quantized;  // [B, T, D]
  float *codebook_loss, *commitment_loss;
  int64_t* counts;  // [K]
};

// Any may be null.
struct AssignmentGradients {
  const float *quantized, *codebook_loss, *commitment_loss;
};

constexpr int64_t kMostListed = 64;
constexpr int32_t kUnlisted = -1;

struct SoftAssign : Codebook {
  double temperature;

  // Written by the forward pass for the backward one: the codes that hold a frame's weight, if they are few.
  // All null at inference.
  int32_t* list_sizes;    // [B, T]: kUnlisted if they are many, and 0 in padding
  int32_t* listed_codes;  // [B, T, kMostListed]
  float* listed_weights;  // [B, T, kMostListed]
  // [B T, K], written for unlisted frames alone. If it is null, the backward pass computes it again.
  float* nearness;
};

// A pyramid stage's parameters; or their gradients, of which any may be null.
template <typename Float>
struct Stage {
  Float* conv_weight;                          // [D, D, 2]
  Float *conv_bias, *norm_weight, *norm_bias;  // [D]
};

struct ConvPyramid {
  int64_t batch, frame_count, width;       // B, T, D
  int64_t positions;                       // P: the levels' sizes together
  int64_t saved_positions;                 // S: each level's size times 2^depth - 1, together
  const float* x;                          // [B, T, D]
  const int64_t* lengths;                  // [B], each in [0, T]; or null
  std::vector<int64_t> depths;             // each level's number of stages
  std::vector<Stage<const float>> stages;  // level by level

  // Written by the forward pass for the backward one, stage by stage. Both null at inference.
  float* normalized;  // [B S, D]: LayerNorm's result before its weight and bias
  float* scales;      // [B S]: 1 / deviation
};

enum class FloatType { kFloat32, kFloat16, kBFloat16 };

struct NormedLinear {
  int64_t batch, frame_count, tokens, x_width, width, out_width;  // B, T, P, C, C + E, D
  const void* x;                                                  // [B, T, P, C], of `x_type`
  FloatType x_type;
  const float* weight;                   // [D, C + E]
  const float *norm_weight, *norm_bias;  // [C + E]
  const float* bias;                     // [D], or null
  const float* extra;                    // [B, T, E], or null if E is 0
  const uint8_t* keep;                   // [B, T, P, ceil((C + E) / 8)]: a bit a channel; or null
  const uint8_t* mask;                   // [B, T], or null
  bool relu;
  float keep_scale;
};

// Each has the shape of its input, or is null if not wanted.
struct NormedLinearGradients {
  float *weight, *x, *norm_weight, *norm_bias, *bias;
};

// out [rows, columns] = a b + bias, or out += a b. A transposed operand is stored with its axes swapped.
struct DenseProduct {
  int64_t rows, columns, depth;
  const float *a, *b, *bias;
  bool a_transposed, b_transposed, accumulate;
  float* out;
};

enum class MathFunction { kExp, kSigmoid, kTanh };

struct Kernels {
  void (*word_gate_forward)(const WordGate&, float* output, int threads);
  void (*word_gate_backward)(const WordGate&, const float* upstream, const WordGateGradients&, int threads);
  void (*bilstm_forward)(const BiLstm&, const BiLstmResults<float>&, int threads);
  void (*bilstm_backward)(const BiLstm&, const BiLstmResults<const float>& upstream, const BiLstmGradients&,
                          int threads);
  void (*span_argmax)(const SpanSearch&, const Spans&, int threads);
  // A span is dropped at an IoU of `nms_iou` or more, so anything above 1 drops none.
  void (*span_topk)(const SpanSearch&, int64_t k, float nms_iou, const Spans&, int threads);
  // `order` and `scores` are [B, M].
  void (*temporal_nms)(const Suppression&, int64_t* order, float* scores, int threads);
  void (*codebook_assign_forward)(const Codebook&, const Assignment&, int threads);
  // `indices` are the forward pass's, each in [-1, K).
  void (*codebook_assign_backward)(const Codebook&, const int64_t* indices,
                                   const AssignmentGradients& upstream, const CodebookGradients&,
                                   int threads);
  void (*soft_assign_forward)(const SoftAssign&, float* output, int threads);
  void (*soft_assign_backward)(const SoftAssign&, const float* upstream, const CodebookGradients&,
                               int threads);
  // `features` and `upstream` are [B, P, D], and `mask` is [B, P]. `grad_x` may be null.
  void (*conv_pyramid_forward)(const ConvPyramid&, float* features, uint8_t* mask, int threads);
  void (*conv_pyramid_backward)(const ConvPyramid&, const float* upstream, float* grad_x,
                                const Stage<float>* grad_stages, int threads);
  // `output` and `upstream` are [B, T, P, D].
  void (*normed_linear_forward)(const NormedLinear&, float* output, int threads);
  void (*normed_linear_backward)(const NormedLinear&, const float* upstream, const NormedLinearGradients&,
                                 int threads);

  // The shared parts by themselves, for tests and benchmarks.
  void (*dense_product)(const DenseProduct&, int threads);
  void (*apply_math)(MathFunction, const float* x, float* y, int64_t count);
  double (*multiply_add_burst)(int64_t rounds, int threads);  // returns the operations done
};

}  // namespace vtgfast::cpu
