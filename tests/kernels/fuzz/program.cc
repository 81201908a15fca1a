// Random programs for native/program, both sound and broken, each in one direction.
#include "program/program.h"

#include "problem.h"

namespace seqkit::test {
namespace {

enum { kIds, kReset, kDone, kText, kSizes, kConstants, kEntering, kInput, kRecorded };
constexpr Op kSmooth[] = {kCopy, kNeg, kAbs, kTanh, kLogistic, kSin,
                          kAdd,  kSub, kMul, kMax,  kMin,      kMulAdd};

struct Value {
  Operand at;
  std::int32_t width;
};

// Every result has a place of its own, and is read only while that lasts.
class Writer {
 public:
  Writer(Random& random, bool backward, std::int32_t widest)
      : random_(random), backward_(backward), widest_(widest) {
    const Value state = New(kLane, Width());
    shape.state = state.width, shape.inputs = shape.outputs = 1;
    shape.widths[kTotals] = kMostSums;
    known_ = {New(kShared, Width())};
    if (backward) known_.push_back(New(kResiduals, Width()));
    known_.push_back(New(kBlock, Width()));
    Add({phase_, kRead, known_.back().width, 0, known_.back().at, {}});
    sizes = {1.0 * known_.back().width};
    Compute();
    Begin(kLoop), known_.push_back(state), Compute();
    Fill(kTanh, state);
    Begin(kEpilogue), Compute();
    const Value last = known_.back();
    Add({phase_, kWrite, last.width, 0, {}, {last.at}});
    sizes.push_back(last.width), shape.instructions = text.size();
  }

  Shape shape{};
  std::vector<Instruction> text;
  Doubles sizes;

 private:
  static constexpr Index kMostSums = 64;

  std::int32_t Width() { return random_.OneIn(5) ? 1 : random_.Between(1, widest_); }
  void Add(Instruction instruction) { text.push_back(instruction); }

  Value New(Space space, Index width) {
    const auto offset = std::int32_t(shape.widths[space]);
    shape.widths[space] += RoundUp(width, kPanel) + random_.Between(0, 3);
    return {{space, offset, 1}, std::int32_t(width)};
  }

  Space AnySpace(Space first) {
    const auto space = Space(random_.Between(first, backward_ ? kBlock : kResiduals));
    return space == kLane && phase_ != kLoop ? kBlock : space;
  }

  void Forget(Space space) {
    const auto there = [&](Value value) { return value.at.space == space; };
    known_.erase(std::remove_if(known_.begin(), known_.end(), there), known_.end());
  }
  void Begin(Phase phase) { phase_ = phase, Forget(kTile), Forget(kLane); }
  Value Any() { return known_[known_.size() - 1 - random_.Between(0, known_.size() - 1) / 2]; }

  void Fill(Op op, Value out) {
    Instruction it{phase_, op, out.width, 0, out.at, {}};
    for (Operand& in : it.in) {
      const Value from = Any();
      in = from.at, in.step = from.width >= out.width;
    }
    Add(it);
  }

  void Compute() {
    for (Index count = random_.Between(0, 8); count > 0; --count) {
      const Index choice = random_.Between(0, 9);
      if (choice < 3) Forget(kTile);
      const Value a = Any(), b = Any();
      if (choice < 2) {
        const Value out = New(AnySpace(kLane), Width());
        const Value panels = New(kShared, RoundUp(out.width, kPanel) * a.width);
        Add({phase_, kMatmul, out.width, a.width, out.at, {a.at, panels.at}});
        known_.push_back(out);
      } else if (choice == 2 && phase_ != kLoop) {
        Add({phase_, kOuter, b.width, a.width, New(kTotals, a.width * b.width).at, {a.at, b.at}});
      } else if (choice == 3) {
        const Operand sums{kSums, std::int32_t(random_.Between(0, 8)), 1};
        shape.widths[kSums] = kMostSums;
        Add({phase_, kAdd, std::min(a.width, 50), 0, sums, {sums, a.at}});
      } else if (choice == 4) {
        known_.push_back(New(AnySpace(kTile), 1));
        Add({phase_,
             Op(random_.Between(kReduceSum, kReduceMin)),
             a.width,
             0,
             known_.back().at,
             {a.at}});
      } else {
        const Value out = New(AnySpace(kTile), random_.Between(1, a.width));
        Fill(kSmooth[random_.Between(0, std::size(kSmooth) - 1)], out);
        known_.push_back(out);
      }
    }
  }

