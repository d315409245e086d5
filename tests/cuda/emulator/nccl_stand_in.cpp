// Stands in for libnccl, and holds its callers to NCCL's rules. Where the real one would hang or
// give undefined results, this one fails with the reason.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <set>
#include <thread>
#include <utility>

#include "backends/cuda/nccl_library.h"
#include "cuda/emulator/api.h"
#include "cuda/emulator/settings.h"
#include "cuda/emulator/stream.h"

using namespace trtstack::emulator;

namespace {

// What one rank sends to, or receives from, one peer.
struct Leg {
  int peer;
  Range range;
};

// A collective, or a group of sends and receives.
struct Call {
  bool is_collective = false;
  bool is_captured = false;
  std::vector<Leg> sends;
  std::vector<Leg> receives;
};

struct Seat {
  std::optional<Call> waiting;  // its stream has reached this call
  bool is_served = false;       // and the last rank to arrive has moved the data
  bool is_aborted = false;
};

}  // namespace

struct ncclComm {
  std::shared_ptr<std::vector<Seat>> seats;
  int rank = 0;
  int device = 0;
  std::shared_ptr<int> held_by_graphs = std::make_shared<int>();
};

namespace {

auto& live_communicators = *new std::set<ncclComm_t>;  // outlives static destructors

struct OpenGroup {
  int depth = 0;
  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;
  Call call;
};
thread_local OpenGroup open_group;
thread_local std::string last_error;

ncclResult_t nccl_call(const std::function<void()>& body, bool needs_device = true) {
  const cudaError_t status = api_call(body, needs_device);
  if (status == cudaSuccess) return ncclSuccess;
  last_error = cudaGetErrorString(cudaGetLastError());
  return status == cudaErrorInvalidValue ? ncclInvalidUsage : ncclUnhandledCudaError;
}

void require(bool holds, const char* rule) {
  if (!holds) throw Error(cudaErrorInvalidValue, "NCCL: ", rule);
}

ncclComm& live(ncclComm_t communicator) {
  require(live_communicators.contains(communicator), "the communicator has been ended");
  return *communicator;
}

Range operand(const void* pointer, std::size_t count, ncclDataType_t type) {
  require(type == ncclUint8, "only bytes are emulated");
  require(is_in_space(Space::kDevice, pointer), "a buffer must be in device memory");
  require_device_memory(pointer, count);
  return {pointer, count};
}

// The legs between two ranks pair up in order.
void move_data(const Call& from, int sender, const Call& to, int receiver) {
  require(from.is_collective == to.is_collective, "the ranks made different calls");
  require(from.is_captured == to.is_captured, "a call was captured on some ranks only");
  std::vector<Leg> sends = from.sends;
  std::vector<Leg> receives = to.receives;
  std::erase_if(sends, [&](const Leg& leg) { return leg.peer != receiver; });
  std::erase_if(receives, [&](const Leg& leg) { return leg.peer != sender; });
  require(sends.size() == receives.size(), "sends and receives do not pair up");
  for (std::size_t i = 0; i < sends.size(); ++i) {
    require(sends[i].range.size() == receives[i].range.size(), "the ranks' counts differ");
    std::memmove(receives[i].range.pointer(), sends[i].range.pointer(), sends[i].range.size());
  }
}

bool attend(std::vector<Seat>& seats, int rank, const Call& call) {
  Seat& own = seats[rank];
  if (std::exchange(own.is_served, false) || own.is_aborted) {
    own.waiting.reset();
    return true;
  }
  for (const auto* legs : {&call.sends, &call.receives}) {  // a graph can outlive its memory
    for (const Leg& leg : *legs) require_device_memory(leg.range.pointer(), leg.range.size());
  }
  own.waiting = call;
  const auto is_there = [](const Seat& seat) { return seat.waiting && !seat.is_aborted; };
  if (!std::ranges::all_of(seats, is_there)) return false;
  for (int sender = 0; sender < std::ssize(seats); ++sender) {
    for (int receiver = 0; receiver < std::ssize(seats); ++receiver) {
      move_data(*seats[sender].waiting, sender, *seats[receiver].waiting, receiver);
    }
  }
  for (Seat& seat : seats) seat = {.is_served = &seat != &own};
  return true;
}

void enqueue_call(const ncclComm& communicator, Call call, cudaStream_t stream) {
  require(
      communicator.device == current_device() && find_stream(stream)->device == current_device(),
      "the communicator, the stream and the current device must agree");
  call.is_captured = find_stream(stream)->capture.has_value();
  const auto hold = call.is_captured ? communicator.held_by_graphs : nullptr;
  submit(stream, Meeting{[seats = communicator.seats, rank = communicator.rank, call, hold] {
           return attend(*seats, rank, call);
         }});
}

ncclResult_t init_all(ncclComm_t* communicators, int count, const int* devices) {
  return nccl_call([&] {
    forbid_during_capture("making communicators");
    const std::set distinct(devices, devices + count);
    require(std::ssize(distinct) == count, "two ranks have one GPU");
    require(*distinct.begin() >= 0 && *distinct.rbegin() < settings().devices, "no such GPU");
    const auto seats = std::make_shared<std::vector<Seat>>(count);
    for (int rank = 0; rank < count; ++rank) {
      communicators[rank] = new ncclComm{seats, rank, devices[rank]};
      live_communicators.insert(communicators[rank]);
    }
  });
}

// Both ways of ending wait until no graph holds the communicator's work.
ncclResult_t end(ncclComm_t communicator, bool aborts) {
  std::weak_ptr<int> held;
  const auto release = [&] {
    Seat& seat = (*live(communicator).seats)[communicator->rank];
    require(aborts || !seat.waiting, "a communicator is destroyed while it waits for a peer");
    seat.is_aborted = true;
    held = communicator->held_by_graphs;
    live_communicators.erase(communicator);
    delete communicator;
  };
  const ncclResult_t result = nccl_call(release, /*needs_device=*/false);
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  while (!held.expired()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (aborts || std::chrono::steady_clock::now() < deadline) continue;
    std::cerr << "emulator: ncclCommDestroy would wait for ever for a graph\n";
    std::abort();
  }
  return result;
}

ncclResult_t all_gather(const void* sent, void* received, std::size_t count, ncclDataType_t type,
                        ncclComm_t communicator, cudaStream_t stream) {
  return nccl_call([&] {
    require(open_group.depth == 0, "collectives in a group are not emulated");
    const auto ranks = static_cast<int>(live(communicator).seats->size());
    const Range from = operand(sent, count, type);
    const Range all = operand(received, ranks * count, type);
    require(!from.overlaps(all) || from.begin == all.begin + communicator->rank * count,
            "an all-gather in place must send the rank's own part");
    Call call{.is_collective = true};
    for (int peer = 0; peer < ranks; ++peer) {
      call.sends.push_back({peer, from});
      call.receives.push_back({peer, {static_cast<std::byte*>(received) + peer * count, count}});
    }
    enqueue_call(*communicator, call, stream);
  });
}

template <class Pointer, std::vector<Leg> Call::* kLegs>
ncclResult_t add_leg(Pointer buffer, std::size_t count, ncclDataType_t type, int peer,
                     ncclComm_t communicator, cudaStream_t stream) {
  return nccl_call([&] {
    require(open_group.depth > 0, "outside a group, a send or receive blocks its stream");
    require(peer >= 0 && peer < std::ssize(*live(communicator).seats), "no such peer");
    require(open_group.communicator == nullptr ||
                (open_group.communicator == communicator && open_group.stream == stream),
            "groups of several communicators or streams are not emulated");
    open_group.communicator = communicator;
    open_group.stream = stream;
    (open_group.call.*kLegs).push_back({peer, operand(buffer, count, type)});
  });
}

ncclResult_t group_end() {
  if (open_group.depth == 0) return ncclInvalidUsage;
  if (--open_group.depth > 0) return ncclSuccess;
  const OpenGroup group = std::exchange(open_group, {});
  if (group.communicator == nullptr) return ncclSuccess;
  return nccl_call([&] {
    for (const Leg& receive : group.call.receives) {
      const auto overlaps = [&](const Leg& send) { return send.range.overlaps(receive.range); };
      require(std::ranges::none_of(group.call.sends, overlaps), "a receive overwrites a send");
    }
    enqueue_call(live(group.communicator), group.call, group.stream);
  });
}

}  // namespace

trtstack::cuda::Nccl trtstack::cuda::load_nccl() {
  return {.init_all = init_all,
          .destroy = [](ncclComm_t communicator) { return end(communicator, false); },
          .abort = [](ncclComm_t communicator) { return end(communicator, true); },
          .async_error =
              [](ncclComm_t communicator, ncclResult_t* progress) {
                *progress = ncclSuccess;
                return nccl_call([&] { live(communicator); }, /*needs_device=*/false);
              },
          .error_string = [](ncclResult_t) { return last_error.c_str(); },
          .all_gather = all_gather,
          .group_start =
              [] {
                ++open_group.depth;
                return ncclSuccess;
              },
          .group_end = group_end,
          .send = add_leg<const void*, &Call::sends>,
          .receive = add_leg<void*, &Call::receives>};
}
