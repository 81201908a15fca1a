// Schedules the order in which a batch's tokens are processed. Code that uses a Plan sees neither
// rows nor padding.
//
// A *run* is a series of tokens that pass their state on: a sequence, or the part of one between
// resets. Runs are placed end to end in *lanes* of about equal length, and a *step* takes one token
// from each lane that has any left. Every layout of the same sequences is therefore equally fast.
//
// A *route* is a set of lanes. If the runs divide evenly, each core gets its own route, and never
// waits for another core or reads what another wrote. Otherwise all cores share one route.
#pragma once

#include <vector>

#include "core/range.h"

namespace seqkit {

inline constexpr Index kMostLanes = 128;
// A matmul with fewer rows than this is no faster, since it is limited by reading the weights.
inline constexpr Index kFewestRows = 4;

// A batch's layout. `reset` and `done` are null if the call has no such flags.
struct Batch {
  Index rows, time, segments;
  bool reverse;
  const std::int32_t* ids;
  const std::uint8_t *reset, *done;
};

struct Limits {
  Index most_routes, block_tokens;
  Index step_weights;  // The number of weights that each step reads.
};

struct Token {
  std::int32_t slot;   // Its index in the flattened [rows, time].
  std::int32_t load;   // The segment id whose initial state it starts from, or -1.
  std::int32_t store;  // The segment id whose final state it produces, or -1.
  bool first, last;    // Whether it begins or ends its run.
};

struct Route {
  // Ordered by step, and within a step by lane. Longer lanes come first.
  std::vector<Token> tokens;
  std::vector<Index> firsts;  // Each step's first token, with an empty step at the end.
  // Ranges of steps, short enough for their temporaries to stay in cache.
  std::vector<Range> blocks;
  Index first_record;  // The number of tokens in earlier routes.

  Index Lanes(Index step) const { return firsts[step + 1] - firsts[step]; }
  Range Tokens(Range steps) const { return {firsts[steps.begin], firsts[steps.end]}; }

  // A token's slot, or -1 if there is no such token.
  Index Slot(Index token) const {
    return token >= 0 && token < firsts.back() ? tokens[token].slot : -1;
  }
};

struct Plan {
  // Safe for any ids. If an id is out of range, or reappears in a second place, the tokens there
  // neither load nor store a state.
  Plan(const Batch& batch, const Limits& limits);

  std::vector<Route> routes;    // No route is empty.
  std::vector<bool> has_steps;  // For each id.
  Index tokens = 0;
};

}  // namespace seqkit
