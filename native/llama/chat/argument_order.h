// Where a format gives each argument of a call its own tags, llama.cpp's parser wants the required ones
// first, or all in the alphabet's order. Its grammar then has no place for one that the model thinks of
// later.
#pragma once

#include <peg-parser.h>

namespace pydflash {

// The same parser, with the same ids for its nodes, but with each call's arguments in any order.
common_peg_arena with_arguments_in_any_order(common_peg_arena parser);

}  // namespace pydflash
