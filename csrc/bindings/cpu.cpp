// Each function checks every tensor against the sizes it will index with, then runs without the GIL.
#include "bindings/cpu.h"

#include <string>

#include "bindings/tensor.h"
#include "cpu/dispatch.h"

namespace vtgfast {
namespace {

namespace py = pybind11;

Tensor floats(const char* name, py::handle capsule, Shape shape) {
  return Tensor(name, capsule, Device::kCpu, Dtype::kFloat32, shape);
}

template <typename Element = float>
Element* data(const char* name, py::handle capsule, Shape shape, Dtype dtype = Dtype::kFloat32) {
  return Tensor(name, capsule, Device::kCpu, dtype, shape).data<Element>();
}

template <typename Element = float>
Element* data_or_null(const char* name, py::handle capsule, Shape shape, Dtype dtype = Dtype::kFloat32) {
  return Tensor::optional(name, capsule, Device::kCpu, dtype, shape).data<Element>();
}

const uint8_t* mask_or_null(const char* name, py::handle capsule, Shape shape) {
  return data_or_null<uint8_t>(name, capsule, shape, Dtype::kBool);
}

// Groups come as tuples, which no other thread can change while a kernel reads their capsules.
void require_count(const char* name, const py::tuple& group, size_t count) {
  if (group.size() != count) {
    throw py::value_error(std::string(name) + " must hold " + std::to_string(count) + " tensors, not " +
                          std::to_string(group.size()));
  }
}

// The kernels take a null pointer to mean "absent", and an empty tensor may have one.
void require_elements(const char* name, const Tensor& tensor) {
  if (tensor.numel() == 0) throw py::value_error(std::string(name) + " must not be empty");
}

template <typename Call>
void run(int threads, const Call& call) {
  if (threads < 1) throw py::value_error("threads must be at least 1");
  // The GIL keeps the environment still while VTGFAST_ISA is read.
  const cpu::Kernels& kernels = *cpu::instruction_set().kernels;
  const py::gil_scoped_release released;
  call(kernels);
}

cpu::WordGate unpack_word_gate(const py::tuple& inputs, const py::tuple& saved, bool training) {
  require_count("inputs", inputs, 10);
  require_count("saved", saved, training ? 3 : 0);
  const Tensor frames = floats("frames", inputs[0], {kAny, kAny, kAny});
  const int64_t batch = frames.size(0), frame_count = frames.size(1), width = frames.size(2);
  const Tensor words = floats("words", inputs[1], {batch, kAny, kAny});
  const int64_t word_count = words.size(1), word_width = words.size(2);
  require_elements("frames", frames);
  require_elements("words", words);
  return {batch,
          frame_count,
          word_count,
          width,
          word_width,
          frames.data<float>(),
          words.data<float>(),
          data("w_v", inputs[2], {width, width}),
          data("w_q", inputs[3], {width, word_width}),
          data("b", inputs[4], {width}),
          data("p", inputs[5], {width}),
          data("w_g", inputs[6], {width, word_width}),
          data_or_null("b_g", inputs[7], {width}),
          mask_or_null("frame_mask", inputs[8], {batch, frame_count}),
          mask_or_null("word_mask", inputs[9], {batch, word_count}),
          training ? data("frame_terms", saved[0], {batch, frame_count, width}) : nullptr,
          training ? data("word_terms", saved[1], {batch, word_count, 2 * width}) : nullptr,
          training ? data("attention", saved[2], {batch, frame_count, word_count}) : nullptr};
}

void word_gate_forward(const py::tuple& inputs, const py::tuple& outputs, const py::tuple& saved,
                       int threads) {
  const cpu::WordGate op = unpack_word_gate(inputs, saved, !saved.empty());
  require_count("outputs", outputs, 1);
  float* output = data("output", outputs[0], {op.batch, op.frame_count, op.width});
  run(threads, [&](const cpu::Kernels& kernels) { kernels.word_gate_forward(op, output, threads); });
}

void word_gate_backward(const py::tuple& inputs, const py::tuple& saved, const py::tuple& upstream,
                        const py::tuple& grads, int threads) {
  const cpu::WordGate op = unpack_word_gate(inputs, saved, true);
  require_count("upstream", upstream, 1);
  require_count("grads", grads, 8);
  const float* grad_output = data("grad_output", upstream[0], {op.batch, op.frame_count, op.width});
  const cpu::WordGateGradients targets{
      data_or_null("grad_frames", grads[0], {op.batch, op.frame_count, op.width}),
      data_or_null("grad_words", grads[1], {op.batch, op.word_count, op.word_width}),
      data_or_null("grad_w_v", grads[2], {op.width, op.width}),
      data_or_null("grad_w_q", grads[3], {op.width, op.word_width}),
      data_or_null("grad_b", grads[4], {op.width}),
      data_or_null("grad_p", grads[5], {op.width}),
      data_or_null("grad_w_g", grads[6], {op.width, op.word_width}),
      data_or_null("grad_b_g", grads[7], {op.width})};
  run(threads,
      [&](const cpu::Kernels& kernels) { kernels.word_gate_backward(op, grad_output, targets, threads); });
}

cpu::BiLstm unpack_bilstm(const py::tuple& inputs, const py::tuple& saved, bool training) {
  require_count("inputs", inputs, 10);
  require_count("saved", saved, training ? 4 : 0);
  const Tensor x = floats("x", inputs[0], {kAny, kAny, kAny}), w_hh = floats("w_hh", inputs[3], {kAny, kAny});
  require_elements("x", x);
  require_elements("w_hh", w_hh);
  cpu::BiLstm op{};
  op.batch = x.size(0), op.frame_count = x.size(1), op.width = x.size(2), op.hidden = w_hh.size(1);
  op.x = x.data<float>();
  op.lengths = data_or_null<int64_t>("lengths", inputs[1], {op.batch}, Dtype::kInt64);
  for (int64_t sample = 0; op.lengths && sample < op.batch; ++sample) {
    if (op.lengths[sample] < 0 || op.lengths[sample] > op.frame_count) {
      throw py::value_error("lengths must lie between 0 and " + std::to_string(op.frame_count) +
                            ", but one is " + std::to_string(op.lengths[sample]));
    }
  }
  for (size_t direction = 0; direction < 2; ++direction) {
    const size_t first = 2 + 4 * direction;
    op.w_ih[direction] = data("w_ih", inputs[first], {4 * op.hidden, op.width});
    op.w_hh[direction] = data("w_hh", inputs[first + 1], {4 * op.hidden, op.hidden});
    op.b_ih[direction] = data("b_ih", inputs[first + 2], {4 * op.hidden});
    op.b_hh[direction] = data("b_hh", inputs[first + 3], {4 * op.hidden});
    if (!training) continue;
    op.gates[direction] = data("gates", saved[direction], {op.batch, op.frame_count, 4 * op.hidden});
    op.cells[direction] = data("cells", saved[2 + direction], {op.batch, op.frame_count, op.hidden});
  }
  return op;
}

void bilstm_forward(const py::tuple& inputs, const py::tuple& outputs, const py::tuple& saved, int threads) {
  const cpu::BiLstm op = unpack_bilstm(inputs, saved, !saved.empty());
  require_count("outputs", outputs, 3);
  const cpu::BiLstmResults<float> results{
      data("output", outputs[0], {op.batch, op.frame_count, 2 * op.hidden}),
      data("h_n", outputs[1], {2, op.batch, op.hidden}), data("c_n", outputs[2], {2, op.batch, op.hidden})};
  run(threads, [&](const cpu::Kernels& kernels) { kernels.bilstm_forward(op, results, threads); });
}

void bilstm_backward(const py::tuple& inputs, const py::tuple& saved, const py::tuple& upstream,
                     const py::tuple& grads, int threads) {
  const cpu::BiLstm op = unpack_bilstm(inputs, saved, true);
  require_count("upstream", upstream, 3);
  require_count("grads", grads, 7);
  const cpu::BiLstmResults<const float> given{
      data_or_null("grad_output", upstream[0], {op.batch, op.frame_count, 2 * op.hidden}),
      data_or_null("grad_h_n", upstream[1], {2, op.batch, op.hidden}),
      data_or_null("grad_c_n", upstream[2], {2, op.batch, op.hidden})};
  cpu::BiLstmGradients targets{};
  targets.x = data_or_null("grad_x", grads[0], {op.batch, op.frame_count, op.width});
  for (size_t direction = 0; direction < 2; ++direction) {
    const size_t first = 1 + 3 * direction;
    targets.w_ih[direction] = data_or_null("grad_w_ih", grads[first], {4 * op.hidden, op.width});
    targets.w_hh[direction] = data_or_null("grad_w_hh", grads[first + 1], {4 * op.hidden, op.hidden});
    targets.bias[direction] = data_or_null("grad_bias", grads[first + 2], {4 * op.hidden});
  }
  run(threads, [&](const cpu::Kernels& kernels) { kernels.bilstm_backward(op, given, targets, threads); });
}

cpu::SpanSearch unpack_search(const py::tuple& inputs, py::handle max_length, bool strict) {
  require_count("inputs", inputs, 3);
  const Tensor start = floats("start", inputs[0], {kAny, kAny});
  require_elements("start", start);
  const int64_t batch = start.size(0), frames = start.size(1);
  const int64_t longest = max_length.is_none() ? frames : max_length.cast<int64_t>();
  if (longest < 0) throw py::value_error("max_length must be at least 0");
  return {batch,
          frames,
          start.data<float>(),
          data("end", inputs[1], {batch, frames}),
          mask_or_null("mask", inputs[2], {batch, frames}),
          strict,
          std::min(longest, frames)};
}

cpu::Spans unpack_spans(const py::tuple& outputs, Shape shape) {
  require_count("outputs", outputs, 3);
  return {data<int64_t>("first", outputs[0], shape, Dtype::kInt64),
          data<int64_t>("last", outputs[1], shape, Dtype::kInt64), data("score", outputs[2], shape)};
}

void span_argmax(const py::tuple& inputs, const py::tuple& outputs, py::handle max_length, bool strict,
                 int threads) {
  const cpu::SpanSearch search = unpack_search(inputs, max_length, strict);
  const cpu::Spans spans = unpack_spans(outputs, {search.batch});
  run(threads, [&](const cpu::Kernels& kernels) { kernels.span_argmax(search, spans, threads); });
}

void span_topk(const py::tuple& inputs, const py::tuple& outputs, py::handle max_length, bool strict,
               int64_t k, py::handle nms_iou, int threads) {
  const cpu::SpanSearch search = unpack_search(inputs, max_length, strict);
  if (k < 0) throw py::value_error("k must be at least 0");
  const cpu::Spans spans = unpack_spans(outputs, {search.batch, k});
  const float threshold = nms_iou.is_none() ? 2.0f : nms_iou.cast<float>();
  run(threads, [&](const cpu::Kernels& kernels) { kernels.span_topk(search, k, threshold, spans, threads); });
}

void gemm(py::handle a, py::handle b, py::handle bias, py::handle out, bool a_transposed, bool b_transposed,
          bool accumulate, int threads) {
  const Tensor left = floats("a", a, {kAny, kAny});
  const int64_t rows = left.size(a_transposed), depth = left.size(!a_transposed);
  const Tensor right = b_transposed ? floats("b", b, {kAny, depth}) : floats("b", b, {depth, kAny});
  const int64_t columns = right.size(!b_transposed);
  if (accumulate && !bias.is_none()) throw py::value_error("bias cannot be combined with accumulate");
  const cpu::DenseProduct product{rows,
                                  columns,
                                  depth,
                                  left.data<float>(),
                                  right.data<float>(),
                                  data_or_null("bias", bias, {columns}),
                                  a_transposed,
                                  b_transposed,
                                  accumulate,
                                  data("out", out, {rows, columns})};
  run(threads, [&](const cpu::Kernels& kernels) { kernels.dense_product(product, threads); });
}

template <cpu::MathFunction kFunction>
void apply_math(py::handle x, py::handle out) {
  const Tensor source = floats("x", x, {kAny});
  float* target = data("out", out, {source.size(0)});
  run(1, [&](const cpu::Kernels& kernels) {
    kernels.apply_math(kFunction, source.data<float>(), target, source.size(0));
  });
}

double multiply_add_burst(int64_t rounds, int threads) {
  double operations = 0;
  run(threads,
      [&](const cpu::Kernels& kernels) { operations = kernels.multiply_add_burst(rounds, threads); });
  return operations;
}

py::tuple instruction_sets() {
  py::list names;
  for (const cpu::InstructionSet& available : cpu::instruction_sets()) names.append(available.name);
  return py::tuple(names);
}

}  // namespace

void bind_cpu(py::module_ module) {
  module.def("instruction_set", [] { return cpu::instruction_set().name; });
  module.def("instruction_sets", instruction_sets);

  module.def("word_gate_forward", word_gate_forward);
  module.def("word_gate_backward", word_gate_backward);
  module.def("bilstm_forward", bilstm_forward);
  module.def("bilstm_backward", bilstm_backward);
  module.def("span_argmax", span_argmax);
  module.def("span_topk", span_topk);

  module.def("gemm", gemm);
  module.def("exp", apply_math<cpu::MathFunction::kExp>);
  module.def("sigmoid", apply_math<cpu::MathFunction::kSigmoid>);
  module.def("tanh", apply_math<cpu::MathFunction::kTanh>);
  module.def("multiply_add_burst", multiply_add_burst);
}

}  // namespace vtgfast
