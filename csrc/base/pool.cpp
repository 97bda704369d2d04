#include "base/pool.h"

#include <utility>

#include "base/spin.h"

namespace surefoot {
namespace {

thread_local int upcoming_task = -1;

}  // namespace

Pool::Pool(int threads) : shares_(threads) {
  try {
    for (int self = 1; self < threads; ++self)
      crew_->workers.emplace_back([this, self] { serve(self); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() {
  if (getpid() == crew_->process) stop();
  else static_cast<void>(crew_.release());  // Destroying it would wait for the parent's threads.
}

int Pool::upcoming() { return upcoming_task; }

uint64_t Pool::progress() const {
  uint64_t tasks = 0;
  for (const Share& share : shares_) tasks += share.tasks_run.load(std::memory_order_relaxed);
  return tasks;
}

void Pool::run_task(int self, const void* task, Call call, int index, int upcoming) {
  upcoming_task = upcoming;
  call(task, index);
  auto& count = shares_[self].tasks_run;
  count.store(count.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

void Pool::stop() {
  {
    std::lock_guard lock(crew_->mutex);
    stopping_ = true;
    ++round_;
  }
  crew_->wake.notify_all();
  for (auto& worker : crew_->workers) worker.join();
}

void Pool::run(int count, const void* task, Call call) {
  if (count <= 1 || threads() == 1) {
    for (int i = 0; i < count; ++i) run_task(0, task, call, i, i + 1 < count ? i + 1 : -1);
    return;
  }
  task_ = task;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  auto edge = [&](int64_t share) { return int32_t((count * share + threads() - 1) / threads()); };
  for (int share = 0; share < threads(); ++share) {
    shares_[share].range.store({edge(share), edge(share + 1)}, std::memory_order_release);
  }
  ++round_;
  if (sleepers_) {
    std::lock_guard lock(crew_->mutex);
    crew_->wake.notify_all();
  }
  work(0);
  while (!spin_until([&] { return unfinished_ == 0; })) {
    // The last task's thread may be waiting for a core: offer it this one.
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Pool::serve(int self) {
  uint32_t seen = 0;
  auto called = [&] { return round_ != seen; };
  while (true) {
    if (!spin_until(called)) {
      std::unique_lock lock(crew_->mutex);
      ++sleepers_;
      crew_->wake.wait(lock, called);
      --sleepers_;
    }
    seen = round_;
    if (stopping_) return;
    work(self);
  }
}

void Pool::work(int self) {
  int finished = 0;
  for (int offset = 0; offset < threads(); ++offset) {
    bool own = offset == 0;
    auto& share = shares_[(self + offset) % threads()].range;
    for (Range range = share.load(); range.begin < range.end; range = share.load()) {
      Range rest = own ? Range{range.begin + 1, range.end} : Range{range.begin, range.end - 1};
      if (!share.compare_exchange_weak(range, rest)) continue;
      int upcoming = rest.begin == rest.end ? -1 : own ? rest.begin : rest.end - 1;
      try {
        run_task(self, task_, call_, own ? range.begin : rest.end, upcoming);
      } catch (...) {
        std::lock_guard lock(crew_->mutex);
        failure_ = std::current_exception();
      }
      ++finished;
    }
  }
  if (finished) unfinished_ -= finished;
}

}  // namespace surefoot
