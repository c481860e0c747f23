#include "records.h"

#include <sys/mman.h>
#include <unistd.h>

#include <stdexcept>

namespace shardloader {

Bytes IndexedFile::frame(int64_t record) const {
  if (static_cast<uint64_t>(record) >= count) throw std::out_of_range("no such record in the file");
  const auto start = static_cast<uint64_t>(offsets[record]), stop = static_cast<uint64_t>(offsets[record + 1]);
  if (start >= stop || stop > bytes.size) throw Fault(Fault::kIndexMismatch);
  return {bytes.data + start, stop - start};
}

Records::Records(Framing framing, const std::vector<IndexedFile>& files, const int64_t* file_numbers,
                 const int64_t* record_numbers, size_t count)
    : framing_(framing), frames_(count) {
  size_t row = 0;
  try {
    for (; row < count; ++row) {
      frames_[row] = files.at(static_cast<size_t>(file_numbers[row])).frame(record_numbers[row]);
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
