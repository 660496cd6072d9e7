// Samples are ranked longest first, and step s holds the s-th frame that each direction visits in every
// sample that is long enough. So a step is always the first few ranks, in both directions, and no padding is
// touched.
//
// Steps are taken in chunks that stay in cache. All threads share a chunk's large products. Its recurrence is
// cut by direction and by sample, so that no step waits at a barrier.
#include <numeric>
#include <optional>
#include <vector>

#include "cpu/gemm.h"
#include "cpu/row_math.h"
#include "cpu/scratch.h"
#include "cpu/table.h"
#include "cpu/vector_math.h"

namespace vtgfast::cpu::VTGFAST_TARGET {
namespace {

// Enough rows to pay for fetching w_ih again for each chunk.
constexpr int64_t kChunkRows = 768;

// A "row" is one real frame; rows are numbered by step, then by rank.
class Schedule {
 public:
  Schedule(const BiLstm& op, int all_threads) : op_(op), samples_(op.batch), starts_{0} {
    std::iota(samples_.begin(), samples_.end(), 0);
    std::stable_sort(samples_.begin(), samples_.end(),
                     [&](int64_t a, int64_t b) { return length(a) > length(b); });
    for (int64_t step = 0, active = op.batch;; ++step) {
      while (active > 0 && length(samples_[active - 1]) <= step) --active;
      if (active == 0) break;
      starts_.push_back(starts_.back() + active);
    }
    for (std::vector<int64_t>& frames : frames_) frames.reserve(rows());
    for (int64_t step = 0; step < steps(); ++step) {
      for (int64_t rank = 0; rank < active(step); ++rank) {
        const int64_t first = sample(rank) * op.frame_count;
        frames_[0].push_back(first + step);
        frames_[1].push_back(first + length(sample(rank)) - 1 - step);
      }
    }

    const int64_t rows_wanted = divide_up(rows(), std::max<int64_t>(1, divide_up(rows(), kChunkRows)));
    for (int64_t first = 0, step = 1; step <= steps(); ++step) {
      if (step < steps() && row(step) - row(first) < rows_wanted) continue;
      chunks.push_back({first, step});
      chunk_rows = std::max(chunk_rows, row(step) - row(first));
      first = step;
    }
    threads = threads_for(8 * (rows() + 6) * op.hidden * (op.hidden + kLanes), all_threads);
    groups = std::max<int64_t>(1, std::min<int64_t>(threads / 2, active(0)));
  }

  int64_t steps() const { return static_cast<int64_t>(starts_.size()) - 1; }
  int64_t rows() const { return starts_.back(); }
  int64_t row(int64_t step) const { return starts_[step]; }
  int64_t active(int64_t step) const { return step < steps() ? row(step + 1) - row(step) : 0; }
  int64_t sample(int64_t rank) const { return samples_[rank]; }
  int64_t length(int64_t sample) const { return op_.lengths ? op_.lengths[sample] : op_.frame_count; }

  // Group g has the ranks g, g + groups and so on, which gives each group long samples and short ones.
  int64_t members(int64_t step, int64_t group) const { return divide_up(active(step) - group, groups); }

  int64_t frame(int64_t direction, int64_t row) const { return frames_[direction][row]; }

  // A [B, T, stride] array in the order of one direction's rows.
  template <typename Float>
  RowsOf<Float> pick(int64_t direction, Float* data, int64_t stride) const {
    return {data, stride, frames_[direction].data()};
  }

  std::vector<Range> chunks;  // of steps
  int64_t chunk_rows = 0, groups;
  int threads;

 private:
  const BiLstm& op_;
  std::vector<int64_t> samples_, starts_, frames_[2];
};

// The rows of x that real frames show, where a `source` may name a row many times. Each is multiplied by w_ih
// once, and the backward pass sums the gradients of its frames' gates before it multiplies those.
class SharedRows {
 public:
  SharedRows(const BiLstm& op, const Schedule& schedule)
      : op_(op), places_(op.batch * op.frame_count), stride_(odd_stride(8 * op.hidden)) {
    std::vector<int64_t> place_of(op.x_rows, -1);
    for (int64_t sample = 0; sample < op.batch; ++sample) {
      const int64_t first = sample * op.frame_count;
      for (int64_t frame = first; frame < first + schedule.length(sample); ++frame) {
        int64_t& place = place_of[op.source[frame]];
        if (place < 0) {
          place = count();
          rows_.push_back(op.source[frame]);
        }
        places_[frame] = place;
      }
    }
    memory_.emplace(count() * stride_ + 8 * op.hidden);
    prefer_huge_pages(memory_->data(), count() * stride_);
  }

