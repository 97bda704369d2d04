// Runs every kernel on fixed inputs without Python, so that an emulator can. Prints each result as
// a line of a name and numbers, and fails if a result depends on the batch or the threads.
#include <cstdio>
#include <numeric>
#include <string>

#include "matmul/linear.h"
#include "ops/attention.h"
#include "ops/norms.h"
#include "sampler/sampler.h"

using namespace surefoot;
using Numbers = std::vector<float>;

uint32_t random_bits() {
  static uint64_t state = 1;
  return (state = state * 6364136223846793005 + 1442695040888963407) >> 32;
}

Numbers random_numbers(int count, float scale = 1) {
  Numbers numbers(count);
  for (float& number : numbers) number = int32_t(random_bits()) * 0x1p-31f * scale;
  return numbers;
}

void print(const std::string& name, const Numbers& numbers) {
  std::printf("%s", name.c_str());
  for (float number : numbers) std::printf(" %.9g", number);
  std::printf("\n");
}

void exercise_linear(Format format, Machine& one, Machine& many) {
  constexpr int kRows = 35, kOutputs = 70, kInputs = 300, kGroups = ceil_div(kInputs, kBlock);
  Numbers weights = random_numbers(kOutputs * kInputs, 0.1f), x = random_numbers(kRows * kInputs);
  std::vector<uint16_t> halves, scales(kOutputs * kGroups);
  for (float w : weights) halves.push_back(format == Format::f16 ? to_f16(w) : to_bf16(w));
  std::vector<uint8_t> bytes(weights.size()), zeros(scales.size());
  Unpacked source{format, kOutputs, kInputs, halves.data(), nullptr, Activation::silu, true};
  if (format == Format::f32) source.values = weights.data();
  if (is_scaled(format)) {
    quantize(many, In{weights.data(), kInputs}, kOutputs, bits_of(format), bytes.data(),
             scales.data());
    if (format == Format::fp8) std::ranges::for_each(bytes, [](uint8_t& byte) { byte &= 0xef; });
    for (uint8_t& zero : zeros) zero = (1 << bits_of(format)) / 2 - random_bits() % 3;
    source.values = bytes.data(), source.scales = scales.data(), source.scale_format = Format::f16;
    source.groups = kGroups, source.group_size = kBlock;
    source.zeros = is_integer(format) ? zeros.data() : nullptr;
  }
  Matrix matrix(many, source);
  Numbers whole(kRows * matrix.width), parts = whole;
  In in{x.data(), kInputs};
  linear(many, matrix, in, kRows, Out{whole.data(), matrix.width});
  for (int row = 0, rows = 1; row < kRows; row += rows++) {
    linear(one, matrix, in.from(row), std::min(rows, kRows - row),
           Out{parts.data(), matrix.width}.from(row));
  }
  require(whole == parts, "a matmul depends on its batch");
  print("linear" + std::to_string(int(format)), whole);
}

void exercise_attention(Format format, Machine& one, Machine& many) {
  constexpr int kRows = 70, kDrafts = 9, kHeads = 4, kSize = 40, kWidth = (kHeads + 4) * kSize;
  Numbers qkv = random_numbers(kRows * kWidth), rope = random_numbers(kRows * 20);
  Numbers norm = random_numbers(kSize), chain(kRows * kHeads * kSize), tree = chain;
  Attention layer{kHeads, 0.5f, 50, In{rope.data(), 20}, kRows, norm.data(), norm.data(), 1e-6f};
  std::vector<int> tokens(kRows), pages{2, 0, 1}, path;
  for (int drafts : {0, kDrafts}) {
    Rows rows;
    rows.add_span(pages, 0, std::span(tokens).first(kRows - drafts));
    for (int i = 0; i < drafts; ++i)
      path.push_back(3 * kPageSize + 5 * i), rows.add_branch(0, path);
    KVCache cache(format, 5, 2, kSize);
    Out out{(drafts ? tree : chain).data(), kHeads * kSize};
    attend(drafts ? one : many, layer, rows, cache, In{qkv.data(), kWidth}, out);
  }
  require(chain == tree, "attention depends on its batch");
  print("attention" + std::to_string(int(format)), chain);
}

void exercise_sampler() {
  Numbers results;
  for (int i = 0; i < 60; ++i) {
    Draw rules{.position = i, .vocab_size = 200, .history = {1, 2, 2}, .frequency_penalty = 1};
    rules.temperature = i % 3, rules.top_k = i % 4 * 20, rules.top_p = i % 5 ? 0.9f : 1;
    rules.report = Report{.top = 1};
    if (i % 2) rules.allowed = std::string(20, char(i));
    Score drawn = draw(random_numbers(203, 5), rules);
    results.insert(results.end(), {float(drawn.token), drawn.logprob, drawn.top[0].value});
  }
  print("sampler", results);
}

int main() {
  Machine one(1), many(3);
  for (int i = 0; i <= int(Format::int4); ++i) {
    exercise_linear(Format(i), one, many);
    if (!is_scaled(Format(i))) exercise_attention(Format(i), one, many);
  }
  exercise_sampler();
}
