// Takes the place of CUDA's header, so that g++ compiles service/kernels/cuda.cu and its kernels run on the
// CPU. Each thread of a block is a fibre, which runs until it has to wait for the others. A missing barrier
// shows only if one of the two fixed orders exposes it, so this is no race checker.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <typeinfo>

#include "stand_in.h"

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

inline struct {
  unsigned x;
} threadIdx, blockIdx;

namespace stand_in {

constexpr unsigned most_threads = 1024, lanes = 32;

struct Barrier {
  unsigned arrived, passed;
};

struct Fibre {
  jmp_buf place;  // switching with swapcontext would take a system call each time
  bool finished;
  char offered[8];  // to a shuffle
  char stack[32 << 10];
};

inline Fibre fibres[most_threads];
inline jmp_buf scheduler;
inline std::function<void()> kernel;
inline Barrier of_block, of_warp[most_threads / lanes];
inline unsigned block_size, progress;

__attribute__((noinline)) inline void switch_to(jmp_buf there, jmp_buf here) {
  if (!_setjmp(here)) _longjmp(there, 1);
}

inline void give_way() { switch_to(scheduler, fibres[threadIdx.x].place); }

inline void wait_at(Barrier& barrier, unsigned threads) {
  const unsigned passed = barrier.passed;
  ++progress;
  if (++barrier.arrived == threads) barrier = {0, passed + 1};
  do give_way();
  while (barrier.passed == passed);
}

inline void live() {
  for (;;) {
    give_way();
    kernel();
    fibres[threadIdx.x].finished = true;
    ++progress;
  }
}

inline void start_fibres() {
  static ucontext_t context;
  if (context.uc_stack.ss_sp) return;
  for (threadIdx.x = 0; threadIdx.x < most_threads; ++threadIdx.x) {
    getcontext(&context);
    context.uc_stack = {fibres[threadIdx.x].stack, 0, sizeof(Fibre::stack)};
    makecontext(&context, live, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

inline void run_block() {
  for (unsigned thread = 0; thread < block_size; ++thread) fibres[thread].finished = false;
  for (unsigned running = block_size; running > 0;) {
    const unsigned before = progress;
    for (unsigned turn = 0; turn < block_size; ++turn) {
      threadIdx.x = settings.reverse ? block_size - 1 - turn : turn;
      if (fibres[threadIdx.x].finished) continue;
      switch_to(fibres[threadIdx.x].place, scheduler);
      running -= fibres[threadIdx.x].finished;
    }
    if (progress == before) {
      fputs("Some threads wait at a barrier or a shuffle that the others never reach.\n", stderr);
      abort();
    }
  }
}

}  // namespace stand_in

inline void __syncthreads() { stand_in::wait_at(stand_in::of_block, stand_in::block_size); }

template <class Number>
Number __shfl_xor_sync(unsigned, Number x, int flipped_bits) {
  using namespace stand_in;
  const unsigned thread = threadIdx.x;
  memcpy(fibres[thread].offered, &x, sizeof x);
  wait_at(of_warp[thread / lanes], lanes);
  memcpy(&x, fibres[thread ^ flipped_bits].offered, sizeof x);
  wait_at(of_warp[thread / lanes], lanes);
  return x;
}

template <class Job>
cudaError_t cudaLaunchKernel(void (*function)(Job), unsigned blocks, unsigned threads, void** arguments,
                             size_t, cudaStream_t stream) {
  using namespace stand_in;
  static_assert(sizeof(Job) <= 4096, "a kernel's arguments are limited to 4 KB");
  if (blocks == 0 || threads == 0 || threads > most_threads) return cudaErrorInvalidConfiguration;
  note("launch", std::string("ap2:") + typeid(Job).name(), uint64_t(blocks) * threads, stream);
  submit(stream, [=, job = *static_cast<Job*>(arguments[0])] {
    if (!settings.compute) return;
    start_fibres();
    kernel = [&] { function(job); };
    block_size = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block();
  });
  return cudaSuccess;
}
