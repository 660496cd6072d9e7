// With a = w_v frame and q = w_q word + b:
//
//   tanh(a + q) = 1 - 2 r, where r = 1 / (1 + e^2a e^2q)
//
// so each frame and word needs its exponentials once, and a pair of them only a division. The softmax drops
// the constant, which leaves score = -2 p . r. And w_g c is the attention times w_g word, so w_g meets the
// N words and not the T frames.
#include <array>
#include <vector>

#include "cpu/gemm.h"
#include "cpu/real_rows.h"
#include "cpu/scratch.h"
#include "cpu/table.h"
#include "cpu/vector_math.h"

namespace vtgfast::cpu::VTGFAST_TARGET {
namespace {

// Frames are worked on as many at a time as the registers hold sums for.
constexpr int kBlock = 6;
// Up to here e^2a is a normal float. Past it, r comes from the sum a + q.
constexpr float kLargestTerm = 43.0f;
// What one vector of one frame and word costs, counted in multiply-adds.
constexpr int64_t kPairCost = 8;

// Rows of terms a or q, and their factors e^2a or e^2q, padded to whole pairs of vectors.
class Terms {
 public:
  Terms(int64_t capacity, int64_t width)
      : width_(width),
        stride_(round_up(width, 2 * kLanes)),
        capacity_(capacity),
        memory_(2 * capacity * stride_) {}

  // Rows past `count` become terms of 0.
  void fill(ConstRows source, int64_t count) {
    Ints outside{};
    for (int64_t row = 0; row < capacity_; ++row) {
      float *term = terms() + row * stride_, *factor = factors() + row * stride_;
      const int64_t given = row < count ? width_ : 0;
      const float* from = row < count ? source[row] : nullptr;
      for_each_vector(given, [&](int64_t d, int lanes) {
        const Vec x = load(from + d, lanes);
        outside |= ~(magnitude(x) <= kLargestTerm);
        store(term + d, x);
        store(factor + d, exp(x + x));
      });
      for (int64_t d = round_up(given, kLanes); d < stride_; d += kLanes) {
        store(term + d, Vec{});
        store(factor + d, broadcast(1.0f));
      }
    }
    in_range_ = !any_of(outside);
  }

  bool in_range() const { return in_range_; }
  int64_t stride() const { return stride_; }
  float* factors() const { return memory_.data(); }
  float* terms() const { return memory_.data() + capacity_ * stride_; }

