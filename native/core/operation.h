// The interface to an operation's folder: what it is given, and the three names it must define.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <vector>

#include "core/range.h"

namespace seqkit {

inline void Require(bool holds) {
  if (!holds) throw std::invalid_argument("The arrays do not fit together.");
}

// A call's sizes and options. None is negative.
struct Attributes {
  const Index* values;
  std::size_t count;

  // Copies them into a struct that has one Index field for each.
  template <class Fields>
  Fields As() const {
    Require(count * sizeof(Index) == sizeof(Fields));
    Require(std::all_of(values, values + count, [](Index value) { return value >= 0; }));
    Fields fields;
    std::memcpy(&fields, values, sizeof fields);
    return fields;
  }
};

enum Need { kRequired, kOptional };

// A call's arguments and then its results, consumed in order. Each must have exactly the size that
// the pass expects, except that an optional one may be empty, which gives a null pointer.
class Arrays {
 public:
  enum Kind { kGiven, kAllNull };
  explicit Arrays(Kind kind = kGiven) : kind_(kind) {}

  void Add(void* data, std::size_t bytes) { buffers_.push_back({data, bytes}); }

  template <class T>
  T* Next(Index count, Need need) {
    if (kind_ == kAllNull) return nullptr;
    Require(taken_ < buffers_.size());
    const auto [data, bytes] = buffers_[taken_++];
    if (need == kOptional && bytes == 0) return nullptr;
    Require(bytes == count * sizeof(T));
    return static_cast<T*>(data);
  }

 private:
  Kind kind_;
  std::vector<std::pair<void*, std::size_t>> buffers_;
  std::size_t taken_ = 0;
};

// What a pass may use: a workspace of WorkspaceBytes, and threads borrowed from XLA's pool.
struct Resources {
  std::byte* workspace;
  int threads;
  std::function<void(std::function<void()>)> schedule;
};

namespace operation {

// The interface version. Increase it whenever an older build would misread its arguments.
extern const int kInterface;
std::size_t WorkspaceBytes(Attributes attributes, bool backward);
void Run(Attributes attributes, bool backward, Arrays& arrays, const Resources& resources);

}  // namespace operation
}  // namespace seqkit
