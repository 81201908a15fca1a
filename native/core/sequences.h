// Finds the slots of each sequence in a batch.
#pragma once

#include <vector>

#include "core/matrix.h"
#include "core/team.h"

namespace seqkit {

// Safe for any ids. An id that is out of range, or reappears in a second place, counts as padding
// there. Null ids give an empty batch.
class Sequences {
 public:
  Sequences(const std::int32_t* ids, Index rows, Index time, Index segments)
      : slots_(segments, Range{0, 0}), is_real_(rows * time) {
    for (Index begin = 0, end; ids && begin < rows * time; begin = end) {
      const Index id = ids[begin], row_end = RoundUp(begin + 1, time);
      for (end = begin + 1; end < row_end && ids[end] == id;) ++end;
      if (id < 0 || id >= segments || slots_[id].size()) continue;
      slots_[id] = {begin, end};
      std::fill(is_real_.begin() + begin, is_real_.begin() + end, true);
      tokens_ += end - begin;
    }
    for (Index id = 0; id < segments; ++id) longest_first_.push_back(id);
    std::stable_sort(longest_first_.begin(), longest_first_.end(),
                     [&](Index a, Index b) { return slots_[a].size() > slots_[b].size(); });
  }

  Range operator[](Index id) const { return slots_[id]; }
  bool IsReal(Index slot) const { return is_real_[slot]; }
  Index tokens() const { return tokens_; }

  // Calls task(id, i) for each sequence and each i below `count`, starting with the longest.
  template <class Task>
  void ForEach(Worker& worker, Index count, Task task) const {
    const Index segments = slots_.size(), team = worker.team_size();
    const Index total = segments * count, share = DivideUp(total, team);
    // Each worker starts on its own contiguous share, so assign tasks to the shares round-robin.
    worker.ForEach(share * team, [&](Index k) {
      const Index rank = k % share * team + k / share;
      if (rank < total) task(longest_first_[rank / count], rank % count);
    });
  }

  template <class T>
  void ClearPadding(Worker& worker, Matrix<T> values) const {
    const Index slots = is_real_.size();
    worker.ForMany(values.data && tokens_ < slots ? slots : 0, [&](Index slot) {
      if (!is_real_[slot]) values[slot].Clear();
    });
  }

 private:
  std::vector<Range> slots_;
  std::vector<bool> is_real_;
  std::vector<Index> longest_first_;
  Index tokens_ = 0;
};

}  // namespace seqkit
