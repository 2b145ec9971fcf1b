// Prints the float32 GFLOP/s of independent multiply-adds on argv[1] threads at once.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));

constexpr int kChainCount = 12;  // more than latency times issue width, and few enough for 16 registers
constexpr long kStepCount = 10'000'000;
volatile float factor = 0.999f, addend = 0.001f;

void run_multiply_adds() {
  const Vector a = Vector{} + factor, b = Vector{} + addend;
  Vector chains[kChainCount];
  for (auto& chain : chains) chain = Vector{} + factor;
  for (long step = 0; step < kStepCount; ++step) {
#pragma GCC unroll 16
    for (auto& chain : chains) chain = chain * a + b;
  }
  for (const auto& chain : chains) {
    [[maybe_unused]] volatile Vector sink = chain;
  }
}

int main(int, char** argv) {
  const int thread_count = std::atoi(argv[1]);
  double max_flop_rate = 0;
  for (int attempt = 0; attempt < 20; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (int thread = 0; thread < thread_count; ++thread) threads.emplace_back(run_multiply_adds);
    for (auto& thread : threads) thread.join();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    max_flop_rate = std::max(
        max_flop_rate, 2.0 * thread_count * kStepCount * kChainCount * (VECTOR_BYTES / 4) / seconds.count());
  }
  std::printf("%f\n", max_flop_rate / 1e9);
}
