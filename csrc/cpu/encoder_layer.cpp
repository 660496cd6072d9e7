// A picture encoder's layer, in place. The residual stream, the norms and the softmax stay in float32.
#include <deque>

#include "cpu/row_math.h"
#include "cpu/table.h"
#include "cpu/vector_math.h"

namespace vtgfast::cpu::VTGFAST_TARGET {
namespace {

// The pairs of a weight and a bias.
enum Pair { kQuery, kKey, kValue, kOutput, kExpand, kContract, kFirstNorm, kSecondNorm };

// Enough to repay fetching the weights from memory, and few enough for the memory that a thread keeps.
constexpr int64_t kGroupRows = 800;

struct Weights {
  Weights(const EncoderLayer& op, int threads) {
    for (int pair = kQuery; pair <= kContract; ++pair) {
      const int64_t inputs = pair == kContract ? op.hidden : op.width;
      packed.emplace_back(transposed({op.weights[2 * pair], inputs}), inputs,
                          pair == kExpand ? op.hidden : op.width, threads);
    }
  }

  std::deque<PackedMatrix> packed;
};

VTGFAST_INLINE Vec activate(Vec x, Activation kind) {
  if (kind == Activation::kQuickGelu) return x * sigmoid(1.702f * x);
  if (kind == Activation::kTanhGelu) return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x));
  // The normal distribution's tail, within 1e-7: formula 26.2.17 of Abramowitz and Stegun.
  const Vec t = 1.0f / (1.0f + 0.2316419f * larger(x, -x));
  const Vec series =
      t * (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  const Vec tail = 0.39894228f * exp(-0.5f * x * x) * series;
  return x * (x < 0 ? tail : 1.0f - tail);
}

// `row` has room for whole vectors.
VTGFAST_INLINE void softmax(float* row, int64_t count, float scale) {
  std::fill(row + count, row + round_up(count, kLanes), -kInfinity);
  Vec most = broadcast(-kInfinity), total{};
  for (int64_t at = 0; at < count; at += kLanes) most = larger(load(row + at), most);
  const float best = largest_of(most);
  for (int64_t at = 0; at < count; at += kLanes) {
    const Vec weight = exp((load(row + at) - best) * scale);
    store(row + at, weight);
    total += weight;
  }
  scale_row(row, round_up(count, kLanes), 1 / sum_of(total), row);
}

// The layer on some pictures.
class Group {
 public:
  Group(const EncoderLayer& op, const Weights& weights, Range pictures, int threads)
      : op_(op),
        weights_(weights),
        threads_(threads),
        pictures_(pictures.size()),
        rows_(pictures_ * op.tokens),
        x_{op.x + pictures.begin * op.tokens * op.width, op.width} {}

  void run() const {
    const int64_t width = op_.width, stride = odd_stride<Element>(width);
    const int64_t hidden_stride = odd_stride<Element>(op_.hidden);
    const Scratch memory(rows_ * (stride + std::max(3 * stride, hidden_stride)) / (kIsFloat32 ? 1 : 2));
    const ElementRows normed{memory.as<Element>(), stride}, queries = normed.from(rows_);
    const ElementRows keys = queries.from(rows_), values = keys.from(rows_),
                      hidden{queries.data, hidden_stride};

    normalize(kFirstNorm, kOutput, normed);
    for (const int pair : {kQuery, kKey, kValue}) project(pair, normed, queries.from(pair * rows_));
    attend(queries, keys, values, normed);
    weights_.packed[kOutput].multiply(normed, rows_, add_into(x_), threads_);

    normalize(kSecondNorm, kContract, normed);
    project(kExpand, normed, hidden);
    for_each_row([hidden, size = op_.hidden, kind = op_.activation](int64_t row) {
      Element* own = hidden[row];
      for_each_vector(
          size, [=](int64_t c, int lanes) { store(own + c, activate(load(own + c, lanes), kind), lanes); });
    });
    weights_.packed[kContract].multiply(hidden, rows_, add_into(x_), threads_);
  }

 private:
  template <typename Body>
  void for_each_row(const Body& body) const {
    parallel_for(threads_, threads_, [&](int64_t task) {
      const Range own = share(rows_, threads_, task);
      for (int64_t row = own.begin; row < own.end; ++row) body(row);
    });
  }

  void project(int pair, ElementRows x, ElementRows out) const {
    weights_.packed[pair].multiply(x, rows_, write_into(out, op_.weights[2 * pair + 1]), threads_);
  }

  // The stream also gets the bias of the branch's `last` product, which then has only to add to it.
  void normalize(int norm, int last, ElementRows out) const {
    const float *gain = op_.weights[2 * norm], *shift = op_.weights[2 * norm + 1];
    const float* bias = op_.weights[2 * last + 1];
    for_each_row([&](int64_t row) {
      float* own = x_[row];
      Element* result = out[row];
      const Moments moments = moments_of(own, op_.width, op_.epsilon);
      for_each_vector(op_.width, [=](int64_t c, int lanes) {
        const Vec x = load(own + c, lanes), unit = (x - moments.mean) * moments.scale;
        store(result + c, unit * load(gain + c, lanes) + load(shift + c, lanes), lanes);
        store(own + c, x + load(bias + c, lanes), lanes);
      });
    });
  }

  void attend(ElementRows queries, ElementRows keys, ElementRows values, ElementRows out) const {
    const int64_t count = op_.tokens, size = op_.width / op_.heads, stride = odd_stride(count);
    const float scale = 1 / std::sqrt(static_cast<float>(size));
    parallel_for(threads_, pictures_ * op_.heads, [&](int64_t task) {
      const int64_t first = task / op_.heads * count, c = task % op_.heads * size;
      const Scratch memory(count * stride);
      const Rows shares{memory.data(), stride};
      gemm({count, count, size}, plain(queries.from(first, c)), transposed(keys.from(first, c)),
           write_into(shares), 1);
      for (int64_t row = 0; row < count; ++row) softmax(shares[row], count, scale);
      gemm({count, size, count}, plain(shares), plain(values.from(first, c)), write_into(out.from(first, c)),
           1);
    });
  }

  const EncoderLayer& op_;
  const Weights& weights_;
  int threads_;
  int64_t pictures_, rows_;
  Rows x_;
};

}  // namespace

void encoder_layer(const EncoderLayer& op, int threads) {
  const auto weights = prepare<Weights>(op, {op.width, op.hidden}, threads);
  threads = threads_for(op.batch * op.tokens * op.width * (4 * op.width + 2 * op.hidden), threads);
  // Each thread has pictures of its own if they share out evenly. Otherwise the threads share each step.
  const int teams = op.batch % threads ? 1 : threads;
  const int64_t groups = std::min(op.batch, round_up(divide_up(op.batch * op.tokens, kGroupRows), teams));
  parallel_for(teams, groups, [&](int64_t group) {
    Group(op, *weights, share(op.batch, groups, group), threads / teams).run();
  });
}

}  // namespace vtgfast::cpu::VTGFAST_TARGET
