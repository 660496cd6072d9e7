// Only real frames and words are computed. Each term that the backward pass reads has a plane of its own.
#include "cpu/attention.h"
#include "cpu/real_rows.h"
#include "cpu/sample_groups.h"
#include "cpu/table.h"

namespace vtgfast::cpu::VTGFAST_TARGET {
namespace {

// The pairs of a weight and a bias. An attention's four start at kToWords or kToFrames.
enum Pair { kToWords = 0, kToFrames = 4, kExpand = 8, kContract = 9, kNorms = 10 };
enum Projection { kQuery, kKey, kValue, kOutput };
// The planes of `frame_terms`. The first three have one for each attention, and kSums one for each norm.
enum Term { kPlaced = 0, kQueries = 2, kMixed = 4, kNormed = 6, kSums = 8, kKeys = 11, kValues, kHidden };
static_assert(kHidden == TemporalLayer::kFrameTerms);

int64_t inputs_of(const TemporalLayer& op, int pair) { return pair == kContract ? op.hidden : op.width; }
int64_t outputs_of(const TemporalLayer& op, int pair) { return pair == kExpand ? op.hidden : op.width; }

// The layer on some samples.
class Group {
 public:
  Group(const TemporalLayer& op, Range samples, int threads)
      : op_(op),
        samples_(samples),
        threads_(threads),
        width_(op.width),
        first_frame_(samples.begin * op.frame_count),
        first_word_(samples.begin * op.word_count),
        frames_(op.mask ? op.mask + first_frame_ : nullptr, samples.size(), op.frame_count),
        words_(op.word_mask ? op.word_mask + first_word_ : nullptr, samples.size(), op.word_count),
        rows_(frames_.count()) {}

  void forward(float* output) const {
    ConstRows x = frames(op_.x);
    for (int block = 0; block < 2; ++block) {
      const Attention a = attention(block);
      const ConstRows places = frames(op_.places);
      for_each_row([&](int64_t, int64_t row) {
        const float *own = x[row], *place = places[row];
        float* placed = a.placed[row];
        for_each_vector(width_, [=](int64_t c, int lanes) {
          store(placed + c, load(own + c, lanes) + load(place + c, lanes), lanes);
        });
      });
      linear(a.pairs + kQuery, a.placed, rows_, a.queries);
      linear(a.pairs + kKey, a.key_inputs, a.sources.count(), a.keys);
      linear(a.pairs + kValue, a.value_inputs, a.sources.count(), a.values);
      for_each_head(a, [&](const AttentionHead& head, Range own, Range, int64_t c) {
        head.forward(a.queries.from(own.begin, c), own.size(), a.mixed.from(own.begin, c));
      });
      linear(a.pairs + kOutput, a.mixed, rows_, term(kSums + block));
      add_and_norm(block, x, term(kNormed + block));
      x = term(kNormed + block);
    }
    const Rows hidden = term(kHidden);
    linear(kExpand, x, rows_, hidden);
    rectify(hidden);
    linear(kContract, hidden, rows_, term(kSums + 2));
    add_and_norm(2, x, frames(output));
    zero_padding(frames_, output + first_frame_ * width_);
  }

  void backward(const float* upstream, float* grad_x, float* grad_words, float* const* grads) const {
    const int64_t longest = std::max(rows_, words_.count());
    const Scratch memory(rows_ * (2 * width_ + op_.hidden) + 2 * longest * width_);
    // `grad` follows the residual stream down, and ends as the gradient of x.
    const Rows grad = frames(grad_x), branch{memory.data(), width_}, mixed = branch.from(rows_);
    const Rows keys = mixed.from(rows_), values = keys.from(longest), hidden{values[longest], op_.hidden};

    through_norm(2, frames(upstream), grad, branch, grads);
    through_linear(kContract, term(kHidden), rows_, branch, write_into(hidden), grads);
    rectify(hidden);
    through_linear(kExpand, term(kNormed + 1), rows_, hidden, add_into(grad), grads);
    for (int block = 1; block >= 0; --block) {
      const Attention a = attention(block);
      through_norm(block, grad, grad, branch, grads);
      through_linear(a.pairs + kOutput, a.mixed, rows_, branch, write_into(mixed), grads);
      const Rows queries = branch;
      for_each_head(a, [&](const AttentionHead& head, Range own, Range read, int64_t c) {
        head.backward(a.queries.from(own.begin, c), own.size(), mixed.from(own.begin, c),
                      queries.from(own.begin, c), keys.from(read.begin, c), values.from(read.begin, c));
      });
      through_linear(a.pairs + kQuery, a.placed, rows_, queries, add_into(grad), grads);
      const Destination source = block ? add_into(grad) : write_into(words(grad_words));
      through_linear(a.pairs + kKey, a.key_inputs, a.sources.count(), keys, source, grads);
      through_linear(a.pairs + kValue, a.value_inputs, a.sources.count(), values, add_into(source.rows),
                     grads);
    }
    zero_padding(frames_, grad_x + first_frame_ * width_);
    zero_padding(words_, grad_words + first_word_ * width_);
  }

