// A communicator is a file that all its ranks map, be they threads or processes.
#pragma once
#include <nccl.h>

#include "../core/memory.h"

namespace softgpu {

constexpr int MOST_RANKS = 16;
enum Lane { COLLECTIVE, POINT_TO_POINT };

// A ring buffer from one rank to another. As in NCCL, a small send ends without a receiver.
struct Channel {
  static constexpr size_t CAPACITY = 1 << 19;
  std::atomic<uint64_t> written, read;
  std::atomic<bool> sender_came, receiver_came;
  char bytes[CAPACITY];
};

struct Seat {
  std::atomic<bool> taken;
  int pid, card, ranks;
  size_t host;
  bool p2p_disabled, shm_disabled;
  std::pair<int64_t, int64_t> offers[2];  // by turns, since a rank may be one offer ahead
  std::atomic<int> offer_count;
  std::atomic<uint32_t> bell;  // rung whenever another rank changes something that this one may wait for
};

struct Meeting {
  Seat seats[MOST_RANKS];
  Channel channels[2][MOST_RANKS][MOST_RANKS];  // by lane, sender and receiver
};

struct Transfer {
  bool sending;
  int peer;
  char *data = nullptr;
  size_t size = 0;
};

struct Aborted {};

void log(const char *level, const Context &context, const std::string &text, const std::string &source = "");
void log_start(const Context &context, const std::string &text);
// The machine is at fault.
[[noreturn]] void fail(ncclResult_t status, const Context &context, const char *source, const std::string &text);
// The caller is.
[[noreturn]] void refuse(ncclResult_t status, const Context &context, const std::string &text);
bool setting(const char *name);

}  // namespace softgpu

struct ncclComm {
  softgpu::Context &context;
  std::string name;
  int rank = 0, ranks = 0;
  softgpu::Meeting *meeting = nullptr;
  std::atomic<bool> aborted = false;
  std::atomic<ncclResult_t> async_error = ncclSuccess;
  softgpu::Mark last_work{};
  std::shared_ptr<softgpu::Stream> sender{};  // for nccl-send-early
  softgpu::Mark last_send{};

  // These wait for the other ranks.
  void join();
  std::vector<std::pair<int64_t, int64_t>> gather(std::pair<int64_t, int64_t> offer);
  ncclComm *split(int color, int key);
  void connect(softgpu::Lane lane, const std::vector<softgpu::Transfer> &transfers);
  void exchange(softgpu::Lane lane, const std::vector<softgpu::Transfer> &transfers);

  softgpu::Channel &channel(softgpu::Lane lane, const softgpu::Transfer &transfer);
  std::string path_to(int peer) const;
  bool suffers(const char *kind, const softgpu::Transfer &transfer) const;
  void ring(int peer);
  void wait_until(const std::function<bool()> &done);
};

#define NCCL(...) { return softgpu::nccl_api(__func__, [&] { __VA_ARGS__; }); }

namespace softgpu {

extern Handles<ncclComm> communicators;
inline ncclComm &comm(ncclComm_t handle) { return communicators.get(handle, ncclInvalidArgument); }

template <class Body>
ncclResult_t nccl_api(const char *name, Body body) {
  int status = api<int>(name, body);
  return status < ncclNumResults ? ncclResult_t(status) : ncclUnhandledCudaError;
}

}  // namespace softgpu
