// Random calls of native/attention.
#include "problem.h"

namespace seqkit::test {
namespace {

enum { kQueryIds, kKeyIds, kFirst, kLast, kWritten, kScale, kQueries, kKeys, kValues = kKeys + 2 };

struct Sizes {
  Index rows, time, key_rows, key_time, segments, heads, key_heads, keys, values;
  Index capacity, half, masked, cores;
};

// A sequence's keys or values for one head: the cache's, oldest first, and then the batch's.
std::vector<const double*> InOrder(const Sizes& n, const Arguments& in, int which, Index id,
                                   Index head) {
  const Index width = which == kKeys ? n.keys : n.values, written = At(in[kWritten], id);
  std::vector<const double*> rows;
  for (Index t = std::max<Index>(written - n.capacity, 0); t < written; ++t) {
    rows.push_back(&in[which][((id * n.key_heads + head) * n.capacity + t % n.capacity) * width]);
  }
  for (const Index slot : SlotsOf(in[kKeyIds], id)) {
    rows.push_back(&in[which + 1][(slot * n.key_heads + head) * width]);
  }
  return rows;
}

Arguments Reference(const Sizes& n, const Arguments& in) {
  Doubles y(n.rows * n.time * n.heads * n.values);
  for (Index i = 0; i < n.segments * n.heads; ++i) {
    const Index id = i / n.heads, key_head = i % n.heads / (n.heads / n.key_heads);
    const auto keys = InOrder(n, in, kKeys, id, key_head);
    const auto values = InOrder(n, in, kValues, id, key_head);
    for (const Index slot : SlotsOf(in[kQueryIds], id)) {
      const Index row = slot * n.heads + i % n.heads;
      double total = 0;
      for (Index k = 0; k < Index(keys.size()); ++k) {
        if (k < in[kFirst][slot] || k > in[kLast][slot]) continue;
        const double* query = &in[kQueries][row * n.keys];
        const double score = std::inner_product(query, query + n.keys, keys[k], 0.0);
        const double weight = std::exp(in[kScale][0] * score);
        for (Index v = 0; v < n.values; ++v) y[row * n.values + v] += weight * values[k][v];
        total += weight;
      }
      for (Index v = 0; total && v < n.values; ++v) y[row * n.values + v] /= total;
    }
  }
  return {y};
}

}  // namespace

Problem Draw(Random& random) {
  Sizes n{};
  const Index longest = random.OneIn(2) ? 12 : 260;
  n.rows = random.Between(0, 2), n.time = random.Between(0, longest);
  n.key_rows = random.Between(0, 2), n.key_time = random.Between(0, longest);
  n.key_heads = random.Between(1, 2), n.heads = n.key_heads * random.Between(1, 3);
  n.keys = random.Between(1, random.OneIn(4) ? 70 : 20);
  n.values = random.Between(1, random.OneIn(4) ? 70 : 20);
  n.capacity = random.OneIn(3) * random.Between(1, longest), n.half = random.OneIn(3);
  n.masked = !random.OneIn(4);
  n.cores = random.Cores();
  Doubles ids = random.Ids(n.rows, n.time, n.segments), key_ids = ids;
  if (random.OneIn(2)) {
    n.key_rows = n.rows, n.key_time = n.time;
  } else {
    key_ids = random.Ids(n.key_rows, n.key_time, n.segments);
  }
  Doubles written(n.capacity ? n.segments : 0);
  for (double& each : written) each = random.Between(0, 3 * n.capacity);
  // A sliding range of keys, which now and then jumps ahead as it does at the end of an episode.
  Doubles first(ids.size()), last(ids.size(), 3 * longest);
  for (Index id = 0; n.masked && id < n.segments; ++id) {
    const Index ahead = random.OneIn(3) * random.Between(0, longest);
    const Index behind = random.Between(0, longest), episodes = random.OneIn(2);
    Index at = random.OneIn(2) * random.Between(0, longest / 2), start = 0;
    for (const Index slot : SlotsOf(ids, id)) {
      if (episodes && random.OneIn(30)) start = at;
      first[slot] = std::max(at - behind, start), last[slot] = at++ + ahead;
    }
  }

  Problem problem;
  if ((problem.broken = random.OneIn(4))) {
    for (Doubles* each : {&ids, &key_ids, &first, &last, &written}) random.Break(*each, n.segments);
  }
  problem.attributes = {n.rows, n.time,   n.key_rows, n.key_time, n.segments, n.heads, n.key_heads,
                        n.keys, n.values, n.capacity, n.half,     n.masked,   n.cores};
  for (const Doubles& each : {ids, key_ids, first, last, written}) problem.Add(each, kInteger);
  problem.Add(random.Numbers(1));
  problem.Add(random.Steps(ids, n.heads * n.keys));
  for (const Index width : {n.key_heads * n.keys, n.key_heads * n.values}) {
    problem.Add(random.Numbers(n.segments * n.capacity * width), n.half ? kHalf : kFloat);
    problem.Add(random.Steps(key_ids, width), n.half ? kHalf : kFloat);
  }

  const Index queries = ids.size() * n.heads;
  problem.results = {{queries * n.values}, {queries * 2}};
  problem.reference = [n](const Arguments& in) { return Reference(n, in); };
  problem.handed_on = {0, 1};
  problem.cotangents = {random.Numbers(queries * n.values)};
  problem.gradients = {{kScale, {random.OneIn(2) * queries}}};
  for (int k = kQueries; k < kValues + 2; ++k) problem.Differentiate(k, !random.OneIn(4));
  return problem;
}

}  // namespace seqkit::test
