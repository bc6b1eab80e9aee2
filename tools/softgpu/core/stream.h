// A stream is a queue of jobs with a thread of its own, so work is as asynchronous as on a GPU.
#pragma once
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>

#include "api.h"

namespace softgpu {

using Stream = CUstream_st;
using Job = std::function<void()>;

// A place in a stream's queue. An empty mark has always been reached.
struct Mark {
  std::shared_ptr<Stream> stream;
  uint64_t position = 0;
  bool reached() const;
  void wait() const;
};

// While it is open, the jobs of its streams are recorded for a graph, and do not run.
struct Capture {
  CUgraph graph = nullptr;
  std::vector<Job> jobs{};
  bool open = true;
};

Stream &create_stream(unsigned flags, int priority);
void destroy_stream(CUstream handle);
// Null stands for the default stream of the current context.
Stream &stream(CUstream handle);

}  // namespace softgpu

struct CUstream_st : std::enable_shared_from_this<CUstream_st> {
  explicit CUstream_st(CUctx_st &context, unsigned flags = 0, int priority = 0)
      : context(context), flags(flags), priority(priority) {}

  // A job that throws a Failure spoils the context.
  softgpu::Mark submit(softgpu::Job job);
  void wait_for(const softgpu::Mark &mark);
  softgpu::Mark end();
  void synchronize();
  bool capturing() const { return capture && capture->open; }

  CUctx_st &context;
  const unsigned flags;
  const int priority;
  std::shared_ptr<softgpu::Capture> capture;

 private:
  friend struct softgpu::Mark;
  softgpu::Mark push(softgpu::Job job);
  std::vector<softgpu::Mark> implicit_predecessors();
  void serve();

  std::mutex mutex_;
  std::condition_variable work_, progress_;
  std::deque<softgpu::Job> jobs_;
  uint64_t submitted_ = 0, finished_ = 0;
  bool served_ = false;
};
