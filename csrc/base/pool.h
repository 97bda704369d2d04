// The thread pool. Which thread runs a task never changes the task's result.
#pragma once

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace surefoot {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls task(i) for each i below `count`, on this thread and the pool's. Each thread works
  // through its own run of tasks in order, and then takes from the ends of the others' runs. So a
  // thread that the system has set aside holds up one task at the most.
  template <class Task>
  void for_each(int count, const Task& task) {
    run(count, &task, [](const void* task, int i) { (*static_cast<const Task*>(task))(i); });
  }

  // Rises with every task, so it stands still only in a hang. Any thread may read it.
  uint64_t progress() const;

  // The task that the calling thread expects to run after its present one, or -1.
  static int upcoming();

 private:
  using Call = void (*)(const void*, int);
  struct Range {
    int32_t begin, end;
  };
  struct alignas(128) Share {
    std::atomic<Range> range{};
    std::atomic<uint64_t> tasks_run{0};  // Written by its own thread alone.
  };

  // What belongs to the process that started the threads. A forked child has none of them.
  struct Crew {
    pid_t process = getpid();
    std::vector<std::thread> workers;
    std::mutex mutex;
    std::condition_variable wake;
  };

  void run(int count, const void* task, Call call);
  void run_task(int self, const void* task, Call call, int index, int upcoming);
  void serve(int self);
  void work(int self);
  void stop();

  std::vector<Share> shares_;
  // Read only after claiming a task, and so never while they change.
  const void* task_ = nullptr;
  Call call_ = nullptr;
  std::exception_ptr failure_;
  alignas(128) std::atomic<uint32_t> round_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  std::unique_ptr<Crew> crew_ = std::make_unique<Crew>();
};

}  // namespace surefoot
