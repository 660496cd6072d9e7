// A convolution of kernel 2 and stride 2 is a matrix product on pairs of neighbours, which lie side by side
// in memory. Each stage works on a list of only those rows that reach a real position of its level.
#include <vector>

#include "cpu/gemm.h"
#include "cpu/row_math.h"
#include "cpu/scratch.h"
#include "cpu/table.h"

namespace vtgfast::cpu::VTGFAST_TARGET {
namespace {

int64_t length_of(const ConvPyramid& op, int64_t sample) {
  return op.lengths ? op.lengths[sample] : op.frame_count;
}

struct Level {
  int64_t depth, size;
  int64_t first_position, first_stage, first_saved;  // among all levels'
  std::vector<int64_t> pairs;                        // the row of x at which each pair starts
  std::vector<int64_t> outputs;                      // the real rows of the features

  int64_t rows(int64_t stage) const { return static_cast<int64_t>(pairs.size()) >> stage; }
  int64_t saved(int64_t stage) const { return first_saved + 2 * rows(0) - (2 * rows(0) >> stage); }
};

std::vector<Level> list_levels(const ConvPyramid& op) {
  std::vector<Level> levels;
  int64_t position = 0, stage = 0, saved = 0;
  for (const int64_t depth : op.depths) {
    Level level{depth, op.frame_count >> depth, position, stage, saved, {}, {}};
    for (int64_t sample = 0; depth > 0 && sample < op.batch; ++sample) {
      const int64_t real = length_of(op, sample) >> depth;
      for (int64_t t = 0; t < real << depth; t += 2) level.pairs.push_back(sample * op.frame_count + t);
      for (int64_t j = 0; j < real; ++j) level.outputs.push_back(sample * op.positions + position + j);
    }
    position += level.size, stage += depth;
    saved += static_cast<int64_t>(level.outputs.size()) * ((int64_t{1} << depth) - 1);
    levels.push_back(std::move(level));
  }
  return levels;
}

// Rows of a weight go from [D, 2] to [2, D], the order of a pair of neighbours; and back.
void separate_taps(const Element* weight, int64_t rows, int64_t width, float* __restrict taps) {
  for (int64_t row = 0; row < rows; ++row, weight += 2 * width, taps += 2 * width) {
    for (int64_t d = 0; d < width; ++d)
      taps[d] = to_float(weight[2 * d]), taps[width + d] = to_float(weight[2 * d + 1]);
  }
}

void interleave_taps(const float* taps, int64_t rows, int64_t width, float* __restrict weight) {
  for (int64_t row = 0; row < rows; ++row, weight += 2 * width, taps += 2 * width) {
    for (int64_t d = 0; d < width; ++d) weight[2 * d] = taps[d], weight[2 * d + 1] = taps[width + d];
  }
}

// Calls `body(channels)` on each thread's share of a weight, which is whole panels.
template <typename Body>
void share_channels(int64_t count, int threads, const Body& body) {
  threads = threads_for(count * count * kPackingInRows, threads);
  parallel_for(threads, threads, [&](int64_t task) {
    if (const Range own = share(count, threads, task, kPanelWidth); own.size() > 0) body(own);
  });
}

// Every stage's convolution as a [2 D, D] matrix, from pairs to channels.
class Convolutions {
 public:
  Convolutions(const ConvPyramid& op, int threads)
      : width_(op.width), floats_(Panels::floats(2 * width_, width_)), packed_(op.stages.size() * floats_) {
    const int64_t panels = divide_up(width_, kPanelWidth), tasks = op.stages.size() * panels;
    parallel_for(threads_for(op.stages.size() * floats_ * kPackingInRows, threads), tasks, [&](int64_t task) {
      const int64_t stage = task / panels;
      const Range own = share(width_, panels, task % panels, kPanelWidth);
      const Scratch taps(kPanelWidth * 2 * width_);
      separate_taps(op.stages[stage].conv_weight + own.begin * 2 * width_, own.size(), width_, taps.data());
      (*this)[stage].slice(own).pack(transposed({taps.data(), 2 * width_}));
    });
  }

  Panels operator[](int64_t stage) const { return {packed_.data() + stage * floats_, 2 * width_, width_}; }

