// The order in which a batch's real tokens are visited. Rows and padding end here.
//
// A *run* is a stretch of tokens that hand their state on: a sequence, or the part of one between
// resets. Runs are laid end to end in *lanes* of about equal length, and a *step* takes one token
// from each lane that still has any. So every layout of the same sequences is equally fast.
//
// A *route* is a set of lanes. If the runs divide evenly, each core gets a route of its own, and
// never waits for another or reads what another wrote. Otherwise all cores share one.
#pragma once

#include <vector>

#include "core/range.h"

namespace seqkit {

inline constexpr Index kMostLanes = 128;
// A product of fewer rows than this takes as long, since it waits for its weights.
inline constexpr Index kFewestRows = 4;

// A batch's layout. A null array holds no flags.
struct Batch {
  Index rows, time, segments;
  bool reverse;
  const std::int32_t* ids;
  const std::uint8_t *reset, *done;
};

struct Limits {
  Index most_routes, block_tokens;
  Index step_weights;  // What each step must read.
};

struct Token {
  std::int32_t slot;   // Where it lies in the flattened rows.
  std::int32_t load;   // The id whose initial state it starts from, or -1.
  std::int32_t store;  // The id whose final state it makes, or -1.
  bool first, last;    // In its run.
};

struct Route {
  // Step by step, and within a step lane by lane. Lanes that end sooner come later.
  std::vector<Token> tokens;
  std::vector<Index> firsts;  // Each step's first token, with an empty step at the end.
  std::vector<Range> blocks;  // Of steps, few enough that their temporaries stay in the cache.
  Index first_record;         // The tokens of earlier routes.

  Index Lanes(Index step) const { return firsts[step + 1] - firsts[step]; }
  Range Tokens(Range steps) const { return {firsts[steps.begin], firsts[steps.end]}; }

  // A token's slot, or -1 if there is no such token.
  Index Slot(Index token) const {
    return token >= 0 && token < firsts.back() ? tokens[token].slot : -1;
  }
};

struct Plan {
  // It accepts any ids at all. If one is out of range, or comes up again in another place, the
  // tokens there neither load nor store a state.
  Plan(const Batch& batch, const Limits& limits);

  std::vector<Route> routes;    // None is empty.
  std::vector<bool> has_steps;  // For each id.
  Index tokens = 0;
};

}  // namespace seqkit
