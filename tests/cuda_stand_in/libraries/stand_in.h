// What the stand-in libraries share: the settings, the log of calls, and the streams' work.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#pragma GCC visibility push(default)
namespace stand_in {

// stand_in.py has the same fields, and describes them.
struct Settings {
  int64_t devices, memory, compute, reverse, capture_ms, error;
};

extern "C" Settings settings;

void note(const char* kind, const std::string& name, uint64_t amount = 0, const void* stream = nullptr);

// Does the work now or, if the stream is being captured, whenever its graph is launched.
void submit(void* stream, std::function<void()> work);

}  // namespace stand_in
#pragma GCC visibility pop
