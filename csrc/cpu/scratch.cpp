#include "cpu/scratch.h"

#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

#if defined(__SANITIZE_ADDRESS__)
#define VTGFAST_ADDRESS_SANITIZER
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define VTGFAST_ADDRESS_SANITIZER
#endif
#endif

namespace vtgfast::cpu {
namespace {

constexpr std::align_val_t kAlignment{64};
// Blocks that may be kept hold a power of two of bytes. Pages that are never touched take no memory.
constexpr int kSmallestClass = 12, kLargestClass = 25;
constexpr size_t kMostBytesKept = size_t{1} << kLargestClass;
constexpr int kNotKept = 0;  // a block of the very size asked for

int size_class_of([[maybe_unused]] size_t bytes) {
#ifndef VTGFAST_ADDRESS_SANITIZER  // from which a larger block, or one used again, would hide a stray access
  for (int size_class = kSmallestClass; size_class <= kLargestClass; ++size_class) {
    if (bytes <= size_t{1} << size_class) return size_class;
  }
#endif
  return kNotKept;
}

class Store {
 public:
  ~Store() {
    for (Block* block : free_) {
      while (block) {
        Block* next = block->next;
        ::operator delete(block, kAlignment);
        block = next;
      }
    }
  }

  void* take(int size_class) {
    Block* block = free_[size_class];
    if (!block) return ::operator new(size_t{1} << size_class, kAlignment);
    free_[size_class] = block->next;
    bytes_ -= size_t{1} << size_class;
    return block;
  }

  void give_back(void* memory, int size_class) {
    const size_t bytes = size_t{1} << size_class;
    if (bytes_ + bytes > kMostBytesKept) return ::operator delete(memory, kAlignment);
    free_[size_class] = new (memory) Block{free_[size_class]};
    bytes_ += bytes;
  }

 private:
  struct Block {
    Block* next;
  };
  Block* free_[kLargestClass + 1] = {};
  size_t bytes_ = 0;
};

thread_local Store store;

}  // namespace

Scratch::Scratch(int64_t count) {
  if (count >> 60) throw std::bad_alloc();
  const size_t bytes = count * sizeof(float);
  size_class_ = size_class_of(bytes);
  void* memory = size_class_ == kNotKept ? ::operator new(bytes, kAlignment) : store.take(size_class_);
  data_ = static_cast<float*>(memory);
}

Scratch::~Scratch() {
  size_class_ == kNotKept ? ::operator delete(data_, kAlignment) : store.give_back(data_, size_class_);
}

void prefer_huge_pages([[maybe_unused]] void* first, [[maybe_unused]] void* last) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(first) + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = reinterpret_cast<uintptr_t>(last) & ~(kHugePage - 1);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace vtgfast::cpu
