// Streams, events and host callbacks.
#include <chrono>

#include "../core/memory.h"

using namespace softgpu;
using Clock = std::chrono::steady_clock;

struct CUevent_st {
  Context &context;
  unsigned flags;
  std::mutex mutex{};
  Mark mark{};
  std::shared_ptr<Clock::time_point> time{};
  std::shared_ptr<Capture> capture{};  // a stream that waits for the event joins it
};

static Handles<CUevent_st> events;

static Mark mark_of(CUevent handle) {
  std::lock_guard lock(events.get(handle).mutex);
  return handle->mark;
}

static void record(CUevent_st &event, Stream &on) {
  require(&event.context == &on.context, CUDA_ERROR_INVALID_HANDLE, "the event is another device's");
  std::lock_guard lock(event.mutex);
  event.capture = on.capture;
  if (event.flags & CU_EVENT_DISABLE_TIMING && on.flags & CU_STREAM_NON_BLOCKING) {
    event.mark = on.end();
  } else {
    event.time = std::make_shared<Clock::time_point>();
    event.mark = on.submit([time = event.time] { *time = Clock::now(); });
  }
}

static void wait(Stream &waiting, CUevent event) {
  waiting.wait_for(mark_of(event));
  if (event->capture && event->capture->open) waiting.capture = event->capture;
}

static float elapsed(CUevent_st &start, CUevent_st &end) {
  for (CUevent event : {&start, &end}) {
    require(event->time && !(event->flags & CU_EVENT_DISABLE_TIMING), CUDA_ERROR_INVALID_HANDLE, "the event has no time");
    require(mark_of(event).reached(), CUDA_ERROR_NOT_READY);
  }
  return std::chrono::duration<float, std::milli>(*end.time - *start.time).count();
}

static void query(const Context &context, const Mark &mark) {
  context.check();
  require(mark.reached(), CUDA_ERROR_NOT_READY);
}

static void call_on_host(Stream &on, Job callback) {
  on.submit([callback] {
    open_device_memory_to_this_thread(false);
    callback();
    open_device_memory_to_this_thread(true);
  });
}

#undef cuEventElapsedTime
extern "C" {
CUresult cuStreamCreate(CUstream *out, unsigned flags) API(*out = &create_stream(flags, 0))
CUresult cuStreamCreateWithPriority(CUstream *out, unsigned flags, int priority)
    API(*out = &create_stream(flags, priority))
CUresult cuStreamDestroy(CUstream s) API(destroy_stream(s))
CUresult cuStreamGetCtx(CUstream s, CUcontext *out) API(*out = &stream(s).context)
CUresult cuStreamGetDevice(CUstream s, CUdevice *out) API(*out = stream(s).context.ordinal)
CUresult cuStreamGetFlags(CUstream s, unsigned *out) API(*out = stream(s).flags)
CUresult cuStreamGetPriority(CUstream s, int *out) API(*out = stream(s).priority)
CUresult cuStreamQuery(CUstream s) API(query(stream(s).context, stream(s).end()))
CUresult cuStreamSynchronize(CUstream s) API(stream(s).synchronize())
CUresult cuStreamWaitEvent(CUstream s, CUevent e, unsigned) API(wait(stream(s), e))
CUresult cuStreamIsCapturing(CUstream s, CUstreamCaptureStatus *out)
    API(*out = stream(s).capturing() ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE)
CUresult cuLaunchHostFunc(CUstream s, CUhostFn function, void *data)
    API(call_on_host(stream(s), [=] { function(data); }))
CUresult cuStreamAddCallback(CUstream s, CUstreamCallback function, void *data, unsigned)
    API(call_on_host(stream(s), [=, &owner = stream(s).context] { function(s, CUresult(+owner.error), data); }))

CUresult cuEventCreate(CUevent *out, unsigned flags) API(*out = events.add(new CUevent_st{current(), flags}))
CUresult cuEventDestroy(CUevent e) API(events.get(e); events.remove(e); delete e)
CUresult cuEventRecord(CUevent e, CUstream s) API(record(events.get(e), stream(s)))
CUresult cuEventQuery(CUevent e) API(query(events.get(e).context, mark_of(e)))
CUresult cuEventSynchronize(CUevent e) API(mark_of(e).wait(); e->context.check())
CUresult cuEventElapsedTime(float *out, CUevent a, CUevent b) API(*out = elapsed(events.get(a), events.get(b)))
CUresult cuEventElapsedTime_v2(float *out, CUevent a, CUevent b) API(*out = elapsed(events.get(a), events.get(b)))
}
