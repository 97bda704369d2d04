// Runs every kernel on fixed inputs without Python, so that an emulator can. Prints each result as
// a line of a name and numbers, and fails if a result depends on the batch or the threads.
#include <cstdio>
#include <numeric>
#include <string>

#include "base/subnormals.h"
#include "matmul/linear.h"
#include "ops/adapters.h"
#include "ops/attention.h"
#include "ops/norms.h"
#include "ops/recurrent.h"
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

// A leaf's sum is that of the plain matrix, over inputs that are zero outside the leaf.
void exercise_leaves(Unpacked source, const Numbers& x, Machine& machine) {
  constexpr int kLeaves[] = {64, 32, 160, 64};
  source.activation = Activation::none, source.gated = false;
  Matrix plain(machine, source);
  source.leaves = kLeaves;
  Matrix cut(machine, source);
  for (int rows : {1, 18}) {
    auto product = [&](const Matrix& matrix, int first, int end) {
      Numbers own = x, out(rows * matrix.width);
      for (int i = 0; i < int(x.size()); ++i) {
        if (i % matrix.columns < first || i % matrix.columns >= end) own[i] = 0;
      }
      linear(machine, matrix, In{own.data(), matrix.columns}, rows, Out{out.data(), matrix.width});
      return out;
    };
    Numbers a = product(plain, 0, 64), b = product(plain, 64, 96);
    Numbers c = product(plain, 96, 256), d = product(plain, 256, 320);
    for (size_t i = 0; i < a.size(); ++i) a[i] = (a[i] + b[i]) + (c[i] + d[i]);
    require(product(cut, 0, 320) == a, "a matmul does not add its leaves in pairs");
  }
}

void exercise_linear(Format format, bool leaves, Machine& one, Machine& many) {
  constexpr int kRows = 35, kOutputs = 70;
  const int inputs = leaves || is_two_level(format) ? 320 : 300, groups = ceil_div(inputs, kBlock);
  Numbers weights = random_numbers(kOutputs * inputs, 0.1f), x = random_numbers(kRows * inputs);
  std::vector<uint16_t> halves, scales(kOutputs * groups);
  for (float w : weights) halves.push_back(format == Format::f16 ? to_f16(w) : to_bf16(w));
  std::vector<uint8_t> bytes(weights.size()), zeros(scales.size());
  Unpacked source{format, kOutputs, inputs, halves.data(), nullptr, Activation::silu, true};
  if (format == Format::f32) source.values = weights.data();
  if (is_scaled(format)) {
    quantize(many, In{weights.data(), inputs}, kOutputs, bits_of(format), bytes.data(),
             scales.data());
    if (format == Format::fp8) std::ranges::for_each(bytes, [](uint8_t& byte) { byte &= 0xef; });
    for (uint8_t& zero : zeros) zero = (1 << bits_of(format)) / 2 - random_bits() % 3;
    source.values = bytes.data(), source.scales = scales.data(), source.scale_format = Format::f16;
    source.groups = groups, source.group_size = kBlock;
    source.zeros = is_integer(format) ? zeros.data() : nullptr;
  }
  std::vector<uint8_t> byte_scales(2 * scales.size());
  if (is_fp4(format)) {
    for (uint8_t& scale : byte_scales)
      scale = (format == Format::mxfp4 ? 118 : 4) + random_bits() % 4;
    source.scales = byte_scales.data(), source.scale_format = Format::fp8, source.zeros = nullptr;
    source.group_size = kBlock / parts_of(format);
    source.groups = ceil_div(inputs, source.group_size);
  }
  if (is_two_level(format)) {  // The scales so far become those of the super-groups.
    for (uint8_t& scale : byte_scales) scale = random_bits();
    for (uint16_t& scale : scales) scale = to_f16(from_f16(scale) / 512);
    source.scales = byte_scales.data(), source.scale_format = Format::int8;
    source.group_size = kBlock / parts_of(format), source.groups = groups * parts_of(format);
    source.super_size = 128, source.super_scales = scales.data();
    source.zeros = has_mins(format) ? byte_scales.data() + scales.size() : nullptr;
    source.super_mins = has_mins(format) ? scales.data() + kOutputs : nullptr;
  }
  if (leaves) return exercise_leaves(source, x, many);
  Matrix matrix(many, source);
  Numbers whole(kRows * matrix.width), parts = whole;
  In in{x.data(), inputs};
  linear(many, matrix, in, kRows, Out{whole.data(), matrix.width});
  for (int row = 0, rows = 1; row < kRows; row += rows++) {
    linear(one, matrix, in.from(row), std::min(rows, kRows - row),
           Out{parts.data(), matrix.width}.from(row));
  }
  require(whole == parts, "a matmul depends on its batch");
  print("linear" + std::to_string(int(format)), whole);
}

