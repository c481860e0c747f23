#include "huffman.h"

#include <algorithm>

#include "simd.h"

namespace shardloader {
namespace {

constexpr int kLongestDc = 11, kLongestAc = 10;  // values, in bits, with samples of 8
constexpr size_t kMostMcuBytes = 6 * kBlockSize * 4;
constexpr uint32_t kLast = kBlockSize - 1;

class BitReader {
 public:
  BitReader(const uint8_t* data, size_t bit) : data_(data), next_(data + bit / 8) {
    refill();
    take(bit % 8);
  }

  size_t position() const { return 8 * static_cast<size_t>(next_ - data_) - (count_ & 63); }
  uint64_t bits() const { return bits_; }

  // To at least 56 bits.
  void refill() {
    bits_ |= __builtin_bswap64(load<uint64_t>(next_)) >> (count_ & 63);
    next_ += ~count_ >> 3 & 7;
    count_ |= 56;
  }

  // A symbol's value. The entry needs no masking, since shifts and the count ignore its higher bits.
  int16_t take(uint32_t entry) {
    const auto value = static_cast<int16_t>((bits_ >> (-entry & 63)) + (entry >> 16));
    bits_ <<= entry & 63;
    count_ -= entry;
    return value;
  }

 private:
  const uint8_t *data_, *next_;
  uint64_t bits_ = 0;
  uint32_t count_ = 0;
};

uint32_t advance_of(uint32_t entry) { return entry >> 8 & 0xFF; }

// The loop has one branch for each symbol, which is mispredicted once for each block.
template <bool Keeps>
bool read_block(BitReader& reader, const HuffmanTable& dc_table, const HuffmanTable& table, int16_t& dc,
                int16_t* block) {
  const auto next = [&] { return table[reader.bits() >> (64 - HuffmanTable::kAcBits)]; };
  reader.refill();
  uint32_t entry = dc_table[reader.bits() >> (64 - HuffmanTable::kDcBits)], place = 0;
  if (__builtin_expect(entry == HuffmanTable::kLongCode, 0) && !(entry = dc_table.long_entry(reader.bits())))
    return false;
  dc = static_cast<int16_t>(dc + reader.take(entry));
  if (Keeps) block[0] = dc;

  const auto step = [&] {
    if ((place += advance_of(entry)) >= kLast) return false;
    const int16_t value = reader.take(entry);
    if (Keeps) block[kZigzag[place]] = value;
    entry = next();
    return true;
  };
  for (entry = next();;) {
    do reader.refill();
    while (step() && step());
    if (__builtin_expect(entry != HuffmanTable::kLongCode, 1)) break;
    reader.refill();
    place -= advance_of(entry);
    if (!(entry = table.long_entry(reader.bits()))) return false;
    if (!step()) break;
  }
  // The end of a block has the value 0. A run that goes too far ends here too, as it does in libjpeg.
  const int16_t value = reader.take(entry);
  if (Keeps) block[kLast] = value;
  return true;
}

}  // namespace

uint32_t HuffmanTable::entry(uint32_t code, int length, uint8_t symbol, bool is_positive) const {
  const int size = is_dc_ ? symbol : symbol & 15, run = symbol >> 4;
  if (size > (is_dc_ ? kLongestDc : kLongestAc)) return 0;
  const int advance = size || run == 15 ? run + 1 : kBlockSize;
  const uint32_t addend = -(code << size) - (is_positive ? 0 : (1u << size) - 1);
  return addend << 16 | static_cast<uint32_t>(advance << 8 | (length + size));
}

bool HuffmanTable::build(const HuffmanCodes& codes, bool is_dc) {
  if (is_built_ && !std::memcmp(&codes, &codes_, sizeof codes)) return true;
  codes_ = codes, is_dc_ = is_dc, is_built_ = false;
  const int bits = is_dc ? kDcBits : kAcBits;
  std::fill_n(entries_, 1 << bits, kLongCode);
  uint32_t code = 0;
  for (int length = 1, number = 0; length <= 16; ++length, code <<= 1) {
    firsts_[length] = number - static_cast<int>(code);
    ends_[length] = code + codes.counts[length];
    if (ends_[length] >= 1u << length || number + codes.counts[length] > 256) return false;
    for (; code < ends_[length]; ++code) {
      const uint8_t symbol = codes.symbols[number++];
      if (is_dc && symbol > 15) return false;
      // The index must reach the value's first bit, which is its sign.
      for (uint32_t sign = 0; sign < 2 && length < bits; ++sign) {
        const uint32_t found = entry(code, length, symbol, sign), spare = static_cast<uint32_t>(bits - length - 1);
        std::fill_n(entries_ + ((2 * code + sign) << spare), 1 << spare, found ? found : kLongCode);
      }
    }
  }
  return is_built_ = true;
}

uint32_t HuffmanTable::long_entry(uint64_t bits) const {
  for (int length = 1; length <= 16; ++length) {
    const auto code = static_cast<uint32_t>(bits >> (64 - length));
    if (code >= ends_[length]) continue;
    return entry(code, length, codes_.symbols[static_cast<int>(code) + firsts_[length]], bits >> (63 - length) & 1);
  }
  return 0;
}

bool Scan::open(const JpegFrame& frame, bool simd) {
  frame_ = &frame, simd_ = simd;
  for (int part = 0; part < std::min(frame.components, 2); ++part) {
    const JpegComponent& own = frame.parts[part];
    if (!tables_[2 * part].build(own.dc, true) || !tables_[2 * part + 1].build(own.ac, false)) return false;
  }
  const int mcus = frame.mcu_rows() * frame.mcu_columns();
  // A block takes two bits at least, so no memory goes on a size that the file can't fill.
  if (frame.scan.size < at(mcus) * at(frame.mcu_blocks()) / 4) return false;
  return unstuff(frame.scan) &&
         restarts_.size() == at(frame.restart_interval ? (mcus - 1) / frame.restart_interval : 0);
}

// Drops the restart markers, and the zero after each 0xFF. The scan must be the last thing in the file.
bool Scan::unstuff(Bytes coded) {
  constexpr uint8_t kFirstRestart = 0xD0, kEnd = 0xD9;
  uint8_t* const out = room_for(data_, coded.size + kMostMcuBytes);
  restarts_.clear();
  size_ = 0;
  for (const uint8_t* next = coded.data; coded.end() - next >= 2;) {
    const auto* found =
        static_cast<const uint8_t*>(std::memchr(next, 0xFF, static_cast<size_t>(coded.end() - next) - 1));
    if (!found) break;
    const auto count = static_cast<size_t>(found - next);
    std::memcpy(out + size_, next, count + 1);
    size_ += count + (found[1] == 0);
    next = found + 2;
    if (found[1] == 0) continue;
    if (found[1] != kFirstRestart + restarts_.size() % 8) return found[1] == kEnd;
    restarts_.push_back(size_);
  }
  return false;
}

template <bool Keeps>
bool Scan::read_run(ScanCursor& cursor, int mcus, int16_t* blocks) const {
  const int luma = frame_->luma_blocks(), count = frame_->mcu_blocks();
  const size_t end = 8 * size_;
  if (cursor.bit > end) return false;
  BitReader reader(data_.data(), cursor.bit);
  for (int mcu = 0; mcu < mcus; ++mcu) {
    for (int block = 0; block < count; ++block) {
      const HuffmanTable* tables = tables_ + 2 * (block >= luma);
      if (!read_block<Keeps>(reader, tables[0], tables[1], cursor.dc[std::max(block - luma + 1, 0)], blocks))
        return false;
      if (Keeps) blocks += kBlockSize;
    }
    if (reader.position() > end) return false;
  }
  cursor.bit = reader.position();
  cursor.mcu += mcus;
  return true;
}

bool Scan::read(ScanCursor& cursor, int mcus, int16_t* blocks) const {
  const int interval = frame_->restart_interval;
  while (mcus) {
    const int count = interval ? std::min(mcus, interval - cursor.mcu % interval) : mcus;
    const bool is_read = blocks ? run_with(simd_, [&] { return read_run<true>(cursor, count, blocks); })
                                : run_with(simd_, [&] { return read_run<false>(cursor, count, nullptr); });
    if (!is_read) return false;
    mcus -= count;
    if (blocks) blocks += count * frame_->mcu_blocks() * kBlockSize;
    if (!interval || cursor.mcu % interval || at(cursor.mcu / interval) > restarts_.size()) continue;
    const size_t restart = restarts_[at(cursor.mcu / interval - 1)];
    if ((cursor.bit + 7) / 8 != restart) return false;
    cursor = {8 * restart, cursor.mcu};
  }
  return true;
}

}  // namespace shardloader