 private:
  struct Attention {
    int pairs;
    const RealRows& sources;
    ConstRows key_inputs, value_inputs;
    Rows keys, values, placed, queries, mixed;
  };

  Attention attention(int block) const {
    const Rows placed = term(kPlaced + block), queries = term(kQueries + block), mixed = term(kMixed + block);
    if (block) {
      return {kToFrames, frames_, placed, term(kNormed), term(kKeys), term(kValues), placed, queries, mixed};
    }
    const Rows keys = words(op_.word_terms),
               values = words(op_.word_terms + op_.batch * op_.word_count * width_);
    return {kToWords, words_, words(op_.words), words(op_.words), keys, values, placed, queries, mixed};
  }

  template <typename Float>
  RowsOf<Float> frames(Float* data) const {
    return frames_.pick(data + first_frame_ * width_, width_);
  }

  template <typename Float>
  RowsOf<Float> words(Float* data) const {
    return words_.pick(data + first_word_ * width_, width_);
  }

  Rows term(int plane) const {
    const int64_t width = plane == kHidden ? op_.hidden : width_;
    return frames_.pick(op_.frame_terms + plane * op_.batch * op_.frame_count * width_ + first_frame_ * width,
                        width);
  }

  float factor(int block, int64_t sample) const {
    return op_.factors ? op_.factors[(samples_.begin + sample) * 3 + block] : 1;
  }

  void zero_padding(const RealRows& real, float* data) const {
    for (int64_t sample = 0; sample < samples_.size(); ++sample) real.zero_padding(sample, data, width_);
  }

  // Calls `body(sample, row)`.
  template <typename Body>
  void for_each_row(const Body& body) const {
    parallel_for(threads_for(16 * rows_ * width_, threads_), samples_.size(), [&](int64_t sample) {
      for (int64_t row = frames_.of(sample).begin; row < frames_.of(sample).end; ++row) body(sample, row);
    });
  }

  // Calls `body(head, rows of its queries, rows of its keys, first channel)`.
  template <typename Body>
  void for_each_head(const Attention& a, const Body& body) const {
    const int64_t size = width_ / op_.heads;
    const int threads =
        threads_for(8 * rows_ * width_ * (a.sources.count() / (samples_.size() + 1)), threads_);
    parallel_for(threads, samples_.size() * op_.heads, [&](int64_t task) {
      const Range own = frames_.of(task / op_.heads), read = a.sources.of(task / op_.heads);
      const int64_t c = task % op_.heads * size;
      body(AttentionHead(a.keys.from(read.begin, c), a.values.from(read.begin, c), read.size(), size), own,
           read, c);
    });
  }

  void linear(int pair, ConstRows x, int64_t rows, Rows out) const {
    const int64_t inputs = inputs_of(op_, pair);
    gemm({rows, outputs_of(op_, pair), inputs}, plain(x), transposed({op_.weights[2 * pair], inputs}),
         write_into(out, op_.weights[2 * pair + 1]), threads_);
  }

  void through_linear(int pair, ConstRows x, int64_t rows, ConstRows given, const Destination& grad_x,
                      float* const* grads) const {
    const int64_t inputs = inputs_of(op_, pair), outputs = outputs_of(op_, pair);
    write_column_sums(given, rows, outputs, grads[2 * pair + 1]);
    gemm({outputs, inputs, rows}, transposed(given), plain(x), write_into({grads[2 * pair], inputs}),
         threads_);
    gemm({rows, inputs, outputs}, plain(given), plain({op_.weights[2 * pair], inputs}), grad_x, threads_);
  }

  // Zeroes `x` wherever the hidden layer is not positive, which is both the ReLU and its backward pass.
  void rectify(Rows x) const {
    const Rows hidden = term(kHidden);
    for_each_row([&](int64_t, int64_t row) {
      const float* gate = hidden[row];
      float* own = x[row];
      for_each_vector(op_.hidden, [=](int64_t c, int lanes) {
        store(own + c, load(gate + c, lanes) <= 0 ? Vec{} : load(own + c, lanes), lanes);
      });
    });
  }

