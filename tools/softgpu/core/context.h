// The devices that this process sees, each with its primary context. There are no other contexts.
#pragma once
#include <atomic>

#include "api.h"
#include "stream.h"

struct CUctx_st {
  const softgpu::Card &card;
  const int ordinal;
  std::mutex mutex{};
  int references = 0, holding = -1;
  unsigned flags = 0;
  size_t allocated = 0;
  std::atomic<uint64_t> peers = 0;  // a bit for each ordinal whose memory it may touch
  std::atomic<int> error = 0;       // as on a GPU, a kernel's failure spoils the context for good
  std::vector<std::shared_ptr<CUstream_st>> streams{};  // the first is the default stream

  void retain();
  void release();
  void check() const { softgpu::require(!error, error); }
  void synchronize();
  size_t free_memory() const;
  // Counts an allocation, or with a negative size a release, against the card's memory.
  // Returns how much was in use before, which stands for the allocation's place on the card.
  size_t account(ptrdiff_t bytes);
};

namespace softgpu {

using Context = CUctx_st;

void initialize();
const std::vector<Context *> &devices();
Context &device(int ordinal);
Context &context(CUcontext handle);
std::vector<Context *> &context_stack();  // of this thread
Context &current();

}  // namespace softgpu