 private:
  int64_t width_, floats_;
  Scratch packed_;
};

// [D, 2 D], from channels to pairs.
void pack_backward(const Element* weight, const Panels& panels, int threads) {
  const int64_t width = panels.depth;
  const Scratch memory(2 * width * width);
  const Rows taps{memory.data(), 2 * width};
  share_channels(width, threads, [&](Range own) {
    separate_taps(weight + own.begin * 2 * width, own.size(), width, taps[own.begin]);
  });
  share_channels(2 * width, threads,
                 [&](Range own) { panels.slice(own).pack(plain(taps.from(0, own.begin))); });
}

VTGFAST_INLINE Vec relu(Vec x) { return larger(Vec{}, x); }
VTGFAST_INLINE Vec through_relu(Vec input, Vec grad) { return input <= 0 ? Vec{} : grad; }

VTGFAST_INLINE Vec affine(const Stage<const Element>& stage, Vec normalized, int64_t d, int lanes) {
  return normalized * load(stage.norm_weight + d, lanes) + load(stage.norm_bias + d, lanes);
}

// LayerNorm and ReLU. `normalized` may be null. Returns 1 / deviation.
VTGFAST_INLINE float normalize(const Stage<const Element> stage, const float* row, int64_t width,
                               float* normalized, Element* out) {
  const Moments moments = moments_of(row, width);
  for_each_vector(width, [=](int64_t d, int lanes) {
    const Vec unit = (load(row + d, lanes) - moments.mean) * moments.scale;
    if (normalized) store(normalized + d, unit, lanes);
    store(out + d, relu(affine(stage, unit, d, lanes)), lanes);
  });
  return moments.scale;
}

// Some of a level's outputs. One task takes them through all its stages, so that they stay in cache.
struct Part {
  const Level* level;
  Range outputs;