  int64_t count() const { return static_cast<int64_t>(rows_.size()); }

  // The shared rows of an array that has the shape of x.
  template <typename Float>
  RowsOf<Float> pick(Float* data) const {
    return {data, op_.width, rows_.data()};
  }

  // What x adds to the gates, or the gradient of that, for each shared row; and the same for each frame.
  Rows gates(int64_t direction) const { return {memory_->data() + direction * 4 * op_.hidden, stride_}; }
  Rows gates_by_frame(int64_t direction) const { return {gates(direction).data, stride_, places_.data()}; }

  void clear() const { std::fill_n(memory_->data(), count() * stride_, 0.0f); }

 private:
  const BiLstm& op_;
  std::vector<int64_t> rows_, places_;
  int64_t stride_;
  std::optional<Scratch> memory_;
};

// w_hh of both directions: transposed for the forward pass, as it is for the backward one.
class RecurrentWeights {
 public:
  RecurrentWeights(const BiLstm& op, bool forward, int threads)
      : depth_(forward ? op.hidden : 4 * op.hidden),
        columns_(forward ? 4 * op.hidden : op.hidden),
        memory_(2 * Panels::floats(depth_, columns_)) {
    const int64_t parts = divide_up(threads, 2);
    parallel_for(threads, 2 * parts, [&](int64_t task) {
      const Range columns = share(columns_, parts, task / 2, kPanelWidth);
      const Operand source{{op.w_hh[task % 2], op.hidden}, forward};
      if (columns.size()) (*this)[task % 2].slice(columns).pack(source.from(0, columns.begin));
    });
  }

  Panels operator[](int64_t direction) const {
    return {memory_.data() + direction * Panels::floats(depth_, columns_), depth_, columns_};
  }

 private:
  int64_t depth_, columns_;
  Scratch memory_;
};

// What x adds to one direction's gates.
struct Projection {
  Projection(const BiLstm& op, int direction, int threads)
      : weight(transposed({op.w_ih[direction], op.width}), op.width, 4 * op.hidden,
               op.prepared || (!op.source && op.x_rows > kChunkRows), threads),
        bias(widened(op.b_ih[direction], 4 * op.hidden)) {
    add_row(op.b_hh[direction], 4 * op.hidden, bias.data());
  }

  Weight weight;
  std::vector<float> bias;
};

struct Weights {
  Weights(const BiLstm& op, int threads)
      : inputs{{op, 0, threads}, {op, 1, threads}}, w_hh(op, true, threads) {}

  Projection inputs[2];
  RecurrentWeights w_hh;
};

// h and c, or their gradients, by direction and rank.
class States {
 public:
  // From [2, B, H] arrays; a null one gives zeros.
  States(const BiLstm& op, const Schedule& schedule, const Element* first_h, const Element* first_c)
      : batch_(op.batch),
        hidden_(op.hidden),
        stride_(round_up(op.hidden, 16)),
        memory_(4 * batch_ * stride_) {
    std::fill_n(memory_.data(), 4 * batch_ * stride_, 0.0f);
    for_each(schedule, [&](float* h, float* c, int64_t offset) {
      if (first_h) copy_row(first_h + offset, hidden_, h);
      if (first_c) copy_row(first_c + offset, hidden_, c);
    });
  }

  // Rows take whole cache lines, since neighbours belong to different threads.
  Rows h(int64_t direction) const { return {memory_.data() + direction * batch_ * stride_, stride_}; }
  Rows c(int64_t direction) const { return h(2 + direction); }

  template <typename Float>
  void write(const Schedule& schedule, Float* last_h, Float* last_c) const {
    for_each(schedule, [&](const float* h, const float* c, int64_t offset) {
      if (last_h) copy_row(h, hidden_, last_h + offset);
      if (last_c) copy_row(c, hidden_, last_c + offset);
    });
  }

 private:
  // Calls `visit(h, c, offset)` for each state, with its offset in a [2, B, H] array.
  template <typename Visit>
  void for_each(const Schedule& schedule, const Visit& visit) const {
    for (int64_t direction = 0; direction < 2; ++direction) {
      for (int64_t rank = 0; rank < batch_; ++rank) {
        visit(h(direction)[rank], c(direction)[rank], (direction * batch_ + schedule.sample(rank)) * hidden_);
      }
    }
  }

