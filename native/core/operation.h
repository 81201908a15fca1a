// What an operation's folder is given, and the three names that it defines.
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

// A call's sizes and options, none of them negative.
struct Attributes {
  const Index* values;
  std::size_t count;

  // Reads them into a struct of as many Index fields.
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

// A call's arguments and then its results, taken in order. Each must have exactly the size that
// the pass will assume, unless it is optional and empty. It is then null.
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

// What a pass may use: memory of WorkspaceBytes, and threads that belong to someone else.
struct Resources {
  std::byte* workspace;
  int threads;
  std::function<void(std::function<void()>)> schedule;
};

namespace operation {

// It changes whenever a build from older sources would misread its arguments.
extern const int kInterface;
std::size_t WorkspaceBytes(Attributes attributes, bool backward);
void Run(Attributes attributes, bool backward, Arrays& arrays, const Resources& resources);

}  // namespace operation
}  // namespace seqkit
