#pragma once

#include "runtime/engine/checks.h"

namespace trtstack {

// output[place + i] = input[first + i], for i below width
struct Piece {
  Value input;
  std::int32_t first = 0;
  std::int32_t width = 0;
  std::int32_t place = 0;

  static void fields(auto& piece, auto&& field) {
    field("input", piece.input);
    field("first", piece.first);
    field("width", piece.width);
    field("place", piece.place);
  }
};

// Splits, joins or pads rows. A column that no piece covers is zero.
struct ColumnsOp {
  static constexpr std::string_view kName = "columns";
  static constexpr std::size_t kMaxPieces = 3;  // Q, K and V

  std::vector<Piece> pieces;  // in order of place
  Value output;

  static void fields(auto& op, auto&& field) {
    field("pieces", op.pieces);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& /*plan*/) const {
    require(!pieces.empty() && pieces.size() <= kMaxPieces, "it takes 1 to ", kMaxPieces,
            " pieces");
    std::int32_t end = 0;
    for (const auto& [input, first, width, place] : pieces) {
      require(input.rows == output.rows && width > 0 && first <= input.width - width &&
                  place >= end && place <= output.width - width,
              "a piece lies outside its input or the output, or overlaps another");
      end = place + width;
    }
  }
};

}  // namespace trtstack