  int64_t batch_, hidden_, stride_;
  Scratch memory_;
};

template <typename Float>
RowsOf<Float> every(int64_t interval, RowsOf<Float> rows) {
  return {rows.data, rows.stride * interval};
}

// Turns one row of `gates` into activations, and advances h and c. Short loops, since the processor overlaps
// more of their long chains than it would in one.
void advance_cell(int64_t hidden, float* gates, float* h, float* c) {
  float *const i = gates, *const f = i + hidden, *const g = f + hidden, *const o = g + hidden;
  for_each_vector(2 * hidden,
                  [&](int64_t j, int lanes) { store(i + j, sigmoid(load(i + j, lanes)), lanes); });
  for_each_vector(hidden, [&](int64_t j, int lanes) { store(o + j, sigmoid(load(o + j, lanes)), lanes); });
  for_each_vector(hidden, [&](int64_t j, int lanes) {
    const Vec candidate = tanh(load(g + j, lanes));
    store(g + j, candidate, lanes);
    store(c + j, load(f + j, lanes) * load(c + j) + load(i + j, lanes) * candidate);
  });
  for_each_vector(hidden,
                  [&](int64_t j, int lanes) { store(h + j, load(o + j, lanes) * tanh(load(c + j))); });
}

// From the gradients of one row's h and c to those of its gates' inputs, and of the c before it.
void differentiate_cell(int64_t hidden, const float* gates, const float* c, const float* previous_c,
                        const Element* grad_output, const float* grad_h, float* grad_c, Element* grad_gates) {
  for_each_vector(hidden, [&](int64_t j, int lanes) {
    const Vec i = load(gates + j, lanes), f = load(gates + hidden + j, lanes);
    const Vec g = load(gates + 2 * hidden + j, lanes), o = load(gates + 3 * hidden + j, lanes);
    const Vec squashed = tanh(load(c + j, lanes));
    const Vec before = load(previous_c + j, lanes);
    const Vec from_h = (grad_output ? load(grad_h + j) + load(grad_output + j, lanes) : load(grad_h + j)) * o;
    const Vec from_c = load(grad_c + j) + from_h * (1.0f - squashed * squashed);
    store(grad_gates + j, from_c * g * (i * (1.0f - i)), lanes);
    store(grad_gates + hidden + j, from_c * (before * (f * (1.0f - f))), lanes);
    store(grad_gates + 2 * hidden + j, from_c * i * (1.0f - g * g), lanes);
    store(grad_gates + 3 * hidden + j, from_h * squashed * (1.0f - o), lanes);
    store(grad_c + j, from_c * f);
  });
}

// h = o tanh(c) of a saved row. The output is not kept, since the caller may change it.
void recover_h(const BiLstm& op, int64_t direction, int64_t row, Element* h) {
  const float *o = op.gates[direction] + (4 * row + 3) * op.hidden,
              *c = op.cells[direction] + row * op.hidden;
  for_each_vector(op.hidden, [&](int64_t j, int lanes) {
    store(h + j, load(o + j, lanes) * tanh(load(c + j, lanes)), lanes);
  });
}

void zero_padding(const BiLstm& op, const Schedule& schedule, Element* data, int64_t width, int threads) {
  const int64_t padding = op.batch * op.frame_count - schedule.rows();
  parallel_for(threads_for(8 * padding * width, threads), op.batch, [&](int64_t sample) {
    const int64_t length = schedule.length(sample);
    zero_row(data + (sample * op.frame_count + length) * width, (op.frame_count - length) * width);
  });
}

}  // namespace

void bilstm_forward(const BiLstm& op, const BiLstmResults<Element>& results, int threads) {
  const int64_t hidden = op.hidden, gate_count = 4 * hidden;
  const bool training = op.gates[0] != nullptr;
  const Schedule schedule(op, threads);
  const auto weights = prepare<Weights>(op, {op.width, hidden}, schedule.threads);
  const States states(op, schedule, op.h_0, op.c_0);
  const Scratch unsaved(training ? 0 : 2 * schedule.chunk_rows * gate_count);
  for (int direction = 0; direction < 2; ++direction) {
    if (training) prefer_huge_pages(op.gates[direction], schedule.rows() * gate_count);
    if (training) prefer_huge_pages(op.cells[direction], schedule.rows() * hidden);
  }
  prefer_huge_pages(results.output, op.batch * op.frame_count * 2 * hidden);
  zero_padding(op, schedule, results.output, 2 * hidden, threads);

  const auto project = [&](int direction, ConstElementRows x, int64_t rows, Rows gates) {
    const Projection& input = weights->inputs[direction];
    input.weight.apply(x, rows, write_into(gates, input.bias.data()), threads);
  };
  std::optional<SharedRows> shared;
  if (op.source) {
    shared.emplace(op, schedule);
    for (int direction = 0; direction < 2; ++direction)
      project(direction, shared->pick(op.x), shared->count(), shared->gates(direction));
  }

  for (const Range steps : schedule.chunks) {
    const int64_t first_row = schedule.row(steps.begin), rows = schedule.row(steps.end) - first_row;
    Rows gates[2];
    for (int direction = 0; direction < 2; ++direction) {
      gates[direction] = training ? Rows{op.gates[direction], gate_count}.from(first_row)
                                  : Rows{unsaved.data(), gate_count}.from(direction * rows);
      if (!shared) {
        project(direction, schedule.pick(direction, op.x, op.width).from(first_row), rows, gates[direction]);
      }
    }

    parallel_for(schedule.threads, 2 * schedule.groups, [&](int64_t task) {
      const int64_t direction = task % 2, group = task / 2, groups = schedule.groups;
      const Rows h = every(groups, states.h(direction).from(group));
      const Rows c = every(groups, states.c(direction).from(group));
      const ElementRows output = schedule.pick(direction, results.output + direction * hidden, 2 * hidden);
      for (int64_t step = steps.begin; step < steps.end && schedule.members(step, group) > 0; ++step) {
        const int64_t members = schedule.members(step, group), leader = schedule.row(step) + group;
        const Rows own = every(groups, gates[direction].from(leader - first_row));
        for (int64_t m = 0, row = leader; shared && m < members; ++m, row += groups)
          std::copy_n(shared->gates_by_frame(direction)[schedule.frame(direction, row)], gate_count, own[m]);
        const auto add = [own](int64_t m, int64_t j, Vec sums, int lanes) {
          add_to(own[m] + j, sums, lanes);
        };
        if (step > 0 || op.h_0)
          multiply({plain(h), members, hidden}, members, weights->w_hh[direction], add, step % 2);
        for (int64_t m = 0, row = leader; m < members; ++m, row += groups) {
          advance_cell(hidden, own[m], h[m], c[m]);
          copy_row(h[m], hidden, output[row]);
          if (training) std::copy_n(c[m], hidden, op.cells[direction] + row * hidden);
        }
      }
    });
  }

  states.write(schedule, results.h_n, results.c_n);
}

void bilstm_backward(const BiLstm& op, const BiLstmResults<const Element>& upstream,
                     const BiLstmGradients& grads, int threads) {
  const int64_t hidden = op.hidden, gate_count = 4 * hidden, width = op.width;
  const Schedule schedule(op, threads);
  const RecurrentWeights w_hh(op, false, schedule.threads);
  // A sample's slots hold the gradients of h_n and c_n until the loop comes down to its last step.
  const States states(op, schedule, upstream.h_n, upstream.c_n), initial(op, schedule, op.h_0, op.c_0);
  if (grads.x) {
    prefer_huge_pages(grads.x, op.x_rows * width);
    const int parts = threads_for(8 * op.x_rows * width, threads);
    parallel_for(parts, parts, [&](int64_t part) {
      const Range rows = share(op.x_rows, parts, part, 1);
      zero_row(grads.x + rows.begin * width, rows.size() * width);
    });
  }
  for (int direction = 0; direction < 2; ++direction) {
    if (grads.bias[direction]) std::fill_n(grads.bias[direction], gate_count, 0.0f);
    if (schedule.rows() > 0) continue;
    if (grads.w_ih[direction]) std::fill_n(grads.w_ih[direction], gate_count * width, 0.0f);
    if (grads.w_hh[direction]) std::fill_n(grads.w_hh[direction], gate_count * hidden, 0.0f);
  }

  const bool reused = grads.x && !op.source && schedule.chunks.size() > 1;
  const Weight w_ih[2] = {{plain({op.w_ih[0], width}), gate_count, width, reused, threads},
                          {plain({op.w_ih[1], width}), gate_count, width, reused, threads}};
  const auto project_back = [&](int direction, SourceRows grad_gates, int64_t rows, const auto& pick,
                                bool accumulate) {
    if (grads.w_ih[direction]) {
      gemm({gate_count, width, rows}, transposed(grad_gates), plain(pick(op.x)),
           {{grads.w_ih[direction], width}, accumulate, nullptr}, threads);
    }
    if (grads.x) w_ih[direction].apply(grad_gates, rows, add_into(pick(grads.x)), threads);
  };
  std::optional<SharedRows> shared;
  if (op.source) shared.emplace(op, schedule).clear();

  // Each row has the gradient of its gates, then the h before it.
  const int64_t stride = odd_stride<Element>(gate_count + hidden);
  const Scratch memory(2 * schedule.chunk_rows * stride);
  for (auto chunk = schedule.chunks.rbegin(); chunk != schedule.chunks.rend(); ++chunk) {
    const Range steps = *chunk;
    const int64_t first_row = schedule.row(steps.begin), rows = schedule.row(steps.end) - first_row;
    const ElementRows grad_gates[2] = {{memory.as<Element>(), stride},
                                       {memory.as<Element>() + rows * stride, stride}};

    parallel_for(schedule.threads, 2 * schedule.groups, [&](int64_t task) {
      const int64_t direction = task % 2, group = task / 2, groups = schedule.groups;
      const Rows grad_h = every(groups, states.h(direction).from(group));
      const Rows grad_c = every(groups, states.c(direction).from(group));
      const ConstRows gates{op.gates[direction], gate_count}, cells{op.cells[direction], hidden};
      const ConstElementRows grad_output = schedule.pick(direction, upstream.output, 2 * hidden);
      for (int64_t step = steps.end - 1; step >= steps.begin; --step) {
        const int64_t members = schedule.members(step, group), leader = schedule.row(step) + group;
        if (members == 0) continue;
        const ElementRows own = every(groups, grad_gates[direction].from(leader - first_row));
        for (int64_t m = 0, row = leader; m < members; ++m, row += groups) {
          const int64_t previous = step > 0 ? row - schedule.active(step - 1) : -1;
          const int64_t rank = group + m * groups;
          differentiate_cell(hidden, gates[row], cells[row],
                             step > 0 ? cells[previous] : initial.c(direction)[rank],
                             upstream.output ? grad_output[row] + direction * hidden : nullptr, grad_h[m],
                             grad_c[m], own[m]);
          if (step > 0 && grads.w_hh[direction]) recover_h(op, direction, previous, own[m] + gate_count);
          if (step == 0) copy_row(initial.h(direction)[rank], hidden, own[m] + gate_count);
        }
        const auto keep = [grad_h](int64_t m, int64_t j, Vec sums, int) { store(grad_h[m] + j, sums); };
        if (step > 0 || grads.h_0)
          multiply({plain(own), members, gate_count}, members, w_hh[direction], keep, step % 2);
      }
    });

    parallel_for(schedule.threads, 2, [&](int64_t direction) {
      if (grads.bias[direction])
        add_column_sums(grad_gates[direction], rows, gate_count, grads.bias[direction]);
      for (int64_t row = 0; shared && row < rows; ++row) {
        float* sums = shared->gates_by_frame(direction)[schedule.frame(direction, first_row + row)];
        add_row(grad_gates[direction][row], gate_count, sums);
      }
    });
    const bool accumulate = chunk != schedule.chunks.rbegin();
    // An h of zeros adds nothing.
    const int64_t skipped = steps.begin == 0 && !op.h_0 ? schedule.active(0) : 0;
    for (int direction = 0; direction < 2; ++direction) {
      const ElementRows own = grad_gates[direction];
      if (grads.w_hh[direction]) {
        gemm({gate_count, hidden, rows - skipped}, transposed(own.from(skipped)),
             plain(own.from(skipped, gate_count)), {{grads.w_hh[direction], hidden}, accumulate, nullptr},
             threads);
      }
      const auto pick = [&](auto* data) { return schedule.pick(direction, data, width).from(first_row); };
      if (!shared) project_back(direction, own, rows, pick, accumulate);
    }
  }
  states.write(schedule, grads.h_0, grads.c_0);
  for (int direction = 0; shared && direction < 2; ++direction) {
    const auto pick = [&](auto* data) { return shared->pick(data); };
    project_back(direction, shared->gates(direction), shared->count(), pick, false);
  }
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET
