// Creating, describing and ending communicators.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "../runtime/runtime.h"
#include "group.h"

using namespace softgpu;

static ncclUniqueId new_id() {
  static std::atomic<int> made;
  ncclUniqueId id;
  memset(&id, 0xA5, sizeof id);  // A real id is not text either.
  snprintf(id.internal, sizeof id, "nccl-%d-%d", getpid(), made++);
  return id;
}

static void create(ncclComm_t *out, int ranks, const ncclUniqueId &id, int rank) {
  require(cudaFree(nullptr) == cudaSuccess, ncclUnhandledCudaError);
  require(rank >= 0 && rank < ranks && ranks <= MOST_RANKS, ncclInvalidArgument, "no such rank");
  require(!strncmp(id.internal, "nccl-", 5) && id.internal[sizeof id - 1] == char(0xA5), ncclSystemError, "the id is damaged");
  ncclComm *made = *out = communicators.add(new ncclComm{current(), id.internal, rank, ranks});
  add_setup([made] { made->join(); });
}

static void create_all(ncclComm_t *out, int count, const int *ordinals) {
  ncclUniqueId id = new_id();
  initialize();
  group_start();
  context_stack().push_back(nullptr);
  for (int rank = 0; rank < count; rank++) {
    require(cudaSetDevice(ordinals ? ordinals[rank] : rank) == cudaSuccess, ncclUnhandledCudaError);
    create(out + rank, count, id, rank);
  }
  context_stack().pop_back();
  group_end();
}

// The object stays, since another thread may be inside a call that the abort has just ended.
static void end(ncclComm &c, bool abort) {
  c.aborted = abort;
  if (abort) journal("abort", c.name);
  if (c.meeting) c.ring(c.rank);
  c.last_work.wait();
  c.last_send.wait();
  communicators.remove(&c);
}

extern "C" {
ncclResult_t ncclGetVersion(int *out) NCCL(*out = NCCL_VERSION_CODE)
ncclResult_t ncclGetUniqueId(ncclUniqueId *out) NCCL(*out = new_id())
ncclResult_t ncclCommInitRank(ncclComm_t *out, int ranks, ncclUniqueId id, int rank) NCCL(create(out, ranks, id, rank))
ncclResult_t ncclCommInitRankConfig(ncclComm_t *out, int ranks, ncclUniqueId id, int rank, ncclConfig_t *)
    NCCL(create(out, ranks, id, rank))
ncclResult_t ncclCommInitRankScalable(ncclComm_t *out, int ranks, int rank, int, ncclUniqueId *ids, ncclConfig_t *)
    NCCL(create(out, ranks, ids[0], rank))
ncclResult_t ncclCommInitAll(ncclComm_t *out, int count, const int *ordinals) NCCL(create_all(out, count, ordinals))
ncclResult_t ncclCommSplit(ncclComm_t c, int color, int key, ncclComm_t *out, ncclConfig_t *)
    NCCL(comm(c); add_setup([=] { *out = c->split(color, key); }))
ncclResult_t ncclCommFinalize(ncclComm_t c) NCCL(comm(c).last_work.wait())
ncclResult_t ncclCommDestroy(ncclComm_t c) NCCL(if (c) end(comm(c), false))
ncclResult_t ncclCommAbort(ncclComm_t c) NCCL(if (c) end(comm(c), true))
ncclResult_t ncclCommGetAsyncError(ncclComm_t c, ncclResult_t *out) NCCL(*out = comm(c).async_error)
ncclResult_t ncclCommCount(ncclComm_t c, int *out) NCCL(*out = comm(c).ranks)
ncclResult_t ncclCommUserRank(ncclComm_t c, int *out) NCCL(*out = comm(c).rank)
ncclResult_t ncclCommCuDevice(ncclComm_t c, int *out) NCCL(*out = comm(c).context.ordinal)
ncclResult_t ncclMemAlloc(void **out, size_t size) NCCL(require(!cudaMalloc(out, size), ncclUnhandledCudaError))
ncclResult_t ncclMemFree(void *pointer) NCCL(require(!cudaFree(pointer), ncclUnhandledCudaError))
}
