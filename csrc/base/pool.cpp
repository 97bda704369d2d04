#include "base/pool.h"

#include <sched.h>

#include <algorithm>
#include <utility>

#include "base/spin.h"

namespace surefoot {
namespace {

thread_local int upcoming_task = -1;

// A refusal only costs speed.
void confine_this_thread([[maybe_unused]] const std::vector<int>& cpus) {
#ifdef __linux__
  cpu_set_t set{};
  for (int cpu : cpus) CPU_SET(cpu, &set);
  if (!cpus.empty()) sched_setaffinity(0, sizeof set, &set);
#endif
}

}  // namespace

Pool::Pool(int threads, const std::vector<std::vector<int>>& cpus) : shares_(threads) {
  auto node_of = [&](int thread) { return cpus.empty() ? std::vector<int>{} : cpus.at(thread); };
  // The caller looks at every run, so each task is sure to be done. If all threads did, a loop
  // would end in threads^2 reads of lines that others write. They look 1, 2, 4... ahead, on their
  // own node.
  for (int self = 0; self < threads; ++self) {
    for (int offset = 0; offset < threads; offset = self && offset ? 2 * offset : offset + 1) {
      int other = (self + offset) % threads;
      if (self == 0 || node_of(other) == node_of(self)) shares_[self].helps.push_back(other);
    }
  }
  try {
    for (int self = 1; self < threads; ++self) {
      crew_->workers.emplace_back([this, self, node = node_of(self)] {
        confine_this_thread(node);
        serve(self);
      });
    }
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
  for (const Share& share : shares_) tasks += share.tasks_run.load(std::memory_order_acquire);
  return tasks;
}

void Pool::count_task(int self) {
  auto& count = shares_[self].tasks_run;
  count.store(count.load(std::memory_order_relaxed) + 1, std::memory_order_release);
}

void Pool::stop() {
  {
    std::lock_guard lock(crew_->mutex);
    stopping_ = true;
  }
  crew_->wake.notify_all();
  for (auto& worker : crew_->workers) worker.join();
}

void Pool::run(int count, const void* task, Call call) {
  if (loop_sizes) loop_sizes->push_back(count);
  if (count <= 1 || threads() == 1) {
    for (int i = 0; i < count; ++i) {
      upcoming_task = i + 1 < count ? i + 1 : -1;
      call(task, i);
      count_task(0), ++tasks_given_;
    }
    return;
  }
  task_ = task, call_ = call;
  for (first_task_ = 0; first_task_ < count;) {
    int size = std::min<int64_t>(count - first_task_, int64_t{UINT16_MAX} * threads());
    run_round(size);
    first_task_ += size;
  }
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Pool::run_round(int count) {
  Loop loop{loop_.load().round + 1, count};
  loop_ = loop;
  tasks_given_ += count;
  if (sleepers_) {
    std::lock_guard lock(crew_->mutex);
    crew_->wake.notify_all();
  }
  work(0, loop);
  while (!spin_until([&] { return progress() == tasks_given_; })) {
    // The last task's thread may be waiting for a core: offer it this one.
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
}

void Pool::serve(int self) {
  Loop seen{};
  auto called = [&] { return loop_.load().round != seen.round || stopping_; };
  while (true) {
    if (!spin_until(called)) {
      std::unique_lock lock(crew_->mutex);
      ++sleepers_;
      crew_->wake.wait(lock, called);
      --sleepers_;
    }
    if (stopping_) return;
    work(self, seen = loop_);
  }
}

void Pool::work(int self, Loop loop) {
  auto edge = [&](int64_t share) { return int((loop.count * share + threads() - 1) / threads()); };
  for (int owner : shares_[self].helps) {
    int begin = edge(owner), end = edge(owner + 1);
    auto& shared = shares_[owner].taken;
    while (begin < end) {
      Taken before = shared, taken = before;
      if (taken.round != loop.round) {
        if (loop_.load().round != loop.round) return;  // This thread has slept through its loop.
        taken = {loop.round, 0, 0};
      }
      int left = end - begin - taken.front - taken.back;
      if (left == 0) break;
      int index = owner == self ? begin + taken.front++ : end - ++taken.back;
      if (!shared.compare_exchange_weak(before, taken)) continue;
      index += first_task_;
      upcoming_task = left == 1 ? -1 : owner == self ? index + 1 : index - 1;
      try {
        call_(task_, index);
      } catch (...) {
        std::lock_guard lock(crew_->mutex);
        failure_ = std::current_exception();
      }
      count_task(self);
    }
  }
}

}  // namespace surefoot
