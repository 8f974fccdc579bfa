// The element-wise steps between the products of the Markov and Arctic heads. Every device compiles these
// lines.
#pragma once

#include <cmath>

#include "kernels/views.h"

namespace pydflash {

struct Norm {
    const float* weight = nullptr;
    const float* bias = nullptr;
};

// All rows are float32 and `out.cols` wide, except `in`: a copy reads any type, and the others one product a
// gate.
struct Activation {
    enum Kind {
        kCopy,       // out = in
        kNormalize,  // out = in / rms(in) / sqrt(2)
        kGated,      // out = sigmoid(in + bias) * embedded
        kRnn,        // [a; c; o] = in + bias; out = tanh(o); state = mix(tanh(c), state, sigmoid(a))
        kMlp,        // out = gelu(norm(in + alpha * embedded))
        kLstm,       // in holds the forget, input, output and cell gates; state is the cell
    };

    Kind kind = kCopy;
    Rows in;  // without data, a copy writes zeros
    Rows out;
    Rows embedded;
    Rows state;
    const float* bias = nullptr;
    float alpha = 1;
    Norm norm;
    Norm cell_norm;

    // A team is the threads that share a row: each takes the columns first, first + step, ...
    template <class Team>
    PYDFLASH_INLINE void apply(int row, const Team& team) const {
        const int width = out.cols;
        const float* x = reinterpret_cast<float*>(in.row(row));
        const float* e = reinterpret_cast<float*>(embedded.row(row));
        float* s = reinterpret_cast<float*>(state.row(row));
        float* y = reinterpret_cast<float*>(out.row(row));

        const auto each = [&](auto f) {
            for (int i = team.first; i < width; i += team.step) f(i);
        };
        const auto inverse_rms = [&](const float* v) {
            float squares = 0;
            each([&](int i) { squares += v[i] * v[i]; });
            return 1 / sqrtf(team.sum(squares) / width + 1e-6f);
        };
        const auto normed_gelu = [](float v, const Norm& n, int i) {
            v = v * n.weight[i] + n.bias[i];
            return v * (1 + erff(v * 0.70710678f)) / 2;
        };
        const auto sigmoid = [](float v) { return 1 / (1 + expf(-v)); };
        const auto biased = [&](int i) { return x[i] + (bias ? bias[i] : 0); };
        const auto gate = [&](int g, int i) { return x[g * width + i] + alpha * e[i]; };

        if (kind == kCopy || kind == kNormalize) {
            each([&](int i) { y[i] = in.data ? team.load(in.row(row), in.type, i) : 0; });
            if (kind == kCopy) return;
            const float scale = inverse_rms(y) * 0.70710678f;
            each([&](int i) { y[i] *= scale; });
        } else if (kind == kGated) {
            each([&](int i) { y[i] = sigmoid(biased(i)) * e[i]; });
        } else if (kind == kRnn) {
            each([&](int i) {
                const float kept = sigmoid(biased(i));
                y[i] = tanhf(biased(2 * width + i));
                s[i] = kept * s[i] + (1 - kept) * tanhf(biased(width + i));
            });
        } else if (kind == kMlp) {
            each([&](int i) { y[i] = gate(0, i); });
            const float scale = inverse_rms(y);
            each([&](int i) { y[i] = normed_gelu(y[i] * scale, norm, i); });
        } else {
            each([&](int i) { y[i] = gate(3, i); });
            const float cell_scale = inverse_rms(y);
            each([&](int i) {
                s[i] = sigmoid(gate(0, i)) * s[i] +
                       sigmoid(gate(1, i)) * normed_gelu(y[i] * cell_scale, cell_norm, i);
            });
            const float scale = inverse_rms(s);
            each([&](int i) { y[i] = sigmoid(gate(2, i)) * normed_gelu(s[i] * scale, norm, i); });
        }
    }
};

}  // namespace pydflash
