// Lets a thread get out of another's way. Outside Linux, both functions do nothing.
#pragma once

namespace taut::os {

// Returns the number of the core that runs the calling thread, or -1.
int current_core();

// If the calling thread runs on this core, moves it to another that it may use. It is not pinned there.
void leave_core(int core);

}  // namespace taut::os
