// Keeps a pass's helper threads spinning for a moment, in case another pass follows at once.
//
// A decoding step is over a hundred passes of some tens of microseconds each, which is about as
// long as a sleeping thread takes to wake. A team never waits for a helper to arrive, so nothing
// here affects a result: a helper that misses a pass only makes it slower.
#pragma once

#include <chrono>

#include "core/team.h"

namespace seqkit {

class Standby {
 public:
  // Like RunTogether, but it first uses the helpers that are still spinning after an earlier pass.
  template <class Pass>
  static void Run(std::shared_ptr<const Pass> pass, Index size, const Resources& resources) {
    if (size == 1) return RunTogether(pass, size, resources);
    Standby& standby = Instance();
    const auto job = std::make_shared<Job>(size, [pass](Worker& worker) { pass->Run(worker); });
    standby.Post(job);
    // A helper counts from when it is scheduled, or those that are slow to wake would pile up.
    std::atomic<Index>& helpers = standby.helpers_.value;
    for (Index count = helpers.load(); count < size - 1;) {
      if (helpers.compare_exchange_weak(count, count + 1)) {
        resources.schedule([&standby] { standby.Help(); });
        ++count;
      }
    }
    job->Work(0);
  }

 private:
  // Longer than the other operations between two matmuls of a decoding step.
  static constexpr std::chrono::microseconds kPatience{100};

  struct Job {
    Job(Index size, std::function<void(Worker&)> pass) : team(size), run(std::move(pass)) {}

    void Work(Index me) {
      if (me >= Index(team.next.size())) return;
      const FlushDenormals flushing;
      Worker worker(team, me);
      run(worker);
    }

    Team team;
    const std::function<void(Worker&)> run;
    std::atomic<Index> joined{1};
  };

  // It is never destroyed, since a helper may still be spinning when the process exits.
  static Standby& Instance() {
    static Standby* const standby = new Standby;
    return *standby;
  }

  void Post(std::shared_ptr<Job> job) {
    Lock();
    latest_.swap(job);
    posted_.value.fetch_add(1, std::memory_order_relaxed);
    Unlock();
  }

  void Help() {
    for (Index seen = 0; AwaitPostAfter(seen);) {
      Lock();
      const std::shared_ptr<Job> job = latest_;
      seen = posted_.value.load(std::memory_order_relaxed);
      Unlock();
      job->Work(job->joined.fetch_add(1, std::memory_order_relaxed));
    }
    helpers_.value.fetch_sub(1, std::memory_order_relaxed);
  }

  bool AwaitPostAfter(Index seen) const {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    for (int spins = 1; posted_.value.load(std::memory_order_relaxed) == seen; ++spins) {
      Pause();
      if (spins % 64) continue;
      if (std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::yield();  // Any thread with real work gets this core first.
    }
    return true;
  }

  // A mutex would put a thread to sleep, for a lock that is held for nanoseconds.
  void Lock() {
    for (int spins = 1; locked_.exchange(true, std::memory_order_acquire); ++spins) {
      spins % 64 ? Pause() : std::this_thread::yield();
    }
  }
  void Unlock() { locked_.store(false, std::memory_order_release); }

  Counter posted_, helpers_;
  std::atomic<bool> locked_{false};
  std::shared_ptr<Job> latest_;
};

}  // namespace seqkit
