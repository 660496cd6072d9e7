// Real points lie densely, with a row of zeros wherever two are no neighbours. A convolution of kernel 3 is
// then one matrix product, on rows three points long that overlap.
#include "cpu/real_rows.h"
#include "cpu/sample_groups.h"
#include "cpu/table.h"

namespace vtgfast::cpu::VTGFAST_TARGET {
namespace {

// A convolution's [outputs, width, 3] as [outputs, 3, width], or back.
void swap_last_axes(const float* source, int64_t count, int64_t rows, int64_t columns, float* target) {
  for (int64_t i = 0; i < count; ++i, source += rows * columns, target += rows * columns) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        target[column * rows + row] = source[row * columns + column];
      }
    }
  }
}

// The head on some samples.
class Group {
 public:
  Group(const ConvHead& op, Range samples, int threads)
      : op_(op),
        samples_(samples),
        threads_(threads),
        width_(op.width),
        first_(samples.begin * op.points),
        real_(op.mask ? op.mask + first_ : nullptr, samples.size(), op.points),
        rows_(real_.count()),
        slots_(lay_out()),
        slot_count_(rows_ ? slots_.back() + 3 : 1),
        memory_((2 * slot_count_ + 3 * (width_ + op.outputs)) * width_),
        x_(spaced(memory_.data(), width_)),
        hidden_(spaced(memory_.data() + slot_count_ * width_, width_)),
        hidden_weight_{memory_.data() + 2 * slot_count_ * width_, 3 * width_},
        output_weight_(hidden_weight_.from(width_)),
        saved_(points(op.hidden, width_)) {
    const ConstRows x = points(op.x, width_);
    for (int64_t row = 0; row < rows_; ++row) std::copy_n(x[row], width_, x_[row]);
    swap_last_axes(op.output_weight, op.outputs, width_, 3, output_weight_.data);
  }

  void forward(float* output) const {
    const int64_t width = width_;
    swap_last_axes(op_.hidden_weight, width, width, 3, hidden_weight_.data);
    gemm({rows_, width, 3 * width}, plain(windows(x_)), transposed(hidden_weight_),
         write_into(saved_, op_.hidden_bias), threads_);
    for_each_row([&](int64_t row) {
      const float* sums = saved_[row];
      float* hidden = hidden_[row];
      for_each_vector(width,
                      [=](int64_t c, int n) { store(hidden + c, larger(Vec{}, load(sums + c, n)), n); });
    });
    const Rows out = points(output, op_.outputs);
    for_each_row([&](int64_t row) {
      for (int64_t o = 0; o < op_.outputs; ++o) {
        out[row][o] = op_.output_bias[o] + dot(windows(hidden_)[row], output_weight_[o], 3 * width);
      }
    });
    zero_padding(output, op_.outputs);
  }

  // `grads` are those of the four weights, in the order of `ConvHead`.
  void backward(const float* upstream, float* grad_x, float* const* grads) const {
    const int64_t width = width_, outputs = op_.outputs, taps = 3 * outputs;
    const Scratch given_memory(slot_count_ * outputs), per_sample(samples_.size() * taps * width);
    const Rows given = spaced(given_memory.data(), outputs), grad = hidden_;
    const Rows tap_sums{per_sample.data(), taps * width};
    const ConstRows scattered = points(upstream, outputs);
    for (int64_t row = 0; row < rows_; ++row) std::copy_n(scattered[row], outputs, given[row]);
    write_column_sums(given, rows_, outputs, grads[3]);

    // A point is tap t of the output 1 - t places on.
    parallel_for(threads_for(8 * rows_ * taps * width, threads_), samples_.size(), [&](int64_t sample) {
      float* sums = tap_sums[sample];
      std::fill_n(sums, taps * width, 0.0f);
      for (int64_t row = real_.of(sample).begin; row < real_.of(sample).end; ++row) {
        const float *before_relu = saved_[row], *around = given[row], *weight = output_weight_.data;
        float* out = grad[row];
        for_each_vector(width, [=](int64_t c, int lanes) {
          const Vec hidden = larger(Vec{}, load(before_relu + c, lanes));
          Vec total{};
          for (int64_t o = 0; o < outputs; ++o) {
            for (int tap = 0; tap < 3; ++tap) {
              const float factor = around[(1 - tap) * outputs + o];
              const int64_t at = (3 * o + tap) * width + c;
              total += factor * load(weight + at, lanes);
              add_to(sums + at, factor * hidden, lanes);
            }
          }
          store(out + c, hidden <= 0 ? Vec{} : total, lanes);
        });
      }
    });
    write_column_sums(tap_sums, samples_.size(), taps * width, output_weight_.data);
    swap_last_axes(output_weight_.data, outputs, 3, width, grads[2]);

    write_column_sums(grad, rows_, width, grads[1]);
    gemm({width, 3 * width, rows_}, transposed(grad), plain(windows(x_)), write_into(hidden_weight_),
         threads_);
    swap_last_axes(hidden_weight_.data, width, 3, width, grads[0]);

    const Rows flipped{hidden_weight_.data, width};  // [3, outputs, inputs], the last tap first
    for (int tap = 0; tap < 3; ++tap) {
      float* target = flipped[(2 - tap) * width];
      for (int64_t at = 0; at < width * width; ++at) target[at] = op_.hidden_weight[3 * at + tap];
    }
    gemm({rows_, width, 3 * width}, plain(windows(grad)), plain(flipped), write_into(points(grad_x, width)),
         threads_);
    zero_padding(grad_x, width);
  }

