// A team of threads that runs the stages of one pass, with work stealing.
//
// Every worker runs the same code, in which each ForEach is a stage. A worker waits for a stage's
// *tasks* to finish, never for other workers to arrive, and it steals any task that has not been
// started. So it only ever waits for work that is already running on another thread. The pass
// finishes even if no other thread ever joins, as when all of the pool's threads are busy in other
// such passes.
#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "core/operation.h"
#include "core/simd.h"

namespace seqkit {

struct alignas(64) Counter {
  std::atomic<Index> value{0};
};

struct Team {
  explicit Team(Index size) : next(size) {}

  // A stage's tasks are split into one share for each worker, so that a worker sees the same data
  // again in the next stage. Each share has a cursor, with the stage in its upper bits and the next
  // task in its lower bits.
  std::vector<Counter> next;
  Counter finished;  // The number of finished tasks, over all stages.
};

class Worker {
 public:
  Worker(Team& team, Index me) : team_(team), me_(me) {}

  Index index() const { return me_; }
  Index team_size() const { return team_.next.size(); }

  // Returns once task(i) has been run, by some worker, for each i below `count`.
  template <class Task>
  void ForEach(Index count, Task task) {
    for (Index first = 0; first < count; first += kStage - 1) {
      const auto offset_task = [&](Index i) { task(first + i); };
      RunStage(std::min(count - first, kStage - 1), std::ref(offset_task));
    }
  }

  // Like ForEach, for tasks so small that they are best run in a few large batches.
  template <class Task>
  void ForMany(Index count, Task task) {
    const Index parts = std::min(count, 4 * team_size());
    ForEach(parts, [&](Index part) {
      const Range items = Range{0, count}.Part(part, parts);
      for (Index i = items.begin; i < items.end; ++i) task(i);
    });
  }

 private:
  static constexpr Index kStage = 1 << 24;
  static constexpr int kShortSpin = 32, kLongSpin = 256;

  [[gnu::noinline]] void RunStage(Index count, const std::function<void(Index)>& task) {
    if (team_size() == 1) {
      for (Index i = 0; i < count; ++i) task(i);
      return;
    }
    stage_ += kStage, due_ += count;
    for (Index i = 0; i < team_size() && !IsFinished(); ++i) {
      const Index share = (me_ + i) % team_size();
      const Range tasks = Range{0, count}.Part(share, team_size());
      Index ran = 0;
      for (Index k; (k = Claim(team_.next[share], tasks.size())) >= 0; ++ran) task(tasks.begin + k);
      if (ran) team_.finished.value.fetch_add(ran, std::memory_order_acq_rel);
      // The others are usually about to finish, and reading their cursors would slow them down.
      if (i == 0) Spin(kShortSpin);
    }
    while (!Spin(kLongSpin)) std::this_thread::yield();
  }

  bool IsFinished() const { return team_.finished.value.load(std::memory_order_acquire) >= due_; }

  bool Spin(int times) const {
    for (; times > 0 && !IsFinished(); --times) Pause();
    return times > 0;
  }

  // Claims the next of a share's `count` tasks, or returns -1 if all are taken.
  Index Claim(Counter& cursor, Index count) const {
    Index seen = cursor.value.load(std::memory_order_relaxed);
    for (Index k; (k = std::max<Index>(seen - stage_, 0)) < count;) {
      if (cursor.value.compare_exchange_weak(seen, stage_ + k + 1, std::memory_order_relaxed)) {
        return k;
      }
    }
    return -1;
  }

  Team& team_;
  const Index me_;
  Index stage_ = 0, due_ = 0;
};

// Calls Run(worker) on each job. A single job gets the whole team. Otherwise each job runs on one
// thread.
template <class Job>
void RunEach(Worker& worker, const std::vector<Job>& jobs) {
  if (jobs.size() == 1) return jobs[0].Run(worker);
  worker.ForEach(jobs.size(), [&](Index i) {
    Team only(1);
    Worker alone(only, 0);
    jobs[i].Run(alone);
  });
}

// How many of `most` threads are worth waking for `work` multiplications.
inline Index WorkersFor(double work, Index most) {
  return std::clamp<double>(work / (1 << 21), 1, std::max<Index>(most, 1));
}

// Calls pass->Run(worker) on `size` workers, including this thread. A worker that starts after this
// function has returned finds no tasks left, and so touches nothing but the pass object.
template <class Pass>
void RunTogether(std::shared_ptr<const Pass> pass, Index size, const Resources& resources) {
  const auto work = [pass, team = std::make_shared<Team>(size)](Index me) {
    const FlushDenormals flushing;
    Worker worker(*team, me);
    pass->Run(worker);
  };
  for (Index me = 1; me < size; ++me) resources.schedule([work, me] { work(me); });
  work(0);
}

}  // namespace seqkit
