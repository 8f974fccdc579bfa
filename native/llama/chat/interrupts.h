// A template is a program, and llama.cpp would run it to its end however long that takes. So each template
// that it parses gets an interrupt check in its loops, and a limit on range().
#pragma once

#include "pydflash/chat.h"

namespace pydflash {

// Runs `render`, during which this thread's templates call `check`. An exception from `check` passes through.
void run_interruptibly(const InterruptCheck& check, const std::function<void()>& render);

}  // namespace pydflash