 private:
  int64_t width_, stride_, capacity_;
  Scratch memory_;
  bool in_range_ = true;
};

// 1 / r, from two factors or from two terms.
template <bool kFactored>
VTGFAST_INLINE Vec denominator(Vec frame, Vec word) {
  return kFactored ? frame * word + 1.0f : exp(2.0f * (frame + word)) + 1.0f;
}

// The next block's rows of each array that a pass reads or writes.
template <size_t kArrays>
using Upcoming = std::array<UpcomingRows, kArrays>;

// scores[t][n] = -2 p . r, for a block of frames.
template <bool kFactored>
void score_words(const Terms& frames, const Terms& words, int64_t word_count, const float* p, Rows scores,
                 Upcoming<3> upcoming) {
  const int64_t stride = frames.stride();
  const float* frame = kFactored ? frames.factors() : frames.terms();
  const float* word = kFactored ? words.factors() : words.terms();
  // Two fractions share a division. The cap keeps their product finite, and moves r by under 1e-9.
  const Vec cap = broadcast(0x1p30f);
  for (int64_t n = 0; n < word_count; ++n, word += stride) {
    for (UpcomingRows& rows : upcoming) rows.take_turn();
    Vec sums[kBlock] = {};
    for (int64_t d = 0; d < stride; d += 2 * kLanes) {
      const Vec word_0 = load(word + d), word_1 = load(word + d + kLanes);
      const Vec p_0 = load(p + d), p_1 = load(p + d + kLanes);
#pragma GCC unroll 6
      for (int t = 0; t < kBlock; ++t) {
        const Vec below_0 = smaller(cap, denominator<kFactored>(load(frame + t * stride + d), word_0));
        const Vec below_1 =
            smaller(cap, denominator<kFactored>(load(frame + t * stride + d + kLanes), word_1));
        sums[t] += divide(p_0 * below_1 + p_1 * below_0, below_0 * below_1);
      }
    }
#pragma GCC unroll 6
    for (int t = 0; t < kBlock; ++t) scores[t][n] = -2.0f * sum_of(sums[t]);
  }
}

// In place, on a row padded with -infinity to whole vectors. The padding survives.
void softmax(float* scores, int64_t count) {
  Vec largest = broadcast(-kInfinity), total{};
  for (int64_t n = 0; n < count; n += kLanes) largest = larger(largest, load(scores + n));
  const float shift = largest_of(largest);
  for (int64_t n = 0; n < count; n += kLanes) total += exp(load(scores + n) - shift);
  const float scale = 1.0f / sum_of(total);
  for_each_vector(
      count, [&](int64_t n, int lanes) { store(scores + n, exp(load(scores + n) - shift) * scale, lanes); });
}

// What both passes know before they start: the real positions, and who works on which.
struct Plan {
  Plan(const WordGate& op, int all_threads)
      : frames(op.frame_mask, op.batch, op.frame_count),
        words(op.word_mask, op.batch, op.word_count),
        stride(round_up(op.width, 2 * kLanes)),
        term_stride(round_up(op.attention_width, 2 * kLanes)),
        threads(threads_for(frames.count() * op.word_count * op.attention_width * kPairCost, all_threads)),
        p(widened(op.p, op.attention_width, term_stride)),
        b_g(widened(op.b_g, op.width, stride)) {
    // A small batch has its samples cut along time, to give each thread a few tasks.
    const int64_t wanted = threads == 1 ? 1 : divide_up(2 * threads, std::max<int64_t>(op.batch, 1));
    parts = std::max<int64_t>(1, std::min(wanted, op.frame_count / (2 * kBlock)));
  }

  // Places in the list of real frames.
  Range frames_of(int64_t task) const {
    const Range sample = frames.of(task / parts), own = share(sample.size(), parts, task % parts, kBlock);
    return {sample.begin + own.begin, sample.begin + own.end};
  }

  RealRows frames, words;
  int64_t stride, term_stride, parts;
  int threads;
  std::vector<float> p, b_g;  // padded with zeros to their strides
};

// One sample's real words, in the forms that the inner loops read.
struct Query {
  Query(const WordGate& op, const Plan& plan, ConstRows word_terms, Range words)
      : count(words.size()),
        terms(count, op.attention_width),
        memory(count * plan.stride),
        gates{memory.data(), plan.stride} {
    terms.fill(word_terms.from(words.begin), count);
    for (int64_t n = 0; n < count; ++n) {
      copy_row(word_terms[words.begin + n] + op.attention_width, op.width, gates[n]);
      zero_row(gates[n] + op.width, gates.stride - op.width);
    }
  }

  // logits[t] = attention[t] (w_g word) + b_g, for a block of frames. `logits` has the stride of `gates`.
  void mix(ConstRows attention, int64_t frames, const float* b_g, float* logits) const {
    const int64_t stride = gates.stride;
    const float* weights[kBlock];
    for (int t = 0; t < kBlock; ++t) weights[t] = attention[std::min<int64_t>(t, frames - 1)];
    for (int64_t d = 0; d < stride; d += 2 * kLanes) {
      Vec sums[kBlock][2];
      for (auto& pair : sums) pair[0] = load(b_g + d), pair[1] = load(b_g + d + kLanes);
      for (int64_t n = 0; n < count; ++n) {
        const Vec gate_0 = load(gates.data + n * stride + d),
                  gate_1 = load(gates.data + n * stride + d + kLanes);
#pragma GCC unroll 6
        for (int t = 0; t < kBlock; ++t)
          sums[t][0] += weights[t][n] * gate_0, sums[t][1] += weights[t][n] * gate_1;
      }
#pragma GCC unroll 6
      for (int t = 0; t < kBlock; ++t)
        store(logits + t * stride + d, sums[t][0]), store(logits + t * stride + d + kLanes, sums[t][1]);
    }
  }