  Random& random_;
  const bool backward_;
  const std::int32_t widest_;
  Phase phase_ = kPrologue;
  std::vector<Value> known_;
};

double Apply(Op op, double a, double b) {
  if (op == kReduceSum || op == kAdd) return a + b;
  if (op == kReduceMax || op == kMax) return std::max(a, b);
  if (op == kReduceMin || op == kMin) return std::min(a, b);
  if (op == kSub || op == kMul) return op == kSub ? a - b : a * b;
  if (op == kTanh || op == kSin) return op == kTanh ? std::tanh(a) : std::sin(a);
  return op == kNeg ? -a : op == kAbs ? std::abs(a) : op == kLogistic ? Logistic(a) : a;
}

// One token goes through the whole program.
void Interpret(const Writer& program, Arguments& spaces, const double* input, double* output) {
  for (const Instruction& it : program.text) {
    const auto at = [&](Operand operand) {
      return spaces[operand.space == kSums ? kTotals : operand.space].data() + operand.offset;
    };
    const auto [a, b, c] = it.in;
    double* out = at(it.out);
    for (Index i = 0; i < it.width; ++i) {
      if (it.op == kRead) {
        out[i] = input[i];
      } else if (it.op == kWrite) {
        output[i] = at(a)[i];
      } else if (it.op == kMatmul) {
        const double* column = at(b) + i / kPanel * it.depth * kPanel + i % kPanel;
        out[i] = 0;
        for (Index k = 0; k < it.depth; ++k) out[i] += at(a)[k] * column[k * kPanel];
      } else if (it.op == kOuter) {
        for (Index k = 0; k < it.depth; ++k) out[k * it.width + i] += at(a)[k] * at(b)[i];
      } else if (it.op < kCopy) {
        *out = i ? Apply(it.op, *out, at(a)[i]) : *at(a);
      } else {
        const double addend = it.op == kMulAdd ? at(c)[i * c.step] : 0;
        out[i] =
            Apply(it.op == kMulAdd ? kMul : it.op, at(a)[i * a.step], at(b)[i * b.step]) + addend;
      }
    }
  }
}

Arguments Reference(const Writer& program, const Shape& shape, bool backward, const Arguments& in) {
  const Index inputs = program.sizes[0], outputs = program.sizes[1];
  Arguments spaces;
  for (const Index width : shape.widths) spaces.emplace_back(width);
  spaces[kShared] = in[kConstants];
  Doubles y(shape.slots() * outputs), leaving;
  double* state = spaces[kLane].data();
  for (Index id = 0; id < shape.segments; ++id) {
    std::copy_n(&in[kEntering][id * shape.state], shape.state, state);
    std::vector<Index> slots = SlotsOf(in[kIds], id);
    if (shape.reverse != backward) std::reverse(slots.begin(), slots.end());
    for (const Index slot : slots) {
      if (backward)
        std::copy_n(in[kRecorded].begin(), shape.widths[kResiduals], &spaces[kResiduals][0]);
      if (At(in[backward ? kDone : kReset], slot)) std::fill_n(state, shape.state, 0);
      Interpret(program, spaces, &in[kInput][slot * inputs], &y[slot * outputs]);
      if (At(in[backward ? kReset : kDone], slot)) std::fill_n(state, shape.state, 0);
    }
    leaving.insert(leaving.end(), state, state + shape.state);
  }
  if (backward) return {y, leaving, spaces[kTotals]};
  return {{}, y, leaving, spaces[kTotals]};
}

}  // namespace

// Most are small. Some have many lanes, many blocks, or weights that the cores share out.
Problem Draw(Random& random) {
  const bool backward = random.OneIn(2), wide = random.OneIn(6);
  const Writer program(random, backward, wide ? 700 : 70);
  Shape n = program.shape;
  n.cores = random.Cores(), n.reverse = random.OneIn(4);
  n.rows = random.Between(0, 6), n.time = random.Between(0, wide ? 5 : 20);
  if (!wide && random.OneIn(4)) n.rows = random.Between(1, 200), n.time = 700 / n.rows;
  Doubles ids = random.Ids(n.rows, n.time, n.segments), text;
  for (std::size_t i = 0; i < program.text.size() * sizeof(Instruction) / 4; ++i) {
    text.push_back(reinterpret_cast<const std::int32_t*>(program.text.data())[i]);
  }

  Problem problem;
  problem.only_backward = backward;
  if ((problem.broken = random.OneIn(2))) {
    if (random.OneIn(4)) random.Break(ids, n.segments);
    for (Index i = random.Between(0, 2); i > 0; --i) {
      double& field = text[random.Between(0, text.size() - 1)];
      field =
          random.OneIn(4) ? random.Between(INT32_MIN, INT32_MAX) : field + random.Between(-3, 3);
    }
    for (std::size_t i = 1; i < text.size(); i += sizeof(Instruction) / 4) {
      if (text[i] >= kCopy && random.OneIn(2)) text[i] = random.Between(kCopy, kOps - 1);
    }
  }
  problem.attributes.resize(sizeof n / sizeof(Index));
  std::memcpy(problem.attributes.data(), &n, sizeof n);
  const Index slots = n.slots(), flagged = n.reverse ? 0 : random.Between(kIds, kDone);
  problem.Add(ids, kInteger);
  for (const int k : {kReset, kDone}) problem.Add(random.Flags((flagged == k) * slots, 6), kFlag);
  problem.Add(text, kInteger), problem.Add(program.sizes, kInteger);
  problem.Add(random.Numbers(n.widths[kShared], wide ? 1.0 / 32 : 1.0 / 8));
  problem.Add(random.Numbers(n.segments * n.state));
  problem.Add(random.Steps(ids, program.sizes[0]));
  if (backward) {
    // The plan orders the record's rows, so here they are all alike.
    Doubles record, row = random.Numbers(n.widths[kResiduals]);
    for (Index i = 0; i < slots; ++i) record.insert(record.end(), row.begin(), row.end());
    problem.Add(record);
  } else {
    problem.results = {{slots * n.widths[kResiduals]}};
  }
  problem.results.push_back({slots * Index(program.sizes[1])});
  problem.results.push_back({n.segments * n.state}), problem.results.push_back({n.widths[kTotals]});
  problem.reference = [=](const Arguments& in) { return Reference(program, n, backward, in); };
  problem.tolerance = 1e-4, problem.relative = true;
  return problem;
}

}  // namespace seqkit::test
