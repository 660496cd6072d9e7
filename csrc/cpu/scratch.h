// Working memory for the length of one call.
#pragma once

#include <cstddef>
#include <cstdint>

namespace vtgfast::cpu {

// Uninitialised floats, aligned to a cache line. Each thread keeps a bounded store of freed blocks, because
// fresh pages cost more than the arithmetic on them does.
class Scratch {
 public:
  explicit Scratch(int64_t count);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  float* data() const { return data_; }

  // The same memory, for numbers that are no larger.
  template <typename Float>
  Float* as() const {
    return reinterpret_cast<Float*>(data_);
  }

 private:
  float* data_;
  int size_class_;
};

// Asks for huge pages behind a large array that is about to be written in full. Only a hint.
void prefer_huge_pages(void* begin, void* end);

template <typename Float>
void prefer_huge_pages(Float* data, int64_t count) {
  prefer_huge_pages(data, data + count);
}

}  // namespace vtgfast::cpu
