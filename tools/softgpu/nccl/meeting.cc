// How ranks find each other, and wait for each other.
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <span>

#include "comm.h"

using namespace softgpu;

Handles<ncclComm> softgpu::communicators;

void ncclComm::ring(int peer) {
  meeting->seats[peer].bell++;
  syscall(SYS_futex, &meeting->seats[peer].bell, FUTEX_WAKE, INT_MAX);
}

void ncclComm::wait_until(const std::function<bool()> &done) {
  for (auto &bell = meeting->seats[rank].bell;;) {
    uint32_t heard = bell;
    if (aborted) throw Aborted();  // first, or later work would write into a message that was cut off
    if (done()) return;
    syscall(SYS_futex, &bell, FUTEX_WAIT, heard, nullptr);
  }
}

void ncclComm::join() {
  std::string self = format("ncclCommInitRankConfig comm %p rank %d nranks %d cudaDev %d", (void *)this, rank, ranks, context.ordinal);
  static std::once_flag first;
  std::call_once(first, [&] { log_start(context, format("NCCL version %d.%d.%d", NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH)); });
  // A slow start is silent, as NCCL is while it loads its kernels.
  delay_for("nccl-slow-start", context.card.index);
  log_start(context, self + " - Init START");
  std::string path = machine_folder() + "/" + name;
  int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  require(file >= 0 && !ftruncate(file, sizeof(Meeting)), ncclSystemError, "the id is not valid");
  meeting = (Meeting *)mmap(nullptr, sizeof(Meeting), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  Seat *seats = meeting->seats, &own = seats[rank];
  if (own.taken) refuse(ncclInvalidUsage, context, format("Bootstrap Root : rank %d of %d ranks has already checked in", rank, ranks));
  own.pid = getpid(), own.card = context.card.index, own.ranks = ranks;
  own.host = std::hash<std::string>()(getenv("NCCL_HOSTID") ?: "");
  own.p2p_disabled = setting("NCCL_P2P_DISABLE") || std::string(getenv("NCCL_P2P_LEVEL") ?: "") == "LOC";
  own.shm_disabled = setting("NCCL_SHM_DISABLE");
  own.taken = true;
  for (int peer = 0; peer < ranks; peer++) ring(peer);
  wait_until([&] { return std::all_of(seats, seats + ranks, [](Seat &seat) { return +seat.taken; }); });
  unlink(path.c_str());
  for (int a = 0; a < ranks; a++) {
    if (seats[a].ranks != ranks) refuse(ncclInvalidUsage, context, "Bootstrap Root : mismatch in rank count");
    for (int b = 0; b < a; b++) {
      if (seats[a].card != seats[b].card || seats[a].host != seats[b].host) continue;
      if (!setting("NCCL_MULTI_RANK_GPU_ENABLE"))
        refuse(ncclInvalidUsage, context, "Multiple Ranks are using the same GPU/Partition. Set NCCL_MULTI_RANK_GPU_ENABLE=1 to enable this configuration.");
      if (atoi(getenv("NCCL_NVLS_ENABLE") ?: "2") == 1)
        refuse(ncclInvalidUsage, context, "NCCL_NVLS_ENABLE has been set to \"1\" and communicator has multiple ranks using the same NVML device.");
    }
    if (suffers("nccl-refuse", {true, a})) fail(ncclUnhandledCudaError, context, "transport/p2p.cc:290", "Cuda failure 'invalid argument'");
  }
  log_start(context, self + " - Init COMPLETE");
  journal("communicator", format("%s rank %d of %d on card %d", name.c_str(), rank, ranks, own.card));
}

std::vector<std::pair<int64_t, int64_t>> ncclComm::gather(std::pair<int64_t, int64_t> offer) {
  std::span seats(meeting->seats, ranks);
  int turn = seats[rank].offer_count;
  seats[rank].offers[turn % 2] = offer;
  seats[rank].offer_count++;
  for (int peer = 0; peer < ranks; peer++) ring(peer);
  wait_until([&] { return std::ranges::all_of(seats, [&](Seat &seat) { return seat.offer_count > turn; }); });
  std::vector<std::pair<int64_t, int64_t>> offers;
  for (Seat &seat : seats) offers.push_back(seat.offers[turn % 2]);
  return offers;
}

ncclComm *ncclComm::split(int color, int key) {
  auto offers = gather({color, key});
  if (color == NCCL_SPLIT_NOCOLOR) return nullptr;
  auto *child = new ncclComm{context, format("%s.%d.%d", name.c_str(), +meeting->seats[rank].offer_count, color)};
  for (int peer = 0; peer < ranks; peer++)
    if (offers[peer].first == color)
      child->ranks++, child->rank += std::pair(int(offers[peer].second), peer) < std::pair(key, rank);
  child->join();
  return communicators.add(child);
}

Channel &ncclComm::channel(Lane lane, const Transfer &t) {
  return t.sending ? meeting->channels[lane][rank][t.peer] : meeting->channels[lane][t.peer][rank];
}

std::string ncclComm::path_to(int peer) const {
  const Seat &own = meeting->seats[rank], &other = meeting->seats[peer];
  bool near = own.host == other.host;
  if (near && links() != Links::NO_PEER_ACCESS && !own.p2p_disabled && !other.p2p_disabled)
    return own.pid == other.pid ? "P2P/direct pointer" : "P2P/CUMEM";
  return near && !own.shm_disabled ? "SHM/direct/direct" : "NET/Socket/0";
}

bool ncclComm::suffers(const char *kind, const Transfer &t) const {
  return has_fault(kind, context.card.index, meeting->seats[t.peer].card, t.size) && path_to(t.peer).starts_with("P2P");
}

// As in NCCL, the first use of a channel blocks the host until the other end uses it too.
void ncclComm::connect(Lane lane, const std::vector<Transfer> &transfers) {
  for (const Transfer &t : transfers) {
    Channel &c = channel(lane, t);
    if ((t.sending ? c.sender_came : c.receiver_came).exchange(true)) continue;
    ring(t.peer);
    std::string path = path_to(t.peer);
    if (t.sending && t.peer != rank)
      log("INFO", context, format("Channel 00/%d : %d[%d] -> %d[%d] %svia %s", lane, rank, context.card.index, t.peer,
                                  meeting->seats[t.peer].card, path.starts_with("NET") ? "[send] " : "", path.c_str()));
  }
  for (const Transfer &t : transfers)
    wait_until([&c = channel(lane, t)] { return c.sender_came && c.receiver_came; });
}
