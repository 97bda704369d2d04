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
  // `cpus` holds, for each thread, the CPUs of its NUMA node, or is empty. A loop's tasks are
  // shared out alike every time, so a thread that stays on its node reads the weights that it wrote
  // there.
  explicit Pool(int threads, const std::vector<std::vector<int>>& cpus = {});
  ~Pool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls task(i) for each i below `count`, on this thread and the pool's. Each thread works
  // through its own run of tasks in order, and then takes from the ends of others' runs. So a
  // thread that the system has set aside holds up one task at the most.
  template <class Task>
  void for_each(int count, const Task& task) {
    run(count, &task, [](const void* task, int i) { (*static_cast<const Task*>(task))(i); });
  }

  // Rises with every task, so it stands still only in a hang. Any thread may read it.
  uint64_t progress() const;

  // The task that the calling thread expects to run after its present one, or -1.
  static int upcoming();

  // While this is set, each loop appends its number of tasks.
  std::vector<int>* loop_sizes = nullptr;

 private:
  using Call = void (*)(const void*, int);
  // Nothing else is handed out, so starting a loop costs the same for any number of threads.
  struct Loop {
    uint32_t round;
    int32_t count;
  };
  // How many tasks have gone from each end of a thread's run. In another round, it means none.
  struct Taken {
    uint32_t round;
    uint16_t front, back;
  };
  struct Share {
    alignas(128) std::atomic<Taken> taken{};
    alignas(128) std::atomic<uint64_t> tasks_run{0};  // Written by its own thread alone.
    std::vector<int> helps;  // The runs that its thread works on, in order.
  };

  // What belongs to the process that started the threads. A forked child has none of them.
  struct Crew {
    pid_t process = getpid();
    std::vector<std::thread> workers;
    std::mutex mutex;
    std::condition_variable wake;
  };

  void run(int count, const void* task, Call call);
  void run_round(int count);
  void count_task(int self);
  void serve(int self);
  void work(int self, Loop loop);
  void stop();

  std::vector<Share> shares_;
  std::unique_ptr<Crew> crew_ = std::make_unique<Crew>();
  alignas(128) std::atomic<Loop> loop_{};
  std::atomic<bool> stopping_{false};
  // Read only after claiming a task, and so never while they change.
  alignas(128) const void* task_ = nullptr;
  Call call_ = nullptr;
  int first_task_ = 0;
  alignas(128) std::atomic<int> sleepers_{0};
  uint64_t tasks_given_ = 0;
  std::exception_ptr failure_;
};

}  // namespace surefoot