 private:
  // The slot before each real point's. There is a gap at either end.
  std::vector<int64_t> lay_out() const {
    std::vector<int64_t> slots;
    slots.reserve(rows_);
    for (int64_t sample = 0, slot = -1; sample < samples_.size(); ++sample) {
      const uint8_t* mask = op_.mask ? op_.mask + first_ + sample * op_.points : nullptr;
      for (int64_t point = 0; point < op_.points; ++point) {
        if (mask && !mask[point]) continue;
        const bool follows =
            point && op_.levels[point] == op_.levels[point - 1] && (!mask || mask[point - 1]);
        slot += follows || slots.empty() ? 1 : 2;
        slots.push_back(slot);
      }
    }
    return slots;
  }

  // The real points' rows in `data`, whose gaps are zeroed.
  Rows spaced(float* data, int64_t width) const {
    std::fill_n(data, width, 0.0f);
    for (int64_t row = 0; row < rows_; ++row) {
      if (row + 1 < rows_ && slots_[row + 1] == slots_[row] + 1) continue;
      std::fill_n(data + (slots_[row] + 2) * width, width, 0.0f);
    }
    return {data + width, width, slots_.data()};
  }

  // Each point with its two neighbours.
  static Rows windows(Rows spaced) { return {spaced.data - spaced.stride, spaced.stride, spaced.index}; }

  template <typename Float>
  RowsOf<Float> points(Float* data, int64_t width) const {
    return real_.pick(data + first_ * width, width);
  }

  void zero_padding(float* data, int64_t width) const {
    for (int64_t i = 0; i < samples_.size(); ++i) real_.zero_padding(i, data + first_ * width, width);
  }

  template <typename Body>
  void for_each_row(const Body& body) const {
    const int threads = threads_for(16 * rows_ * width_, threads_);
    parallel_for(threads, threads, [&](int64_t task) {
      const Range own = share(rows_, threads, task);
      for (int64_t row = own.begin; row < own.end; ++row) body(row);
    });
  }

  const ConvHead& op_;
  Range samples_;
  int threads_;
  int64_t width_, first_;
  RealRows real_;
  int64_t rows_;
  std::vector<int64_t> slots_;
  int64_t slot_count_;
  Scratch memory_;
  Rows x_, hidden_, hidden_weight_, output_weight_, saved_;
};

}  // namespace

void conv_head_forward(const ConvHead& op, float* output, int threads) {
  SampleGroups(op.mask, op.batch, op.points, op.width, threads).run([&](Range samples, int own_threads) {
    Group(op, samples, own_threads).forward(output);
  });
}

void conv_head_backward(const ConvHead& op, const float* upstream, float* grad_x, float* const* grad_weights,
                        int threads) {
  const std::vector<int64_t> sizes{3 * op.width * op.width, op.width, 3 * op.outputs * op.width, op.outputs};
  SampleGroups(op.mask, op.batch, op.points, op.width, threads)
      .sum(grad_weights, sizes, [&](Range samples, int own_threads, float* const* grads) {
        Group(op, samples, own_threads).backward(upstream, grad_x, grads);
      });
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET
