#include "cpu/scratch.h"

#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace vtgfast::cpu {
namespace {

constexpr std::align_val_t kAlignment{64};
constexpr size_t kMostBytesKept = size_t{32} << 20;
// Blocks hold a power of two of bytes. Pages that are never touched take no memory.
constexpr int kSmallestClass = 12, kClasses = 63;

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
  Block* free_[kClasses] = {};
  size_t bytes_ = 0;
};

thread_local Store store;

}  // namespace

Scratch::Scratch(int64_t count) : size_class_(kSmallestClass) {
  while (int64_t{1} << size_class_ >> 2 < count) {
    if (++size_class_ == kClasses) throw std::bad_alloc();
  }
  data_ = static_cast<float*>(store.take(size_class_));
}

Scratch::~Scratch() { store.give_back(data_, size_class_); }

void prefer_huge_pages([[maybe_unused]] float* data, [[maybe_unused]] int64_t count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = reinterpret_cast<uintptr_t>(data + count) & ~(kHugePage - 1);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace vtgfast::cpu
