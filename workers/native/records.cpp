#include "records.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <stdexcept>

namespace shardloader {

bool FileOnDisk::read(uint8_t* out, size_t start, size_t count) const {
  const int descriptor = open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (descriptor < 0) return false;
  while (count) {
    const ssize_t got = pread(descriptor, out, count, static_cast<off_t>(start));
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) break;
    out += got, start += static_cast<size_t>(got), count -= static_cast<size_t>(got);
  }
  struct stat status;
  const bool is_read = !count && fstat(descriptor, &status) == 0;
  close(descriptor);
#ifdef __APPLE__
  const timespec& time = status.st_mtimespec;
#else
  const timespec& time = status.st_mtim;
#endif
  return is_read && status.st_size == size && time.tv_sec * 1'000'000'000LL + time.tv_nsec == modified_ns;
}

std::pair<size_t, size_t> IndexedFile::frame(int64_t record) const {
  if (record < 0 || static_cast<size_t>(record) + 1 >= index_size) throw std::out_of_range("no such record");
  const auto start = static_cast<uint64_t>(index[record]), stop = static_cast<uint64_t>(index[record + 1]);
  if (start >= stop || stop > bytes.size) throw Fault(Fault::kIndexMismatch);
  return {start, stop - start};
}

Record IndexedFile::spans(int64_t record) const {
  if (static_cast<uint64_t>(record) >= index_size / 4) throw std::out_of_range("no such record");
  const auto span = [&](const int64_t* at) -> Bytes {
    const auto start = static_cast<uint64_t>(at[0]), size = static_cast<uint64_t>(at[1]);
    if (start > bytes.size || size > bytes.size - start) throw Fault(Fault::kIndexMismatch);
    return {bytes.data + start, size};
  };
  return {span(index + 4 * record), span(index + 4 * record + 2)};
}

void gather_ranges(const std::vector<IndexedFile>& files, const int64_t* file_numbers, const int64_t* starts,
                   const int64_t* sizes, size_t count, uint8_t* out, size_t room) {
  size_t row = 0;
  try {
    for (; row < count; ++row) {
      const IndexedFile& file = files.at(static_cast<size_t>(file_numbers[row]));
      const auto start = static_cast<size_t>(starts[row]), size = static_cast<size_t>(sizes[row]);
      if (size > room) throw std::out_of_range("the ranges don't fit");
      if (start > file.bytes.size || size > file.bytes.size - start) throw Fault(Fault::kIndexMismatch);
      if (!file.on_disk) {
        std::copy_n(file.bytes.data + start, size, out);
      } else if (!file.on_disk->read(out, start, size)) {
        throw Fault(Fault::kUnreadable);
      }
      out += size, room -= size;
    }
  } catch (Fault& fault) {
    fault.row = row;
    throw;
  }
}

Records::Records(Framing framing, const std::vector<IndexedFile>& files, const int64_t* file_numbers,
                 const int64_t* record_numbers, size_t count)
    : framing_(framing), frames_(count) {
  size_t row = 0, copied_bytes = 0;
  try {
    for (; row < count; ++row) {
      if (const size_t ahead = row + kIndexLookAhead; ahead < count) {
        files.at(static_cast<size_t>(file_numbers[ahead])).prefetch_entry(record_numbers[ahead]);
      }
      const IndexedFile& file = files.at(static_cast<size_t>(file_numbers[row]));
      if (framing == Framing::kSpans) {
        const Record record = file.spans(record_numbers[row]);
        keys_.push_back(record.key);
        frames_[row] = record.payload;
      } else {
        const auto [start, size] = file.frame(record_numbers[row]);
        if (file.on_disk) {
          copied_bytes += size;
        } else {
          frames_[row] = {file.bytes.data + start, size};
        }
      }
    }
    if (!copied_bytes) return;
    copies_.reset(new uint8_t[copied_bytes]);
    uint8_t* out = copies_.get();
    for (row = 0; row < count; ++row) {
      const IndexedFile& file = files[static_cast<size_t>(file_numbers[row])];
      if (!file.on_disk) continue;
      const auto [start, size] = file.frame(record_numbers[row]);
      if (!file.on_disk->read(out, start, size)) throw Fault(Fault::kUnreadable);
      frames_[row] = {out, size};
      out += size;
    }
  } catch (Fault& fault) {
    fault.row = row;
    throw;
  }
}

void Records::request_pages() const {
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  for (size_t row = 0; row < size();) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(frames_[row].data) & ~(page - 1);
    uintptr_t stop = reinterpret_cast<uintptr_t>(frames_[row].end());
    // The kernel cuts each request to its read-ahead size, so neighbours merge only up to a point.
    constexpr uintptr_t kLongestRequest = 128 << 10;
    for (++row; row < size() && frames_[row].data == frames_[row - 1].end(); ++row) {
      if (reinterpret_cast<uintptr_t>(frames_[row].end()) - start > kLongestRequest) break;
      stop = reinterpret_cast<uintptr_t>(frames_[row].end());
    }
    madvise(reinterpret_cast<void*>(start), stop - start, MADV_WILLNEED);  // a hint: failure is harmless
  }
}

}  // namespace shardloader