  // The block's plane of sums holds its branch, and is left with what the norm read.
  void add_and_norm(int block, ConstRows x, Rows out) const {
    const float *gain = op_.weights[2 * (kNorms + block)], *shift = op_.weights[2 * (kNorms + block) + 1];
    const Rows sums = term(kSums + block);
    for_each_row([&](int64_t sample, int64_t row) {
      const float *own = x[row], scale = factor(block, sample);
      float *sum = sums[row], *result = out[row];
      for_each_vector(width_, [=](int64_t c, int lanes) {
        store(sum + c, load(own + c, lanes) + scale * load(sum + c, lanes), lanes);
      });
      const Moments moments = moments_of(sum, width_);
      for_each_vector(width_, [=](int64_t c, int lanes) {
        const Vec unit = (load(sum + c, lanes) - moments.mean) * moments.scale;
        store(result + c, unit * load(gain + c, lanes) + load(shift + c, lanes), lanes);
      });
    });
  }

  // Writes the gradients of the block's input, which may overwrite `given`, and of its branch.
  void through_norm(int block, ConstRows given, Rows grad, Rows branch, float* const* grads) const {
    const float* gain = op_.weights[2 * (kNorms + block)];
    const int64_t stride = round_up(width_, kLineFloats);
    const Scratch memory(samples_.size() * 2 * stride);
    const Rows per_sample{memory.data(), 2 * stride}, sums = term(kSums + block);
    std::fill_n(per_sample.data, samples_.size() * 2 * stride, 0.0f);
    for_each_row([&](int64_t sample, int64_t row) {
      const float *sum = sums[row], *upstream = given[row], scale = factor(block, sample);
      float *grad_gain = per_sample[sample], *to_input = grad[row], *to_branch = branch[row];
      const Moments moments = moments_of(sum, width_);
      const auto unit = [=](int64_t c, int lanes) {
        return (load(sum + c, lanes) - moments.mean) * moments.scale;
      };
      Vec totals{}, slopes{};
      for_each_vector(width_, [&](int64_t c, int lanes) {
        const Vec passed = load(upstream + c, lanes), scaled = passed * load(gain + c, lanes);
        add_to(grad_gain + c, passed * unit(c, lanes));
        add_to(grad_gain + stride + c, passed);
        totals += scaled;
        slopes += scaled * unit(c, lanes);
      });
      const float mean = sum_of(totals) / width_, slope = sum_of(slopes) / width_;
      for_each_vector(width_, [=](int64_t c, int lanes) {
        const Vec scaled = load(upstream + c, lanes) * load(gain + c, lanes);
        const Vec result = (scaled - mean - slope * unit(c, lanes)) * moments.scale;
        store(to_input + c, result, lanes);
        store(to_branch + c, scale * result, lanes);
      });
    });
    write_column_sums(per_sample, samples_.size(), width_, grads[2 * (kNorms + block)]);
    write_column_sums(per_sample.from(0, stride), samples_.size(), width_, grads[2 * (kNorms + block) + 1]);
  }

  const TemporalLayer& op_;
  Range samples_;
  int threads_;
  int64_t width_, first_frame_, first_word_;
  RealRows frames_, words_;
  int64_t rows_;
};

}  // namespace

void temporal_layer_forward(const TemporalLayer& op, float* output, int threads) {
  prefer_huge_pages(op.frame_terms, op.batch * op.frame_count * (kHidden * op.width + op.hidden));
  SampleGroups(op.mask, op.batch, op.frame_count, op.width, threads).run([&](Range samples, int own_threads) {
    Group(op, samples, own_threads).forward(output);
  });
}

void temporal_layer_backward(const TemporalLayer& op, const float* upstream, float* grad_x, float* grad_words,
                             float* const* grad_weights, int threads) {
  std::vector<int64_t> sizes;
  for (int pair = 0; pair < TemporalLayer::kWeights / 2; ++pair) {
    sizes.push_back(outputs_of(op, pair) * (pair < kNorms ? inputs_of(op, pair) : 1));
    sizes.push_back(outputs_of(op, pair));
  }
  SampleGroups(op.mask, op.batch, op.frame_count, op.width, threads)
      .sum(grad_weights, sizes, [&](Range samples, int own_threads, float* const* grads) {
        Group(op, samples, own_threads).backward(upstream, grad_x, grad_words, grads);
      });
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET
