// The linear layer's input is made a chunk of rows at a time, in cache, and made again for the backward pass.
#include <vector>

#include "cpu/gemm.h"
#include "cpu/halves.h"
#include "cpu/row_math.h"
#include "cpu/table.h"

namespace vtgfast::cpu::VTGFAST_TARGET {
namespace {

constexpr int64_t kBackwardRows = 2 * Chunks::kMostRows;  // the depth of the weight's gradient

// Lists the tokens of real frames, and writes zeros over the others' rows of `padded`.
std::vector<int64_t> real_tokens(const NormedLinear& op, Element* padded, int64_t width) {
  std::vector<int64_t> tokens;
  for (int64_t frame = 0; frame < op.batch * op.frame_count; ++frame) {
    if (!op.mask || op.mask[frame]) {
      for (int64_t token = 0; token < op.tokens; ++token) tokens.push_back(frame * op.tokens + token);
    } else if (padded) {
      zero_row(padded + frame * op.tokens * width, op.tokens * width);
    }
  }
  return tokens;
}

// Equal blocks, of about the depth at which a panel fills half of L1; or one, where each would round the
// sums.
int64_t block_depth(int64_t depth) { return kIsFloat32 ? divide_up(depth, divide_up(depth, 320)) : depth; }

void read_x(const NormedLinear& op, int64_t token, float* row) {
  widen_row(op.x, op.x_type, token * op.x_width, op.x_width, row);
}

// Writes a token, its extra channels included, at mean 0 and variance 1. Returns 1 / deviation.
float standardize(const NormedLinear& op, int64_t token, float* row) {
  const int64_t extra = op.width - op.x_width;
  read_x(op, token, row);
  if (op.relu) {
    for_each_vector(op.x_width, [=](int64_t c, int) { store(row + c, larger(Vec{}, load(row + c))); });
  }
  std::copy_n(op.extra + token / op.tokens * extra, extra, row + op.x_width);
  const Moments moments = moments_of(row, op.width);
  for_each_vector(op.width, [=](int64_t c, int lanes) {
    store(row + c, (load(row + c, lanes) - moments.mean) * moments.scale);
  });
  return moments.scale;
}

// One token's dropout.
class Dropout {
 public:
  Dropout(const NormedLinear& op, int64_t token)
      : bits_(op.keep ? op.keep + token * divide_up(op.width, 8) : nullptr), scale_(op.keep_scale) {}

  VTGFAST_INLINE Vec operator()(Vec x, int64_t c, int lanes) const {
    if (!bits_) return x;
    const int32_t bits = (bits_[c >> 3] >> (c & 7)) | (lanes > 8 ? bits_[(c >> 3) + 1] << 8 : 0);
    return (bits & ((Ints{} + 1) << lane_numbers())) != 0 ? x * scale_ : Vec{};
  }

