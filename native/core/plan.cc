#include "core/plan.h"

#include <numeric>
#include <queue>
#include <tuple>

namespace seqkit {
namespace {

struct Run {
  Index begin, length;  // In slots.
  std::int32_t load, store;
  Index lane = 0, step = 0;  // Where it starts.
};

bool Flagged(const std::uint8_t* flags, Index slot) { return flags && flags[slot]; }

// Splits one sequence into runs at its flags. `id` is -1 if it must not load or store a state.
void AddRuns(const Batch& batch, Range slots, std::int32_t id, std::vector<Run>& runs) {
  Index begin = slots.begin;
  for (Index end = begin + 1; end <= slots.end; ++end) {
    if (end < slots.end && !Flagged(batch.reset, end) && !Flagged(batch.done, end - 1)) continue;
    const bool loads = begin == slots.begin && !Flagged(batch.reset, begin);
    const bool stores = end == slots.end && !Flagged(batch.done, end - 1);
    runs.push_back({begin, end - begin, loads ? id : -1, stores ? id : -1});
    begin = end;
  }
}

std::vector<Run> FindRuns(const Batch& batch, std::vector<bool>& has_steps) {
  std::vector<Run> runs;
  for (Index begin = 0, end; begin < batch.rows * batch.time; begin = end) {
    const std::int32_t id = batch.ids[begin];
    const Index row_end = RoundUp(begin + 1, batch.time);
    for (end = begin + 1; end < row_end && batch.ids[end] == id;) ++end;
    if (id < 0) continue;
    const bool valid = id < batch.segments && !has_steps[id];
    if (valid) has_steps[id] = true;
    AddRuns(batch, {begin, end}, valid ? id : -1, runs);
  }
  return runs;
}

Index TokensOf(const std::vector<Run>& runs) {
  return std::accumulate(runs.begin(), runs.end(), Index{0},
                         [](Index sum, const Run& run) { return sum + run.length; });
}

// About as many lanes as can be kept busy for the length of the longest run, which is runs[0].
Index LanesFor(const std::vector<Run>& runs) {
  if (runs.empty()) return 0;
  const Index busy = (2 * TokensOf(runs) + runs[0].length) / (2 * runs[0].length);
  return std::min({busy, kMostLanes, static_cast<Index>(runs.size())});
}

// Puts each run, longest first, on the lane that is shortest so far. Returns the lanes' lengths.
std::vector<Index> AssignToLanes(std::vector<Run>& runs, Index lanes) {
  std::vector<Index> lengths(lanes);
  using Entry = std::pair<Index, Index>;  // A length, and its lane.
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> shortest;
  for (Index lane = 0; lane < lanes; ++lane) shortest.emplace(0, lane);
  for (Run& run : runs) {
    std::tie(run.step, run.lane) = shortest.top();
    shortest.pop();
    shortest.emplace(lengths[run.lane] += run.length, run.lane);
  }
  return lengths;
}

// Sorts the lanes by decreasing length, so that the active ones are always a prefix.
void SortLanes(std::vector<Index>& lengths, std::vector<Run>& runs) {
  std::vector<Index> order(lengths.size()), rank(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](Index a, Index b) { return lengths[a] > lengths[b]; });
  for (std::size_t i = 0; i < order.size(); ++i) rank[order[i]] = i;
  for (Run& run : runs) run.lane = rank[run.lane];
  std::sort(lengths.begin(), lengths.end(), std::greater<>());
}

Route RouteThrough(std::vector<Run> runs, bool reverse, Index block_tokens, Index recorded) {
  std::vector<Index> lengths = AssignToLanes(runs, LanesFor(runs));
  SortLanes(lengths, runs);

  Route route{{}, {0}, {}, recorded};
  auto& [tokens, firsts, blocks, first_record] = route;
  for (Index step = 0; !lengths.empty(); ++step) {
    firsts.push_back(firsts.back() + lengths.size());
    if (blocks.empty() || firsts.back() - firsts[blocks.back().begin] > block_tokens) {
      blocks.push_back({step, step});
    }
    ++blocks.back().end;
    while (!lengths.empty() && lengths.back() == step + 1) lengths.pop_back();
  }
  firsts.push_back(firsts.back());

  tokens.resize(firsts.back());
  for (const Run& run : runs) {
    for (Index i = 0; i < run.length; ++i) {
      const bool first = i == 0, last = i == run.length - 1;
      const std::int32_t slot = run.begin + (reverse ? run.length - 1 - i : i);
      tokens[firsts[run.step + i] + run.lane] = {slot, first ? run.load : -1, last ? run.store : -1,
                                                 first, last};
    }
  }
  return route;
}

// Returns one group of runs for each core, or a single group if the cores should cooperate.
std::vector<std::vector<Run>> SplitAmongCores(const Limits& limits, std::vector<Run> runs) {
  const Index count = limits.most_routes, tokens = TokensOf(runs);
  // A matmul with few rows is limited by reading the weights, so it is faster if each core caches
  // only a part of them.
  const bool thin = LanesFor(runs) < kFewestRows * count;
  if (count == 1 || (thin && limits.step_weights > kCachedFloats)) {
    return {runs};
  }
  const std::vector<Index> lengths = AssignToLanes(runs, count);
  if (*std::max_element(lengths.begin(), lengths.end()) * count > tokens * 5 / 4) return {runs};
  std::vector<std::vector<Run>> shares(count);
  for (const Run& run : runs) shares[run.lane].push_back(run);
  return shares;
}

}  // namespace

Plan::Plan(const Batch& batch, const Limits& limits) : has_steps(batch.segments) {
  std::vector<Run> runs = FindRuns(batch, has_steps);
  std::stable_sort(runs.begin(), runs.end(),
                   [](const Run& a, const Run& b) { return a.length > b.length; });
  std::vector<std::vector<Run>> shares = SplitAmongCores(limits, std::move(runs));
  for (std::vector<Run>& share : shares) {
    if (share.empty()) continue;
    routes.push_back(RouteThrough(std::move(share), batch.reverse, limits.block_tokens, tokens));
    tokens += routes.back().tokens.size();
  }
}

}  // namespace seqkit
