// The order in which a batch's real tokens are visited. Rows and padding end here.
//
// A *run* is a stretch of tokens that hand their state on: a sequence, or the part of one between
// resets. Runs are laid end to end in *lanes* of about equal length, and a *step* takes one token
// from each lane that still has any. So every layout of the same sequences is equally fast.
#pragma once

#include <vector>

#include "matrix.h"

namespace seqkit {

inline constexpr Index kMostLanes = 128;
// Steps are grouped into blocks of up to this many tokens, whose temporaries stay in the cache.
inline constexpr Index kBlockTokens = 512;

struct Token {
  std::int32_t slot;   // Where it lies in the flattened rows.
  std::int32_t load;   // The id whose initial state it starts from, or -1.
  std::int32_t store;  // The id whose final state it makes, or -1.
  bool first, last;    // In its run.
};

struct Plan {
  // It accepts any ids at all. If one is out of range, or comes up again in another place, the
  // tokens there neither load nor store a state.
  explicit Plan(const Layer& layer);

  // Step by step, and within a step lane by lane. Lanes that end sooner come later.
  std::vector<Token> tokens;
  std::vector<Range> blocks;    // Of steps.
  std::vector<bool> has_steps;  // For each id.

  Index First(Index step) const { return firsts_[step]; }
  Index Lanes(Index step) const { return firsts_[step + 1] - firsts_[step]; }
  Range Tokens(Range steps) const { return {firsts_[steps.begin], firsts_[steps.end]}; }

 private:
  std::vector<Index> firsts_;  // With an empty step at the end.
};

}  // namespace seqkit
