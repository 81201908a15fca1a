// A sum that several tasks accumulate into concurrently.
#pragma once

#include "core/matrix.h"
#include "core/team.h"

namespace seqkit {

// Each part accumulates into its own copy, and the copies are summed in a fixed order, so that the
// result is bitwise independent of the scheduling. The first part's copy is the result array.
class Total {
 public:
  Total(Arena& arena, float* result, Index rows, Index width, Index parts)
      : result_(result),
        spare_(arena.Take<float>((parts - 1) * rows * width)),
        size_(rows * width),
        width_(width),
        parts_(parts) {}

  Matrix<float> operator[](Index part) const {
    return {part && result_ ? spare_ + (part - 1) * size_ : result_, width_};
  }

  void Clear(Worker& worker) const {
    worker.ForMany(pieces(), [&](Index i) {
      for (Index part = 0; part < parts_; ++part) Piece(part, i).Clear();
    });
  }

  void Finish(Worker& worker) const {
    worker.ForMany(parts_ > 1 ? pieces() : 0, [&](Index i) {
      for (Index part = 1; part < parts_; ++part) Piece(0, i).Add(Piece(part, i));
    });
  }

 private:
  static constexpr Index kPiece = 4096;

  Index pieces() const { return result_ ? DivideUp(size_, kPiece) : 0; }
  Row<float> Piece(Index part, Index i) const {
    return {(*this)[part].data + i * kPiece, std::min(kPiece, size_ - i * kPiece)};
  }

  float *result_, *spare_;
  Index size_, width_, parts_;
};

}  // namespace seqkit