void exercise_adapter(Format format, Machine& one, Machine& many) {
  constexpr int kRows = 23, kOutputs = 70, kInputs = 75, kRank = 19;
  Numbers weights = random_numbers(kOutputs * kInputs, 0.1f), x = random_numbers(kRows * kInputs);
  std::vector<uint16_t> halves;
  for (float w : weights) halves.push_back(format == Format::f16 ? to_f16(w) : to_bf16(w));
  const void* factor = format == Format::f32 ? (void*)weights.data() : halves.data();
  Unpacked source{Format::f32, kOutputs, kInputs, weights.data()};
  auto matrix = std::make_shared<Matrix>(many, source);
  auto adapter = std::make_shared<Adapter>();
  adapter->add(matrix, format, kInputs, kRank, factor, factor);
  AdapterRows adapters;
  adapters.rows.assign(kRows, adapter);
  auto multiply = [&](Machine& machine, int row, int rows, Numbers& out) {
    Product product{*matrix, {&x[row * kInputs], kInputs}, rows, {&out[row * kOutputs], kOutputs}};
    adapters.apply(machine, {&product, 1});
    linear(machine, {&product, 1});
  };
  Numbers whole(kRows * kOutputs), parts = whole;
  multiply(many, 0, kRows, whole);
  for (int row = 0; row < kRows; ++row) multiply(one, row, 1, parts);
  require(whole == parts, "an adapter's term depends on its batch");
  print("adapter" + std::to_string(int(format)), whole);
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
    KVCache cache(format, 5, 2, kSize, kSize);
    Out out{(drafts ? tree : chain).data(), kHeads * kSize};
    attend(drafts ? one : many, layer, rows, cache, In{qkv.data(), kWidth}, out);
  }
  require(chain == tree, "attention depends on its batch");
  print("attention" + std::to_string(int(format)), chain);
}

// A prompt, against the same rows as a chain, a path of drafts, its replay and a last chain.
template <class Run>
void exercise_recurrent(const char* name, Recurrent& cache, int width, Machine& one, Machine& many,
                        const Run& run) {
  constexpr int kRows = 30, kChain = 11, kDrafts = 9;
  Numbers prompt(kRows * width), parts = prompt;
  std::vector<int> tokens(kRows), pages{0}, path;
  Rows whole, first, last;
  whole.add_span(pages, 0, tokens);
  run(many, whole, 0, Out{prompt.data(), width});

  first.add_span(pages, 0, std::span(tokens).first(kChain));
  first.set_state(kZeroState, std::vector<Save>{{kChain, 0}});
  for (int i = 0; i < kDrafts; ++i) path.push_back(i), first.add_branch(0, path);
  run(one, first, 0, Out{parts.data(), width});
  cache.replay(many, std::vector<Replay>{{0, path}});
  last.add_span(pages, kChain + kDrafts, std::span(tokens).subspan(kChain + kDrafts));
  last.set_state(0, {});
  run(one, last, kChain + kDrafts, Out{parts.data(), width}.from(kChain + kDrafts));
  require(prompt == parts, "a recurrent op depends on its batch");
  print(name, prompt);
}

void exercise_recurrent(Machine& one, Machine& many) {
  constexpr int kHeads = 4, kKeyDim = 10, kValueDim = 22, kValues = kHeads * kValueDim;
  constexpr int kWidth = 4 * kKeyDim + kValues, kScratch = 9;
  Numbers x = random_numbers(30 * kWidth), gates = random_numbers(30 * 2 * kHeads);
  Numbers weight = random_numbers(4 * kWidth);
  In in{x.data(), kWidth};
  Convolution convolution(In{weight.data(), kWidth}, 4, random_numbers(kWidth), Activation::silu, 1,
                          kScratch);
  exercise_recurrent("convolution", convolution, kWidth, one, many,
                     [&](Machine& machine, const Rows& rows, int first, Out out) {
                       convolution.run(machine, rows, in.from(first), out);
                     });
  for (Numbers d : {Numbers{}, random_numbers(kHeads)}) {
    Numbers a(kHeads, -0.02f), dt_bias = random_numbers(kHeads);
    LinearAttention attention({kHeads, 2, kKeyDim, kValueDim, a, dt_bias, d}, 1, kScratch);
    exercise_recurrent(d.empty() ? "delta" : "mamba2", attention, kValues, one, many,
                       [&](Machine& machine, const Rows& rows, int first, Out out) {
                         In all_gates{gates.data(), attention.layer.gates()};
                         attention.run(machine, rows, in.from(first), all_gates.from(first), out);
                       });
  }
}

void exercise_subnormals() {
  volatile float tiny = 1e-40f, doubled;
  {
    FlushSubnormals flush;
    doubled = tiny * 2;
  }
  require(doubled == 0 && tiny * 2 > 0, "subnormals are not flushed, or stay so");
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
  for (int i = 0; i <= int(Format::q6_k); ++i) {
    for (bool leaves : {false, true}) exercise_linear(Format(i), leaves, one, many);
    if (!has_nibbles(Format(i))) exercise_attention(Format(i), one, many);
  }
  for (Format each : {Format::f32, Format::f16, Format::bf16}) exercise_adapter(each, one, many);
  exercise_recurrent(one, many);
  exercise_subnormals();
  exercise_sampler();
}