 private:
  const uint8_t* bits_;
  float scale_;
};

// From a standardized token to what the linear layer reads.
void activate(const NormedLinear& op, int64_t token, const float* unit, Element* out) {
  const Dropout dropout(op, token);
  const Element *gain = op.norm_weight, *shift = op.norm_bias;
  for_each_vector(op.width, [=](int64_t c, int lanes) {
    store(out + c, dropout(load(unit + c) * load(gain + c, lanes) + load(shift + c, lanes), c, lanes));
  });
}

// Adds to the gradients of the norm's weight and bias, and turns `grad` into that of the standardized token.
void through_activation(const NormedLinear& op, int64_t token, const float* unit, float* grad,
                        float* grad_gain, float* grad_shift) {
  const Dropout dropout(op, token);
  const Element* gain = op.norm_weight;
  for_each_vector(op.width, [=](int64_t c, int lanes) {
    const Vec passed = dropout(load(grad + c, lanes), c, lanes);
    add_to(grad_gain + c, passed * load(unit + c));
    add_to(grad_shift + c, passed);
    store(grad + c, passed * load(gain + c, lanes));
  });
}

// `spare` is a row to work in.
void write_grad_x(const NormedLinear& op, int64_t token, const float* unit, float scale, const float* grad,
                  float* spare, Element* out) {
  const float mean = sum_over(op.width, [=](int64_t c, int) { return load(grad + c); }) / op.width;
  const float slope = dot(grad, unit, op.width) / op.width;
  const bool relu = op.relu;
  if (relu) read_x(op, token, spare);
  for_each_vector(op.x_width, [=](int64_t c, int lanes) {
    const Vec result = (load(grad + c) - mean - slope * load(unit + c)) * scale;
    store(out + c, relu ? (load(spare + c) <= 0 ? Vec{} : result) : result, lanes);
  });
}

// Turns `products`, upstream's with the standardized tokens, into the weight's gradient. Adds to the norm's.
void unfold(const NormedLinear& op, Rows products, const float* grad_bias, float* grad_gain,
            float* grad_shift) {
  const Element *gain = op.norm_weight, *shift = op.norm_bias;
  for (int64_t row = 0; row < op.out_width; ++row) {
    const Element* weight = op.weight + row * op.width;
    for_each_vector(op.width, [=, own = products[row], total = grad_bias[row]](int64_t c, int lanes) {
      const Vec product = load(own + c, lanes), factor = load(weight + c, lanes);
      add_to(grad_gain + c, product * factor, lanes);
      add_to(grad_shift + c, total * factor, lanes);
      store(own + c, product * load(gain + c, lanes) + total * load(shift + c, lanes), lanes);
    });
  }
}

}  // namespace

void normed_linear_forward(const NormedLinear& op, Element* output, int threads) {
  const int64_t stride = odd_stride(op.width);
  prefer_huge_pages(output, op.batch * op.frame_count * op.tokens * op.out_width);
  const std::vector<int64_t> tokens = real_tokens(op, output, op.out_width);
  const PackedMatrix weight(transposed({op.weight, op.width}), op.width, op.out_width, threads,
                            block_depth(op.width));
  const std::vector<float> bias = widened(op.bias, op.out_width);
  const Chunks chunks(tokens.size(), op.width * op.out_width, threads);
  parallel_for(chunks.threads, chunks.count, [&](int64_t task) {
    const Range own = chunks[task];
    const Scratch memory(own.size() * stride), unit(stride);
    const ElementRows inputs{memory.as<Element>(), stride},
        out{output, op.out_width, tokens.data() + own.begin};
    for (int64_t row = 0; row < own.size(); ++row) {
      standardize(op, out.index[row], unit.data());
      activate(op, out.index[row], unit.data(), inputs[row]);
    }
    weight.multiply(inputs, own.size(), write_into(out, bias.data()));
  });
}

void normed_linear_backward(const NormedLinear& op, const Element* upstream,
                            const NormedLinearGradients& grads, int threads) {
  const int64_t width = op.width, out_width = op.out_width, stride = odd_stride(width);
  if (grads.x) prefer_huge_pages(grads.x, op.batch * op.frame_count * op.tokens * op.x_width);
  const std::vector<int64_t> tokens = real_tokens(op, grads.x, op.x_width);
  const int64_t count = tokens.size();
  // With no dropout, one product gives every parameter's gradient: upstream's with the standardized tokens.
  const bool folded = !op.keep && !grads.x, weight_sums = grads.weight || folded;
  const bool through_weight = !folded && (grads.x || grads.norm_weight || grads.norm_bias);
  const PackedMatrix weight(plain({op.weight, width}), through_weight ? out_width : 0, width, threads,
                            block_depth(out_width));

  // Each task keeps its own sums: the norm's weight and bias, the bias, then the weight's rows.
  const int64_t tasks = std::clamp<int64_t>(count / Chunks::kMostRows, 1, threads);
  const int64_t at_bias = 2 * stride, at_weight = at_bias + odd_stride(out_width);
  const int64_t floats = at_weight + (weight_sums ? out_width * stride : 0);
  const Scratch per_task(tasks * floats);
  const Rows sums{per_task.data(), floats};
  parallel_for(threads, tasks, [&](int64_t task) {
    const Range own = share(count, tasks, task);
    const Scratch memory(2 * kBackwardRows * stride);
    const Rows units{memory.data(), stride}, work = units.from(kBackwardRows);
    const ElementRows inputs{reinterpret_cast<Element*>(work.data), stride};
    float scales[kBackwardRows];
    std::fill_n(sums[task], floats, 0.0f);
    for (int64_t first = own.begin; first < own.end; first += kBackwardRows) {
      const int64_t rows = std::min(kBackwardRows, own.end - first), *const token = &tokens[first];
      const ConstElementRows given{upstream, out_width, token};
      for (int64_t row = 0; row < rows; ++row) {
        float* unit = units[folded ? 0 : row];
        scales[row] = standardize(op, token[row], unit);
        if (folded) scale_row(unit, width, 1, inputs[row]);
        if (grads.weight && !folded) activate(op, token[row], unit, inputs[row]);
      }
      add_column_sums(given, rows, out_width, sums[task] + at_bias);
      if (weight_sums) {
        const Destination out = add_into({sums[task] + at_weight, stride});
        gemm({out_width, width, rows}, transposed(given), plain(inputs), out, 1);
      }
      if (!through_weight) continue;
      weight.multiply(given, rows, write_into(work));
      const Scratch spare(stride);
      for (int64_t row = 0; row < rows; ++row) {
        through_activation(op, token[row], units[row], work[row], sums[task], sums[task] + stride);
        if (!grads.x) continue;
        Element* out = grads.x + token[row] * op.x_width;
        write_grad_x(op, token[row], units[row], scales[row], work[row], spare.data(), out);
      }
    }
    if (folded)
      unfold(op, {sums[task] + at_weight, stride}, sums[task] + at_bias, sums[task], sums[task] + stride);
  });
  write_column_sums(sums, tasks, width, grads.norm_weight);
  write_column_sums(sums.from(0, stride), tasks, width, grads.norm_bias);
  write_column_sums(sums.from(0, at_bias), tasks, out_width, grads.bias);
  for (int64_t row = 0; grads.weight && row < out_width; ++row) {
    write_column_sums(sums.from(0, at_weight + row * stride), tasks, width, grads.weight + row * width);
  }
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET
