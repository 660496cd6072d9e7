// Reads one launch's arguments in order, checks each, and works out its cuda::Launch.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <type_traits>

#include "bindings/tensor.h"
#include "cuda/ops.h"

namespace vtgfast {

#ifdef VTGFAST_CUDA_ON_HOST  // the tests' build, which runs the kernels on the CPU
constexpr Device kKernelDevice = Device::kCpu;
#else
constexpr Device kKernelDevice = Device::kCuda;
#endif

// The first argument is the stream. All tensors must be on one device, and all features of one dtype.
class CudaCall {
 public:
  explicit CudaCall(const pybind11::args& arguments) : arguments_(arguments) {
    launch_.stream = reinterpret_cast<void*>(number<uintptr_t>("stream"));
  }

  template <typename Number>
  Number number(const char* name) {
    try {
      return next(name).cast<Number>();
    } catch (const pybind11::cast_error&) {
      throw pybind11::type_error(std::string(name) + " must be a number within range");
    }
  }

  int64_t size(const char* name, int64_t least = 1, int64_t most = int64_t{1} << 48) {
    const auto value = number<int64_t>(name);
    if (value >= least && value <= most) return value;
    throw pybind11::value_error(std::string(name) + " must lie between " + std::to_string(least) + " and " +
                                std::to_string(most) + ", not " + std::to_string(value));
  }

  // The next tensor, or null for None if it is not `required`. `void` stands for the features' dtype.
  template <typename Element = void>
  Element* tensor(const char* name, Shape shape, bool required = true) {
    const pybind11::handle capsule = next(name);
    if (!required && capsule.is_none()) return nullptr;
    const Tensor view(name, capsule, kKernelDevice, dtype_of<Element>(), shape);
    if (launch_.device < 0) launch_.device = view.device_index();
    if (launch_.device != view.device_index()) {
      throw pybind11::value_error(std::string(name) + " is not on the other tensors' device");
    }
    if constexpr (std::is_void_v<Element>) features_ = view.dtype();
    if constexpr (std::is_void_v<Element> || std::is_same_v<Element, float>) need_aligned(view.data());
    return view.data<Element>();
  }

  template <typename Element = void>
  Element* optional(const char* name, Shape shape) {
    return tensor<Element>(name, shape, false);
  }

  // Features and float32 tensors are read in vectors where all are aligned; this adds another pointer.
  void need_aligned(const void* pointer) {
    launch_.aligned &= reinterpret_cast<uintptr_t>(pointer) % 16 == 0;
  }

  template <typename Args>
  void run(void (*launcher)(const cuda::Launch&, const Args&), const Args& args) {
    if (position_ != arguments_.size()) throw pybind11::type_error("too many arguments");
    launch_.element = features_ == Dtype::kFloat16    ? cuda::Element::kFloat16
                      : features_ == Dtype::kBFloat16 ? cuda::Element::kBFloat16
                                                      : cuda::Element::kFloat32;
    const pybind11::gil_scoped_release unlocked;  // a launch blocks while the stream's queue is full
    launcher(launch_, args);
  }

 private:
  pybind11::handle next(const char* name) {
    if (position_ == arguments_.size()) throw pybind11::type_error(std::string(name) + " is missing");
    return PyTuple_GetItem(arguments_.ptr(), static_cast<Py_ssize_t>(position_++));
  }

  template <typename Element>
  Dtype dtype_of() const {
    if (std::is_same_v<Element, float>) return Dtype::kFloat32;
    if (std::is_same_v<Element, int64_t>) return Dtype::kInt64;
    if (std::is_same_v<Element, bool>) return Dtype::kBool;
    return features_;
  }

  const pybind11::args& arguments_;
  size_t position_ = 0;
  Dtype features_ = Dtype::kAnyFloat;
  cuda::Launch launch_ = {nullptr, -1, cuda::Element::kFloat32, true};
};

}  // namespace vtgfast
