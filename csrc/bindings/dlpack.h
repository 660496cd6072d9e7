// The part of the DLPack ABI that a reader of "dltensor" capsules needs.
#pragma once

#include <cstdint>

namespace vtgfast::dlpack {

constexpr char kCapsuleName[] = "dltensor";

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kPinnedCpu = 3 };
enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6 };

// A capsule points at a managed tensor, whose first member this is.
struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_index;
  int32_t rank;
  uint8_t type_code;
  uint8_t type_bits;
  uint16_t type_lanes;
  const int64_t* shape;
  const int64_t* strides;  // in elements; null if contiguous
  uint64_t byte_offset;
};

}  // namespace vtgfast::dlpack
