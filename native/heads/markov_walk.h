// One batch of rows on its way through the Markov head.
#pragma once

#include "heads/vocabulary.h"
#include "pydflash/markov.h"

namespace pydflash {

class MarkovChain::Walk {
public:
    // Where each step's candidates and their scores go, if wanted: [rows, steps, k], and pairs with one more
    // axis. A gated or rnn head swaps the first two axes, and fills only the first row of each table of
    // pairs.
    struct Candidates {
        Array ids, logits, pairs;
    };

    Walk(const MarkovChain& head, Call& call, const Inputs& all, int64_t first, int rows, const Steps& out);

    const Array& hidden() const { return hidden_; }

    void over_all_tokens(const Array& first_logits = {});  // [rows]: those of the first picks, if wanted
    void over_best(int k, const Candidates& out = {});

private:
    Ints previous(int step) const;
    Sampling sampling(int step) const;
    Gather lookup(int step) const;
    Rows mixed(int step);
    void make_base_logits();

    const MarkovChain& head_;
    Call& call_;
    const int rows_, steps_;
    Array base_, hidden_, cache_, tokens_, embeddings_;
    bool wants_tokens_, wants_embeddings_;
    Ints anchors_;
    Sampling sampling_;
    Array joined_, products_, mixed_;  // [state; e; h] or [h; e], what the gates make of it, and u
};

}  // namespace pydflash