  int64_t count;
  Terms terms;
  Scratch memory;
  Rows gates;  // [N, D], padded with zeros: w_g word
};

struct Weights {
  Weights(const WordGate& op, int threads)
      : w_v(transposed({op.w_v, op.width}), op.width, op.attention_width, op.prepared, threads),
        w_q(transposed({op.w_q, op.word_width}), op.word_width, op.attention_width, op.prepared, threads),
        w_g(transposed({op.w_g, op.word_width}), op.word_width, op.width, op.prepared, threads),
        b(widened(op.b, op.attention_width)) {}

  Weight w_v, w_q, w_g;
  std::vector<float> b;
};

void gate_frames(const WordGate& op, const Plan& plan, int64_t task, ConstRows frame_terms,
                 ConstRows word_terms, Element* output) {
  const Range own = plan.frames_of(task);
  if (own.size() == 0) return;
  const Query query(op, plan, word_terms, plan.words.of(task / plan.parts));
  Terms terms(kBlock, op.attention_width);
  const int64_t padded_count = round_up(query.count, kLanes);
  const Scratch scores(kBlock * padded_count), mixture(kBlock * plan.stride);
  std::fill_n(scores.data(), kBlock * padded_count, -kInfinity);
  const Rows attention{scores.data(), padded_count}, logits{mixture.data(), plan.stride};

  for (int64_t first = own.begin; first < own.end; first += kBlock) {
    const int64_t count = std::min<int64_t>(kBlock, own.end - first);
    terms.fill(frame_terms.from(first), count);
    const auto score = terms.in_range() && query.terms.in_range() ? score_words<true> : score_words<false>;
    const auto next = [&](auto rows, int64_t width) {
      return UpcomingRows(rows.from(first + count), std::min<int64_t>(kBlock, own.end - first - count), width,
                          query.count);
    };
    score(terms, query.terms, query.count, plan.p.data(), attention,
          {next(frame_terms, op.attention_width), next(plan.frames.pick(op.frames, op.width), op.width),
           next(plan.frames.pick(output, op.width), op.width)});

    for (int64_t t = 0; t < count; ++t) {
      softmax(attention[t], query.count);
      if (op.attention) std::copy_n(attention[t], query.count, op.attention + (first + t) * op.word_count);
    }
    query.mix(attention, count, plan.b_g.data(), logits.data);
    for (int64_t t = 0; t < count; ++t) {
      const Element* frame = plan.frames.pick(op.frames, op.width)[first + t];
      const float* z = logits[t];
      Element* gated = plan.frames.pick(output, op.width)[first + t];
      for_each_vector(op.width, [=](int64_t d, int lanes) {
        store(gated + d, load(frame + d, lanes) * sigmoid(load(z + d)), lanes);
      });
    }
  }
}

// One task's sums over its frames, all with the plan's strides.
struct TaskSums {
  Rows word_terms;  // [N, term_stride + stride]: the gradients of q, then of w_g word
  float* p;
  float* b_g;
};

// From the gradient of the gate's logits, z = attention (w_g word), to those of the attention and of w_g
// word. `attention` and `grad_attention` are [N, kBlock].
void through_mixture(const Query& query, int64_t stride, const float* grad_z, const float* attention,
                     float* grad_attention, Rows grad_gates) {
  for (int64_t n = 0; n < query.count; ++n) {
    float* grad_gate = grad_gates[n];
    Vec dots[kBlock] = {}, weights[kBlock];
    for (int t = 0; t < kBlock; ++t) weights[t] = broadcast(attention[n * kBlock + t]);
    const float* gate_row = query.gates[n];
    for (int64_t d = 0; d < stride; d += kLanes) {
      const Vec gate = load(gate_row + d);
      Vec total = load(grad_gate + d);
#pragma GCC unroll 6
      for (int t = 0; t < kBlock; ++t) {
        const Vec grad = load(grad_z + t * stride + d);
        dots[t] += grad * gate;
        total += grad * weights[t];
      }
      store(grad_gate + d, total);
    }
#pragma GCC unroll 6
    for (int t = 0; t < kBlock; ++t) grad_attention[n * kBlock + t] = sum_of(dots[t]);
  }
}

// In place, on [N, kBlock].
void through_softmax(int64_t word_count, const float* attention, float* grads) {
  float means[kBlock] = {};
  for (int64_t i = 0; i < word_count * kBlock; i += kBlock) {
    for (int t = 0; t < kBlock; ++t) means[t] += attention[i + t] * grads[i + t];
  }
  for (int64_t i = 0; i < word_count * kBlock; i += kBlock) {
    for (int t = 0; t < kBlock; ++t) grads[i + t] = attention[i + t] * (grads[i + t] - means[t]);
  }
}

// d score / d a = d score / d q = 4 p r (1 - r), and d score / d p = -2 r. Finding r again costs less than
// reading back a [T, N, D] array would. `grad_scores` is [N, kBlock], and `grad_terms` [kBlock, stride].
template <bool kFactored>
void through_scores(const Terms& frames, const Terms& words, int64_t word_count, const float* p,
                    const float* grad_scores, float* grad_terms, const TaskSums& sums, Upcoming<5> upcoming) {
  const int64_t stride = frames.stride();
  const float* frame = kFactored ? frames.factors() : frames.terms();
  const float* word = kFactored ? words.factors() : words.terms();
  float* const grad_words = sums.word_terms.data;
  const int64_t grad_stride = sums.word_terms.stride;
  for (int64_t d = 0; d < stride; d += kLanes) {
    for (UpcomingRows& rows : upcoming) rows.take_turn();
    const Vec scale = 4.0f * load(p + d);
    Vec by_frame[kBlock] = {}, grad_p{};
    for (int64_t n = 0; n < word_count; ++n) {
      const Vec own = load(word + n * stride + d);
      Vec by_word{}, weighted_sum{};
#pragma GCC unroll 6
      for (int t = 0; t < kBlock; ++t) {
        const Vec r = reciprocal(denominator<kFactored>(load(frame + t * stride + d), own));
        const Vec weighted = r * grad_scores[n * kBlock + t];
        const Vec slope = weighted - weighted * r;
        weighted_sum = t ? weighted_sum + weighted : weighted;
        by_word = t ? by_word + slope : slope;
        by_frame[t] += slope;
      }
      grad_p += weighted_sum;
      add_to(grad_words + n * grad_stride + d, scale * by_word);
    }
    add_to(sums.p + d, -2.0f * grad_p);
#pragma GCC unroll 6
    for (int t = 0; t < kBlock; ++t) store(grad_terms + t * stride + d, scale * by_frame[t]);
  }
}

// Writes the gradient of a, and the part of the frames' gradient that does not pass through w_v.
// `grad_terms` has the plan's `term_stride`.
void differentiate_frames(const WordGate& op, const Plan& plan, int64_t task, const Element* upstream,
                          Element* grad_frames, ElementRows grad_terms, const TaskSums& sums) {
  const Range own = plan.frames_of(task);
  if (own.size() == 0) return;
  const Query query(op, plan, {op.word_terms, op.attention_width + op.width},
                    plan.words.of(task / plan.parts));
  const int64_t stride = plan.stride, widest = std::max(stride, plan.term_stride);
  const Rows frame_terms{op.frame_terms, op.attention_width};
  Terms terms(kBlock, op.attention_width);
  const Scratch memory(kBlock * (widest + 2 * query.count));
  float *const block = memory.data(), *const attention = block + kBlock * widest;
  float* const grad_scores = attention + kBlock * query.count;

  for (int64_t first = own.begin; first < own.end; first += kBlock) {
    const int64_t count = std::min<int64_t>(kBlock, own.end - first);
    const ConstRows saved_attention{op.attention + first * op.word_count, op.word_count};
    query.mix(saved_attention, count, plan.b_g.data(), block);
    for (int64_t t = 0; t < kBlock; ++t) {
      float* z = block + t * stride;
      for (int64_t n = 0; n < query.count; ++n)
        attention[n * kBlock + t] = t < count ? saved_attention[t][n] : 0;
      std::fill(z + (t < count ? round_up(op.width, kLanes) : 0), z + stride, 0.0f);
      if (t >= count) continue;
      const Element* frame = plan.frames.pick(op.frames, op.width)[first + t];
      const Element* grad = plan.frames.pick(upstream, op.width)[first + t];
      Element* direct = grad_frames ? plan.frames.pick(grad_frames, op.width)[first + t] : nullptr;
      for_each_vector(op.width, [=](int64_t d, int lanes) {
        const Vec gate = sigmoid(load(z + d));
        const Vec passed = load(grad + d, lanes) * gate;
        if (direct) store(direct + d, passed, lanes);
        store(z + d, passed * load(frame + d, lanes) * (1.0f - gate));
      });
    }
    add_column_sums(Rows{block, stride}, count, stride, sums.b_g);
    through_mixture(query, stride, block, attention, grad_scores, sums.word_terms.from(0, plan.term_stride));
    through_softmax(query.count, attention, grad_scores);

    terms.fill(frame_terms.from(first), count);
    const auto finish =
        terms.in_range() && query.terms.in_range() ? through_scores<true> : through_scores<false>;
    const auto next = [&](auto rows, int64_t width) {
      return UpcomingRows(rows.from(first + count), std::min<int64_t>(kBlock, own.end - first - count), width,
                          plan.term_stride / kLanes);
    };
    const auto real = [&](auto* data) { return next(plan.frames.pick(data, op.width), op.width); };
    finish(terms, query.terms, query.count, plan.p.data(), grad_scores, block, sums,
           {real(op.frames), real(upstream), real(grad_frames), next(frame_terms, op.attention_width),
            next(grad_terms, op.attention_width)});
    copy_row(block, count * plan.term_stride, grad_terms[first]);
  }
}

}  // namespace

void word_gate_forward(const WordGate& op, Element* output, int threads) {
  const Plan plan(op, threads);
  const int64_t width = op.width, word_width = op.word_width, attention_width = op.attention_width;
  prefer_huge_pages(output, op.batch * op.frame_count * width);
  if (op.frame_terms) prefer_huge_pages(op.frame_terms, plan.frames.count() * attention_width);

  const Scratch unsaved(op.word_terms ? 0 : plan.words.count() * (attention_width + width));
  const Rows word_terms{op.word_terms ? op.word_terms : unsaved.data(), attention_width + width};
  const auto weights = prepare<Weights>(op, {width, word_width, attention_width}, threads);
  const ConstElementRows words = plan.words.pick(op.words, word_width);
  weights->w_q.apply(words, plan.words.count(), write_into(word_terms, weights->b.data()), threads);
  weights->w_g.apply(words, plan.words.count(), write_into(word_terms.from(0, attention_width)), threads);

  // At inference each frame's terms wait in its row of the output, if they fit there.
  const bool fit = kIsFloat32 && attention_width <= width;
  const Scratch waiting(op.frame_terms || fit ? 0 : plan.frames.count() * attention_width);
  const Rows frame_terms = op.frame_terms ? Rows{op.frame_terms, attention_width}
                           : fit          ? plan.frames.pick(reinterpret_cast<float*>(output), width)
                                          : Rows{waiting.data(), attention_width};
  weights->w_v.apply(plan.frames.pick(op.frames, width), plan.frames.count(), write_into(frame_terms),
                     threads);

  parallel_for(plan.threads, op.batch * plan.parts, [&](int64_t task) {
    if (task % plan.parts == 0) plan.frames.zero_padding(task / plan.parts, output, width);
    gate_frames(op, plan, task, frame_terms, word_terms, output);
  });
}

void word_gate_backward(const WordGate& op, const Element* upstream, const WordGateGradients& grads,
                        int threads) {
  const Plan plan(op, threads);
  const int64_t width = op.width, word_width = op.word_width, attention_width = op.attention_width;
  const int64_t term_stride = plan.term_stride, both = term_stride + plan.stride;
  const int64_t frame_count = plan.frames.count(), word_count = plan.words.count();
  const int64_t tasks = op.batch * plan.parts;
  if (grads.frames) prefer_huge_pages(grads.frames, op.batch * op.frame_count * width);

  // Tasks keep their sums apart, and these are joined in a fixed order.
  const int64_t part_floats = word_count * both;
  const Scratch per_frame(frame_count * term_stride), per_word(plan.parts * part_floats),
      per_task(tasks * both);
  const ElementRows grad_a{per_frame.as<Element>(), term_stride};
  const Rows task_sums{per_task.data(), both};
  const Rows grad_q{per_word.data(), both}, grad_gates = grad_q.from(0, term_stride);
  parallel_for(plan.threads, tasks, [&](int64_t task) {
    const int64_t sample = task / plan.parts, part = task % plan.parts;
    const Range words = plan.words.of(sample);
    const TaskSums sums{grad_q.from(part * word_count + words.begin), task_sums[task],
                        task_sums[task] + term_stride};
    std::fill_n(sums.word_terms.data, words.size() * both, 0.0f);
    std::fill_n(task_sums[task], both, 0.0f);
    if (part == 0 && grads.frames) plan.frames.zero_padding(sample, grads.frames, width);
    if (part == 0 && grads.words) plan.words.zero_padding(sample, grads.words, word_width);
    differentiate_frames(op, plan, task, upstream, grads.frames, grad_a, sums);
  });
  add_column_sums(Rows{per_word.data() + part_floats, part_floats}, plan.parts - 1, part_floats,
                  per_word.data());
  write_column_sums(task_sums, tasks, attention_width, grads.p);
  write_column_sums(task_sums.from(0, term_stride), tasks, width, grads.b_g);
  write_column_sums(grad_q, word_count, attention_width, grads.b);

  if (grads.frames) {
    gemm({frame_count, width, attention_width}, plain(grad_a), plain({op.w_v, width}),
         add_into(plan.frames.pick(grads.frames, width)), threads);
  }
  if (grads.w_v) {
    gemm({attention_width, width, frame_count}, transposed(grad_a), plain(plan.frames.pick(op.frames, width)),
         write_into({grads.w_v, width}), threads);
  }
  if (grads.words) {
    const Rows target = plan.words.pick(grads.words, word_width);
    gemm({word_count, word_width, attention_width}, plain(grad_q), plain({op.w_q, word_width}),
         write_into(target), threads);
    gemm({word_count, word_width, width}, plain(grad_gates), plain({op.w_g, word_width}), add_into(target),
         threads);
  }
  const Operand words = plain(plan.words.pick(op.words, word_width));
  if (grads.w_q)
    gemm({attention_width, word_width, word_count}, transposed(grad_q), words,
         write_into({grads.w_q, word_width}), threads);
  if (grads.w_g)
    gemm({width, word_width, word_count}, transposed(grad_gates), words, write_into({grads.w_g, word_width}),
         threads);
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET
