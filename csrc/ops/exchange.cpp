#include "ops/exchange.h"

#include <fcntl.h>

#include <bit>
#include <climits>
#include <numeric>
#include <system_error>

#include "base/spin.h"

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

namespace surefoot {
namespace {

constexpr size_t kSlotFloats = 1 << 18, kTaskFloats = 1 << 14, kTreeFloats = 1 << 10;

using Counter = std::atomic<uint32_t>;

void check(bool succeeded, const char* what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

#ifdef __linux__
// These locks belong to an open file, not to a process, so ranks may also be threads.
constexpr int kSetLock = F_OFD_SETLK, kGetLock = F_OFD_GETLK;

void sleep_while(Counter& counter, uint32_t value) {
  timespec limit{0, 50'000'000};  // A rank that dies wakes nobody.
  syscall(SYS_futex, &counter, FUTEX_WAIT, value, &limit);
}

void wake_all(Counter& counter) { syscall(SYS_futex, &counter, FUTEX_WAKE, INT_MAX); }
#else
constexpr int kSetLock = F_SETLK, kGetLock = F_GETLK;

void sleep_while(Counter&, uint32_t) { std::this_thread::sleep_for(kSpinTime); }
void wake_all(Counter&) {}
#endif

struct flock byte_lock(short type, int rank) {
  struct flock lock{};
  lock.l_type = type, lock.l_whence = SEEK_SET, lock.l_start = rank, lock.l_len = 1;
  return lock;
}

// Calls visit(begin, end) for the pieces of `count` floats, on the pool's threads.
template <class Visit>
void for_each_piece(Pool& pool, size_t count, const Visit& visit) {
  pool.for_each(ceil_div(int(count), kTaskFloats), [&](int task) {
    visit(task * kTaskFloats, std::min(count, (task + 1) * kTaskFloats));
  });
}

}  // namespace

struct Exchange::Header {
  alignas(128) Counter arrivals;  // Of all ranks, at all rounds so far. It wraps around.
  alignas(128) Counter sleepers;
};

struct Exchange::Slot {
  alignas(128) size_t count;  // Of the whole collective, to notice ranks that are out of step.
  alignas(128) float data[kSlotFloats];
};

Exchange::Exchange(const char* path, int rank, int size) : rank(rank), size(size) {
  require(rank >= 0 && rank < size, "the rank lies outside the group");
  size_t bytes = sizeof(Header) + 2 * size * sizeof(Slot);
  file_ = open(path, O_RDWR | O_CLOEXEC);
  check(file_ >= 0, "cannot open the shared memory");
  try {
    struct flock lock = byte_lock(F_WRLCK, rank);
    check(fcntl(file_, kSetLock, &lock) == 0, "cannot lock the shared memory");
    check(ftruncate(file_, bytes) == 0, "cannot size the shared memory");
    void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
    check(base != MAP_FAILED, "cannot map the shared memory");
    memory_ = Memory(static_cast<std::byte*>(base), [=](std::byte*) { munmap(base, bytes); });
    header_ = static_cast<Header*>(base);
  } catch (...) {
    close(file_);
    throw;
  }
}

Exchange::~Exchange() { close(file_); }

void Exchange::sum(Pool& pool, const float* part, size_t count, float* out) {
  for (size_t done = 0; done < count; done += kSlotFloats, ++round_) {
    size_t length = std::min(kSlotFloats, count - done);
    for_each_piece(pool, length, [&](size_t begin, size_t end) {
      std::copy(part + done + begin, part + done + end, slot(rank).data + begin);
    });
    meet(count);
    for_each_piece(pool, length, [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; i += kTreeFloats) {
        add_slots(0, size, i, std::min(kTreeFloats, end - i), out + done + i);
      }
    });
  }
}

// The left subtree has the largest power of two of the owners that leaves some for the right.
void Exchange::add_slots(int first, int owners, size_t begin, size_t count, float* to) const {
  const float* left = slot(first).data + begin;
  if (owners == 1) return void(std::copy_n(left, count, to));
  int half = std::bit_floor(unsigned(owners - 1));
  float subtree[kTreeFloats];
  const float* right = slot(first + half).data + begin;
  if (half > 1) add_slots(first, half, begin, count, to), left = to;
  if (owners - half > 1) {
    add_slots(first + half, owners - half, begin, count, subtree), right = subtree;
  }
  for (size_t i = 0; i < count; ++i) to[i] = left[i] + right[i];
}

void Exchange::gather(Pool& pool, const float* part, size_t rows, std::span<const int> widths,
                      Out out, bool to_all) {
  size_t longest = rows * *std::ranges::max_element(widths);
  for (size_t done = 0; done < longest; done += kSlotFloats, ++round_) {
    auto length_of = [&](int owner) {
      return std::clamp(rows * widths[owner], done, done + kSlotFloats) - done;
    };
    auto place = [&](int owner, const float* from) {
      int first = std::reduce(widths.begin(), widths.begin() + owner);
      for_each_piece(pool, length_of(owner), [&](size_t begin, size_t end) {
        for (size_t i = done + begin, width = widths[owner], run; i < done + end; i += run) {
          run = std::min(width - i % width, done + end - i);
          std::copy_n(from + (i - done), run, out[int(i / width)] + first + i % width);
        }
      });
    };
    if (to_all || rank > 0) {
      for_each_piece(pool, length_of(rank), [&](size_t begin, size_t end) {
        std::copy(part + done + begin, part + done + end, slot(rank).data + begin);
      });
    }
    if (out) place(rank, part + done);  // While the others still fill their slots.
    meet(longest);
    for (int owner = 0; out && owner < size; ++owner) {
      if (owner != rank) place(owner, slot(owner).data);
    }
  }
}

void Exchange::leave() {
  left_ = true;
  struct flock lock = byte_lock(F_UNLCK, rank);
  fcntl(file_, kSetLock, &lock);
  wake_all(header_->arrivals);
}

Exchange::Slot& Exchange::slot(int owner) const {
  return reinterpret_cast<Slot*>(header_ + 1)[2 * owner + round_ % 2];
}

void Exchange::meet(size_t count) {
  if (left_) fail("This rank has left its group.");
  slot(rank).count = count;
  Counter& arrivals = header_->arrivals;
  uint32_t goal = (round_ + 1) * uint32_t(size);
  auto complete = [&](uint32_t arrived) { return int32_t(arrived - goal) >= 0; };
  if (++arrivals == goal && header_->sleepers) wake_all(arrivals);

  if (!spin_until([&] { return complete(arrivals); })) {
    ++header_->sleepers;
    for (uint32_t seen; !complete(seen = arrivals); sleep_while(arrivals, seen)) {
      // Counted again, since a rank may have done its part just before it went.
      if (int gone = first_absent(); gone < size && !complete(arrivals)) {
        fail("Rank " + std::to_string(gone) + " has left its group.");
      }
    }
    --header_->sleepers;
  }
  for (int owner = 0; owner < size; ++owner) {
    if (slot(owner).count != count) fail("The ranks are out of step.");
  }
}

int Exchange::first_absent() const {
  for (int owner = 0; owner < size; ++owner) {
    struct flock lock = byte_lock(F_WRLCK, owner);
    check(fcntl(file_, kGetLock, &lock) == 0, "cannot ask for the other ranks");
    if (owner == rank ? left_.load() : lock.l_type == F_UNLCK) return owner;
  }
  return size;
}

// The lock is kept, so that the others name the rank that went first.
void Exchange::fail(const std::string& reason) {
  left_ = true;
  throw std::runtime_error(reason);
}

}  // namespace surefoot
