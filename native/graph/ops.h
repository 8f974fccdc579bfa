// Makes the steps that a graph's author writes. kernels/ops.h says what each does.
#pragma once

#include "kernels/ops.h"

namespace pydflash::ops {

// clang-format off
inline Step load() { return {Op::kLoad}; }
inline Step gather(int values) { return {.op = Op::kGather, .indexed = {values}}; }
inline Step sum_vectors(int count) { return {.op = Op::kSumVectors, .sum = {count}}; }
inline Step block_conv(params::BlockConv conv) { return {.op = Op::kBlockConv, .conv = conv}; }

inline Step add() { return {Op::kAdd}; }
inline Step multiply() { return {Op::kMultiply}; }
inline Step divide() { return {Op::kDivide}; }
inline Step add_expert_bias(int experts) { return {.op = Op::kAddExpertBias, .indexed = {experts}}; }
inline Step affine(float factor, float addend = 0) { return {.op = Op::kAffine, .affine = {factor, addend}}; }
inline Step clamp(float low, float high) { return {.op = Op::kClamp, .clamp = {low, high}}; }
inline Step activate(Function function) { return {.op = Op::kActivate, .function = function}; }
inline Step gate(params::Gate gate) { return {.op = Op::kGate, .gate = gate}; }

inline Step rms_norm(float epsilon) { return {.op = Op::kRmsNorm, .norm = {epsilon}}; }
inline Step layer_norm(float epsilon) { return {.op = Op::kLayerNorm, .norm = {epsilon}}; }
inline Step softmax() { return {Op::kSoftmax}; }
inline Step normalize(params::Normalize bounds) { return {.op = Op::kNormalize, .normalize = bounds}; }
inline Step argsort() { return {Op::kArgsort}; }
inline Step rope(params::Rope rope) { return {.op = Op::kRope, .rope = rope}; }
inline Step hadamard() { return {Op::kHadamard}; }
// clang-format on

}  // namespace pydflash::ops