  Range rows(int64_t stage) const {
    const int64_t shift = level->depth - 1 - stage;
    return {outputs.begin << shift, outputs.end << shift};
  }
  int64_t all_rows() const { return 2 * rows(0).size() - outputs.size(); }
};

// Largest first. A short level stays whole, so that only one core has to hold its weights.
std::vector<Part> list_parts(const std::vector<Level>& levels, int64_t all_rows, int threads) {
  std::vector<Part> parts;
  for (const Level& level : levels) {
    const int64_t count = level.outputs.size();
    if (count == 0) continue;
    const int64_t most =
        std::clamp<int64_t>(2 * Chunks::kMostRows >> (level.depth - 1), 1, Chunks::kMostRows);
    const int64_t by_threads =
        (2 * Part{&level, {0, count}}.all_rows() * threads + all_rows) / (2 * all_rows);
    const int64_t pieces = std::max(divide_up(count, most), by_threads);
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const Range own = share(count, pieces, piece, most < 4 * Chunks::kUnit ? 1 : Chunks::kUnit);
      if (own.size() > 0) parts.push_back({&level, own});
    }
  }
  std::stable_sort(parts.begin(), parts.end(),
                   [](const Part& a, const Part& b) { return a.all_rows() > b.all_rows(); });
  return parts;
}

void run_part(const ConvPyramid& op, const Convolutions& convolutions, const Part& part, Element* features) {
  const Level& level = *part.level;
  const int64_t width = op.width, stride = odd_stride(width);
  const Scratch sums(part.rows(0).size() * stride), inner(part.rows(0).size() * width);
  ConstElementRows pairs{op.x, width, level.pairs.data() + part.rows(0).begin};
  for (int64_t number = 0; number < level.depth; ++number) {
    const Stage<const Element> stage = op.stages[level.first_stage + number];
    const Range own = part.rows(number);
    multiply_into(pairs, own.size(), convolutions[level.first_stage + number],
                  write_into({sums.data(), stride}, widened(stage.conv_bias, width).data()));
    const ElementRows out = number + 1 < level.depth
                                ? ElementRows{inner.as<Element>(), width}
                                : ElementRows{features, width, &level.outputs[own.begin]};
    for (int64_t row = 0; row < own.size(); ++row) {
      const int64_t saved = level.saved(number) + own.begin + row;
      float* normalized = op.normalized ? op.normalized + saved * width : nullptr;
      const float scale = normalize(stage, sums.data() + row * stride, width, normalized, out[row]);
      if (op.scales) op.scales[saved] = scale;
    }
    pairs = {out.data, 2 * width};
  }
}

// One sample's mask, its padding, and the levels that have no stage.
void fill_sample(const ConvPyramid& op, const std::vector<Level>& levels, int64_t sample, Element* features,
                 uint8_t* mask) {
  const int64_t width = op.width;
  for (const Level& level : levels) {
    const int64_t real = length_of(op, sample) >> level.depth;
    const int64_t first = sample * op.positions + level.first_position;
    Element* out = features + first * width;
    for (int64_t j = 0; j < level.size; ++j) mask[first + j] = j < real;
    zero_row(out + real * width, (level.size - real) * width);
    if (level.depth > 0) continue;
    const Element* x = op.x + sample * op.frame_count * width;
    for_each_vector(real * width,
                    [=](int64_t at, int lanes) { store(out + at, relu(load(x + at, lanes)), lanes); });
  }
}

// From the gradient of one row of a stage's output to that of its convolution; `out` may be `grad`. Adds to
// `sums`, the gradients of conv_bias, norm_weight and norm_bias.
VTGFAST_INLINE void normalize_back(const Stage<const Element> stage, const float* normalized, float scale,
                                   const Element* grad, int64_t width, Element* out, Rows sums) {
  float *const conv_bias = sums[0], *const norm_weight = sums[1], *const norm_bias = sums[2];
  Vec total{}, along{};
  for_each_vector(width, [&](int64_t d, int lanes) {
    const Vec unit = load(normalized + d, lanes);
    const Vec passed = through_relu(affine(stage, unit, d, lanes), load(grad + d, lanes));
    add_to(norm_weight + d, passed * unit);
    add_to(norm_bias + d, passed);
    const Vec grad_unit = passed * load(stage.norm_weight + d, lanes);
    total += grad_unit;
    along += grad_unit * unit;
  });
  const float mean = sum_of(total) / width, slope = sum_of(along) / width;
  for_each_vector(width, [=](int64_t d, int lanes) {
    const Vec unit = load(normalized + d, lanes);
    const Vec passed = through_relu(affine(stage, unit, d, lanes), load(grad + d, lanes));
    const Vec result = (passed * load(stage.norm_weight + d, lanes) - mean - slope * unit) * scale;
    store(out + d, result, lanes);
    add_to(conv_bias + d, result);
  });
}

void activate(const Stage<const Element> stage, const float* normalized, int64_t width, Element* out) {
  for_each_vector(width, [=](int64_t d, int lanes) {
    store(out + d, relu(affine(stage, load(normalized + d, lanes), d, lanes)), lanes);
  });
}

// Where one stage's backward pass reads and writes.
struct StageFlow {
  ConstElementRows grad_output;
  ElementRows grad_convolved;  // may be `grad_output`
  ElementRows grad_pairs;      // added to in the first stage, and written in the others; null if not wanted
  ElementRows pairs;           // where a later stage rebuilds its input
};

void differentiate_stage(const ConvPyramid& op, const Level& level, int64_t number, const StageFlow& flow,
                         const Stage<float>& grads, int threads) {
  const int64_t width = op.width, rows = level.rows(number), stride = round_up(width, kLineFloats);
  const Stage<const Element>* stage = &op.stages[level.first_stage + number];
  const Scratch packed(Panels::floats(width, 2 * width));
  const Panels weight{packed.data(), width, 2 * width};
  if (flow.grad_pairs.data) pack_backward(stage->conv_weight, weight, threads);

  const Chunks chunks(rows, 2 * width * width, threads);
  const Scratch per_task(chunks.count * 3 * stride);
  const Rows sums{per_task.data(), 3 * stride};
  parallel_for(chunks.threads, chunks.count, [&, width](int64_t task) {
    const Range own = chunks[task];
    std::fill_n(sums[task], 3 * stride, 0.0f);
    for (int64_t row = own.begin; row < own.end; ++row) {
      const int64_t saved = level.saved(number) + row;
      normalize_back(*stage, op.normalized + saved * width, op.scales[saved], flow.grad_output[row], width,
                     flow.grad_convolved[row], {sums[task], stride});
    }
    if (flow.grad_pairs.data) {
      const ElementRows target = flow.grad_pairs.from(own.begin);
      multiply_into(flow.grad_convolved.from(own.begin), own.size(), weight,
                    number == 0 ? add_into(target) : write_into(target));
    }
    for (int64_t row = 2 * own.begin; number > 0 && grads.conv_weight && row < 2 * own.end; ++row) {
      activate(stage[-1], op.normalized + (level.saved(number - 1) + row) * width, width,
               flow.pairs.data + row * width);
    }
  });
  write_column_sums(sums, chunks.count, width, grads.conv_bias);
  write_column_sums(sums.from(0, stride), chunks.count, width, grads.norm_weight);
  write_column_sums(sums.from(0, 2 * stride), chunks.count, width, grads.norm_bias);

  if (!grads.conv_weight) return;
  const ConstElementRows pairs = number > 0 ? flow.pairs : ConstElementRows{op.x, width, level.pairs.data()};
  const Scratch memory(2 * width * width);
  const Rows taps{memory.data(), 2 * width};
  gemm({width, 2 * width, rows}, transposed(flow.grad_convolved), plain(pairs), write_into(taps), threads);
  share_channels(width, threads, [&](Range own) {
    interleave_taps(taps[own.begin], own.size(), width, grads.conv_weight + own.begin * 2 * width);
  });
}

}  // namespace

