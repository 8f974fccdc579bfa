// llama.cpp's samplers, in the order that a request names them.
#pragma once

#include "llama/model.h"

struct llama_sampler;

namespace pydflash {

struct Filters {
    // Checks their options. A sampler adds a token to the candidates only if `allows` says that it may.
    Filters(const TargetModel& model, const SamplingOptions& options, int n_ctx,
            const std::function<bool(int32_t)>& allows);

    // It leaves the candidates of the final draw. Mirostat and adaptive-p select the token themselves.
    std::shared_ptr<llama_sampler> chain;
    float temperature = 1;  // of that draw

    size_t history = 0;  // the last tokens that are penalised
    int kept = 0;        // after the penalties, only so many of the best tokens matter; 0: all do
};

}  // namespace pydflash