void conv_pyramid_forward(const ConvPyramid& op, Element* features, uint8_t* mask, int threads) {
  const int64_t width = op.width;
  const std::vector<Level> levels = list_levels(op);
  prefer_huge_pages(features, op.batch * op.positions * width);
  if (op.normalized) prefer_huge_pages(op.normalized, op.batch * op.saved_positions * width);

  const auto convolutions =
      prepare<Convolutions>(op, {width, static_cast<int64_t>(op.stages.size())}, threads);

  const int64_t all_rows = levels.empty() ? 0 : levels.back().saved(levels.back().depth);
  threads = threads_for((2 * all_rows * width + op.batch * op.frame_count * kLanes) * width, threads);
  const std::vector<Part> parts = list_parts(levels, all_rows, threads);
  const int64_t count = parts.size();
  parallel_for(threads, count + op.batch, [&](int64_t task) {
    task < count ? run_part(op, *convolutions, parts[task], features)
                 : fill_sample(op, levels, task - count, features, mask);
  });
}

void conv_pyramid_backward(const ConvPyramid& op, const Element* upstream, Element* grad_x,
                           const Stage<float>* grad_stages, int threads) {
  const int64_t width = op.width, floats = op.frame_count * width;
  const std::vector<Level> levels = list_levels(op);
  if (grad_x) {
    prefer_huge_pages(grad_x, op.batch * floats);
    parallel_for(threads_for(op.batch * floats * kLanes, threads), op.batch, [&](int64_t sample) {
      const Element* x = op.x + sample * floats;
      Element* out = grad_x + sample * floats;
      zero_row(out, floats);
      for (const Level& level : levels) {
        if (level.depth > 0) continue;
        const Element* grad = upstream + (sample * op.positions + level.first_position) * width;
        for_each_vector(length_of(op, sample) * width, [=](int64_t at, int lanes) {
          add_to(out + at, through_relu(load(x + at, lanes), load(grad + at, lanes)), lanes);
        });
      }
    });
  }

  for (const Level& level : levels) {
    const Scratch even(level.rows(0) * width), odd(level.rows(1) * width), rebuilt(level.rows(0) * width);
    for (int64_t number = level.depth - 1; number >= 0; --number) {
      const ElementRows own{(number % 2 ? odd : even).as<Element>(), width};
      const StageFlow flow{
          number + 1 < level.depth ? own : ConstElementRows{upstream, width, level.outputs.data()},
          own,
          number > 0 ? ElementRows{(number % 2 ? even : odd).as<Element>(), 2 * width}
                     : ElementRows{grad_x, width, level.pairs.data()},
          {rebuilt.as<Element>(), 2 * width}};
      differentiate_stage(op, level, number, flow, grad_stages[level.first_stage + number], threads);
    }
  }
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET
